"""Trees of remote buffers, and graphs that load and store them."""

import numbers
from collections.abc import Mapping

from replicasim import dtypes, ops
from replicasim._ir.context import context
from replicasim._ir.graph import graph_input, graph_output
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.remote_variables import replica_sharded_buffer
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.tracing import input_like
from replicasim.addons._building import new_graph, tiles
from replicasim.addons.dot_tree import DotTree
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.variable_factory import NamedVariableFactories, VariableFactory

__all__ = [
    "NamedRemoteBuffers",
    "create_remote_buffer",
    "load_remote",
    "load_remote_graph",
    "named_buffers",
    "named_variable_buffers",
    "store_remote",
    "store_remote_graph",
]


class NamedRemoteBuffers(DotTree[RemoteBuffer]):
    """A tree of remote buffers."""


def create_remote_buffer(
    spec: TensorSpec | Tensor,
    entries: int = 1,
    replica_group: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> RemoteBuffer:
    """A buffer for tensors like `spec`, which holds shards unless `shard_over` is 1.

    By default a tensor is spread over a whole group. A `spec` that is a shard is taken as it is.
    """
    group = replica_group or context.ir.replica_grouping()
    shards = group.group_size if shard_over is None else shard_over
    if spec.meta_shape or shards <= 1:
        buffer = RemoteBuffer(spec.shape, spec.dtype, entries)
        buffer.meta_shape = spec.meta_shape
        return buffer
    if spec.nelms % shards:
        raise ValueError(
            f"A tensor of shape {spec.shape} has {spec.nelms} elements, which do not divide into "
            f"{shards} shards. Shard it over fewer replicas, or over 1."
        )
    shape = (group.num_groups, *spec.shape) if group.num_groups > 1 else spec.shape
    return replica_sharded_buffer(shape, spec.dtype, group, shards, entries)


def named_buffers(tensors: NamedTensors, entries: int = 1) -> NamedRemoteBuffers:
    """A buffer with each tensor's shape, dtype and meta shape."""
    leaves = tensors.to_dict().items()
    return NamedRemoteBuffers.from_dict(
        {path: create_remote_buffer(t, entries, shard_over=1) for path, t in leaves}
    )


def named_variable_buffers(
    factories: NamedVariableFactories,
    entries: int = 1,
    shard_over_dict: bool | int | Mapping[str, int] = True,
) -> NamedRemoteBuffers:
    """A buffer for each factory's variables.

    `shard_over_dict` is True to shard over each factory's whole group, False not to shard, a number
    of shards, or a number for each of some paths.
    """
    if not isinstance(shard_over_dict, numbers.Integral | Mapping):
        raise ValueError(
            f"shard_over_dict must be a bool, an int or a mapping, not {shard_over_dict!r}."
        )

    def buffer(path: str, factory: VariableFactory) -> RemoteBuffer:
        group = factory.replica_grouping
        if isinstance(shard_over_dict, bool):
            shards = group.group_size if shard_over_dict else 1
        elif isinstance(shard_over_dict, Mapping):
            shards = shard_over_dict.get(path) or group.group_size
        elif not 1 <= (shards := shard_over_dict) <= group.group_size:
            raise ValueError(
                f"'{path}' cannot be sharded over {shards} replicas: "
                f"its groups have {group.group_size}."
            )
        spec = TensorSpec(factory.shape, factory.dtype, factory.meta_shape)
        return create_remote_buffer(spec, entries, group, shards)

    leaves = factories.to_dict().items()
    return NamedRemoteBuffers.from_dict({path: buffer(path, f) for path, f in leaves})


def load_remote(
    buffers: NamedRemoteBuffers, entry: int | Tensor = 0, use_io_tiles: bool = False
) -> NamedTensors:
    """One entry of each buffer."""
    with tiles(use_io_tiles):
        leaves = buffers.to_dict().items()
        return NamedTensors.from_dict({path: ops.remote_load(b, entry, path) for path, b in leaves})


def store_remote(
    buffers: NamedRemoteBuffers,
    tensors: NamedTensors,
    entry: int | Tensor = 0,
    use_io_tiles: bool = False,
) -> None:
    """Store each tensor in one entry of the buffer at its path, if there is one."""
    with tiles(use_io_tiles):
        for path, t in tensors.to_dict().items():
            if path in buffers:
                ops.remote_store(buffers[path], entry, t)


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph from an entry's number to that entry of each buffer, and those buffers' paths.

    They are in sorted order. Each buffer grows to at least `entries`.
    """
    with new_graph("load_remote") as graph:
        names, loaded = load_remote(buffers, _entry_input(buffers, entries), use_io_tiles).unpack()
        for t in loaded:
            graph_output(t)
    return GraphWithNamedArgs(graph), names


def store_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> GraphWithNamedArgs:
    """A graph that takes an entry's number, and stores a named argument there in each buffer."""
    with new_graph("store_remote") as graph:
        entry = _entry_input(buffers, entries)
        pairs = zip(*buffers.unpack(), strict=True)
        args = NamedTensors.from_dict({path: input_like(b._spec, path) for path, b in pairs})
        store_remote(buffers, args, entry, use_io_tiles)
    return GraphWithNamedArgs(graph, args)


def _entry_input(buffers: NamedRemoteBuffers, entries: int) -> Tensor:
    for buffer in buffers.values_flat():
        buffer.entries = max(buffer.entries, entries)
    return graph_input((), dtypes.int32, "entry")
