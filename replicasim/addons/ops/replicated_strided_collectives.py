"""Collectives over strided groups. They are those of `ops.collectives`, so they merge."""

from replicasim import ReplicaGrouping, Tensor
from replicasim.ops import collectives

__all__ = [
    "replicated_all_gather_strided",
    "replicated_all_reduce_strided",
    "replicated_all_reduce_strided_identical_grad_inputs",
    "replicated_all_reduce_strided_identical_inputs",
    "replicated_reduce_scatter_strided",
]

replicated_all_reduce_strided = collectives.replicated_all_reduce
replicated_all_reduce_strided_identical_inputs = collectives.replicated_all_reduce_identical_inputs
replicated_all_reduce_strided_identical_grad_inputs = (
    collectives.replicated_all_reduce_identical_grad_inputs
)
replicated_reduce_scatter_strided = collectives.replicated_reduce_scatter


def replicated_all_gather_strided(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """The whole tensor of a shard; of any other `t`, the members' tensors as one flat vector."""
    gathered = collectives.replicated_all_gather(t, group=group)
    return gathered if t.meta_shape else gathered.flatten_()
