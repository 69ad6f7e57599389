"""Collectives over strided groups. They are those of `ops.collectives`, so they merge."""

from replicasim import ReplicaGrouping, Tensor
from replicasim.addons._building import leafwise_graph, moved, tiles
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.named_tensors import NamedTensors
from replicasim.ops import collectives

__all__ = [
    "replicated_all_gather_strided",
    "replicated_all_reduce_strided",
    "replicated_all_reduce_strided_graph",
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


def replicated_all_reduce_strided_graph(
    tensors: NamedTensors,
    op: collectives.CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    use_io_tiles: bool = False,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that all-reduces named arguments like `tensors`, and the paths of its outputs.

    With `use_io_tiles` the results lie on those tiles.
    """

    def reduce(_: str, t: Tensor) -> Tensor:
        with tiles(use_io_tiles):
            return replicated_all_reduce_strided(moved(t, "io", use_io_tiles), op, group)

    return leafwise_graph("all_reduce", tensors, reduce)
