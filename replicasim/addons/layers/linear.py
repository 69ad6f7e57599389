"""The dense layer."""

from typing import Any

from replicasim import ReplicaGrouping, Tensor, dtypes
from replicasim.addons.layers._parameters import add_filled, add_random, from_layer, with_bias
from replicasim.addons.module import Module
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.utils import WeightsDict

__all__ = ["Linear"]


class Linear(Module):
    """`x @ weight + bias`, with `weight` of shape `(in, out)`."""

    def __init__(
        self, out_features: int, bias: bool = True, replica_grouping: ReplicaGrouping | None = None
    ) -> None:
        super().__init__()
        self.out_features, self.bias, self.replica_grouping = out_features, bias, replica_grouping

    def build(self, x: Tensor) -> Tensor:
        """The layer's result for `x`, of any rank."""
        return self._plus_bias(x @ self._weight(x))

    def _weight(self, x: Tensor) -> Tensor:
        shape = x.shape[-1], self.out_features
        return add_random(self, "weight", shape, x.dtype, self.replica_grouping)

    def _plus_bias(self, y: Tensor) -> Tensor:
        if not self.bias:
            return y
        return y + add_filled(self, "bias", 0, y.shape[-1:], y.dtype, self.replica_grouping)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: dtypes.dtype = dtypes.float32
    ) -> WeightsDict:
        """The variables' values from a `torch.nn.Linear`."""
        weight = from_layer(nn_layer.weight.T, dtype)
        return with_bias({variables.weight: weight}, variables, nn_layer, dtype)
