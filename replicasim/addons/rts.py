"""Replicated tensor sharding: turning shards into whole tensors, and gradients into shards."""

from replicasim._ir.context import context
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.remote_variables import _shard_spec
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim.addons._building import leafwise_graph, moved, tiles
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.named_replica_grouping import NamedReplicaGrouping
from replicasim.addons.named_tensors import NamedTensors
from replicasim.ops import collectives
from replicasim.ops.collectives._reduction import CollectiveOps

__all__ = [
    "all_gather_replica_sharded_graph",
    "gather_replica_sharded_tensor",
    "reduce_replica_sharded_graph",
    "reduce_replica_sharded_tensor",
    "replica_sharded_spec",
]


def replica_sharded_spec(t: Tensor, shard_over: ReplicaGrouping | None) -> TensorSpec:
    """The spec of a shard of `t` over a grouping, or `t`'s own if it is one or does not divide."""
    shards = (shard_over or t.ir.replica_grouping()).group_size
    return t.spec if t.meta_shape or not _divides(t, shards) else _shard_spec(t.spec, shards)


def gather_replica_sharded_tensor(
    t: Tensor, use_io_tiles: bool = False, replica_group: ReplicaGrouping | None = None
) -> Tensor:
    """The whole tensor if `t` is a shard, or else `t`. `use_io_tiles` brings it off those tiles."""
    if t.meta_shape:
        with tiles(use_io_tiles):
            t = collectives.replicated_all_gather(t, group=replica_group)
    return moved(t, "compute", use_io_tiles)


def reduce_replica_sharded_tensor(
    t: Tensor,
    op: CollectiveOps = "add",
    replica_group: ReplicaGrouping | None = None,
    shard_group: ReplicaGrouping | None = None,
) -> Tensor:
    """The reduction of `t` over `replica_group`, as a shard over `shard_group` if it divides.

    `shard_group` is `replica_group` by default.
    """
    replica_group = replica_group or context.ir.replica_grouping()
    shard_group = shard_group or replica_group
    is_sharded = _divides(t, shard_group.group_size)
    if is_sharded and shard_group == replica_group:
        return collectives.replicated_reduce_scatter(t, op, replica_group, True)
    whole = collectives.replicated_all_reduce(t, op, replica_group)
    return collectives.replica_sharded_slice(whole, shard_group) if is_sharded else whole


def all_gather_replica_sharded_graph(
    tensors: NamedTensors,
    use_io_tiles: bool = False,
    replica_groups: NamedReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that gathers named arguments like `tensors`, and the paths of its outputs."""

    def gather(path: str, t: Tensor) -> Tensor:
        group = None if replica_groups is None else replica_groups[path]
        return gather_replica_sharded_tensor(t, use_io_tiles, group and group.const_rg)

    return leafwise_graph("all_gather", tensors, gather)


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: CollectiveOps = "add",
    use_io_tiles: bool = False,
    shard_groups: NamedReplicaGrouping | None = None,
    replica_group: ReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that reduces named arguments like `tensors`, and the paths of its outputs.

    With `use_io_tiles` the results lie on those tiles.
    """

    def reduce(path: str, t: Tensor) -> Tensor:
        shard_group = shard_groups[path] if shard_groups and path in shard_groups else None
        with tiles(use_io_tiles):
            t = moved(t, "io", use_io_tiles)
            return reduce_replica_sharded_tensor(t, op, replica_group, shard_group)

    return leafwise_graph("reduce", tensors, reduce)


def _divides(t: Tensor, shards: int) -> bool:
    return shards > 1 and t.nelms % shards == 0
