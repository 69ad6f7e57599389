"""Group normalisation."""

from replicasim import ReplicaGrouping, Tensor, ops
from replicasim.addons.layers._parameters import add_filled
from replicasim.addons.layers.layer_norm import LayerNorm
from replicasim.addons.module import Module

__all__ = ["GroupNorm"]


class GroupNorm(Module):
    """`ops.group_norm`, with a `weight` of ones and a `bias` of zeros for each channel."""

    def __init__(
        self,
        num_groups: int,
        replica_grouping: ReplicaGrouping | None = None,
        eps: float = 1e-5,
        cache: bool = False,
    ) -> None:
        super().__init__(cache)
        self.num_groups, self.replica_grouping = num_groups, replica_grouping
        self.eps, self.cache = eps, cache

    def build(self, x: Tensor) -> Tensor:
        """The normalised `x`, of shape `(N, C, ...)`."""
        self.weight = add_filled(self, "weight", 1, x.shape[1:2], x.dtype, self.replica_grouping)
        bias = add_filled(self, "bias", 0, x.shape[1:2], x.dtype, self.replica_grouping)
        return ops.group_norm(x, self.weight, bias, self.num_groups, self.eps)

    torch_mapping = staticmethod(LayerNorm.torch_mapping)
