"""A dense layer whose weight is stored in four bits."""

from typing import Any

from replicasim import ReplicaGrouping, Tensor, dtypes
from replicasim.addons.layers._parameters import add_filled, from_layer, with_bias
from replicasim.addons.layers.linear import Linear
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
)
from replicasim.addons.utils import WeightsDict

__all__ = ["LinearGQ", "group_quantize_compress_numpy"]


class LinearGQ(Linear):
    """`Linear` with a weight that is quantised in groups along its axis `dim`."""

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: ReplicaGrouping | None = None,
        group_size: int = 0,
        dim: int = -1,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        if dim not in (-1, 0, 1):
            raise ValueError(
                f"dim must be 0 for the inputs, or 1 or -1 for the outputs, not {dim}."
            )
        if group_size < 4 or group_size % 4:
            raise ValueError(f"group_size must be a positive multiple of 4, not {group_size}.")
        self.group_size, self.dim = group_size, dim

    def _weight(self, x: Tensor) -> Tensor:
        other, quantised = (x.shape[-1], self.out_features)[:: 1 if self.dim else -1]
        if quantised % self.group_size:
            raise ValueError(f"{quantised} features do not make groups of {self.group_size}.")

        def zeros(name: str, width: int, dtype: dtypes.dtype) -> Tensor:
            shape = other, quantised // self.group_size, width
            return add_filled(self, name, 0, shape, dtype, self.replica_grouping)

        return group_quantize_decompress(
            zeros("weight_compressed", self.group_size // 4, dtypes.uint16),
            zeros("weight_decompression_scale", 1, x.dtype),
            zeros("weight_decompression_bias", 1, x.dtype),
            self.dim,
        )

    @staticmethod
    def torch_mapping(
        variables: NamedTensors,
        nn_layer: Any,
        dtype: dtypes.dtype = dtypes.float32,
        group_size: int = 64,
        dim: int = -1,
    ) -> WeightsDict:
        """The variables' values from a `torch.nn.Linear`, whose weight is compressed."""
        weight = from_layer(nn_layer.weight.T, dtype)
        packed, scale, bias = group_quantize_compress_numpy(weight, group_size, dim)
        weights = {
            variables.weight_compressed: packed,
            variables.weight_decompression_scale: from_layer(scale, dtype),
            variables.weight_decompression_bias: from_layer(bias, dtype),
        }
        return with_bias(weights, variables, nn_layer, dtype)
