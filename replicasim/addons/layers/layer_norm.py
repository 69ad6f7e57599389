"""Layer normalisation."""

from typing import Any

from replicasim import Tensor, dtypes, ops
from replicasim.addons.layers._parameters import add_filled, from_layer, with_bias
from replicasim.addons.module import Module
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.utils import WeightsDict

__all__ = ["LayerNorm"]


class LayerNorm(Module):
    """`ops.layer_norm` of a matrix's rows, with a `weight` of ones and a `bias` of zeros."""

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        """The normalised `x`, which must have rank 2."""
        if x.rank != 2:
            raise ValueError(f"LayerNorm needs a row for each sample, not the shape {x.shape}.")
        weight = add_filled(self, "weight", 1, x.shape[-1:], x.dtype, None)
        bias = add_filled(self, "bias", 0, x.shape[-1:], x.dtype, None)
        return ops.layer_norm(x, weight, bias, eps)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: dtypes.dtype = dtypes.float32
    ) -> WeightsDict:
        """The variables' values from a norm of PyTorch's."""
        weight = from_layer(nn_layer.weight, dtype).reshape(variables.weight.shape)
        return with_bias({variables.weight: weight}, variables, nn_layer, dtype)
