"""Layer normalisation of features that are divided among replicas."""

from replicasim import ReplicaGrouping, Tensor
from replicasim.addons.layers._parameters import add_filled
from replicasim.addons.module import Module
from replicasim.addons.ops.layer_norm_distributed import layer_norm_distributed

__all__ = ["LayerNormDistributed"]


class LayerNormDistributed(Module):
    """`LayerNorm` over the features of all members of a group, each with its own variables."""

    def __init__(self, replica_grouping: ReplicaGrouping | None = None) -> None:
        super().__init__()
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        """This member's columns of the normalised rows."""
        group = self.replica_grouping or x.ir.replica_grouping()
        weight = add_filled(self, "weight", 1, x.shape[-1:], x.dtype, group.transpose())
        bias = add_filled(self, "bias", 0, x.shape[-1:], x.dtype, group.transpose())
        return layer_norm_distributed(x, weight, bias, eps, group)
