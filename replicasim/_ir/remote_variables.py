"""Variables that live in remote buffers, in shards, or both."""

import operator
from collections.abc import Iterable
from typing import Any

from replicasim import dtypes
from replicasim._ir.context import context
from replicasim._ir.grouping import Grouping, ReplicaGrouping, grouping_of
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.spec import TensorSpec, as_shape
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import RetrievalMode, Variable, variable
from replicasim._support import script_context


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    shape: Iterable[int] | None = None,
    per_group: bool = False,
) -> Variable:
    """A variable whose value on each replica is entry `offset` of a remote buffer.

    Ops reach it through `remote_load` and `remote_store`; the result is the session's handle.
    """
    result = variable(
        data,
        dtype,
        name,
        downcast,
        replica_grouping,
        retrieval_mode,
        log2_scale,
        nan_on_overflow,
        shape=shape,
        per_group=per_group,
    )
    entry = remote_buffer._spec
    if result.dtype != entry.dtype or result.nelms != entry.nelms:
        raise _withdrawn(result, f"does not match buffer {entry}.")
    result._remote = remote_buffer, operator.index(offset)
    return result


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A remote buffer whose entries are shards of tensors of `shape`.

    With several groups, `shape` starts with an axis for them, as a variable's data does.
    `shard_over` is as for `replica_sharded_variable`.
    """
    grouping, shape = grouping_of(replica_grouping), as_shape(shape)
    if grouping.count > 1:
        if shape[:1] != (grouping.count,):
            raise ValueError(
                f"A buffer over {grouping.count} groups needs a shape whose first axis is "
                f"{grouping.count} long, not {shape}."
            )
        shape = shape[1:]
    shards = _shard_count(grouping, shard_over)
    spec = _shard_spec(TensorSpec(shape, dtype), shards)
    buffer = RemoteBuffer(spec.shape, dtype, entries)
    buffer.meta_shape, buffer._shards = spec.meta_shape, shards
    return buffer


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    shape: Iterable[int] | None = None,
    per_group: bool = False,
) -> Variable:
    """A variable of which each replica keeps one shard, in entry `offset` of a remote buffer.

    `remote_load` gives the shard; the session reads and writes the whole value. Unless the buffer
    comes from `replica_sharded_buffer`, the collectives that use it decide the number of shards.
    """
    if context.ir.replication_factor == 1 and not script_context.current().allows_one_shard:
        raise ValueError(
            "A variable cannot be sharded over a single replica: the Ir's replication_factor is 1. "
            "Use remote_variable, or set the replication factor first."
        )
    offset = operator.index(offset)
    result = variable(
        data,
        dtype,
        name,
        downcast,
        replica_grouping,
        retrieval_mode,
        log2_scale,
        nan_on_overflow,
        shape=shape,
        per_group=per_group,
    )
    entry, meta_shape = remote_buffer._spec, result.shape or (1,)
    if result.dtype != entry.dtype:
        raise _withdrawn(result, f"does not match buffer {entry}.")
    if entry.meta_shape not in ((), meta_shape):
        raise _withdrawn(result, f"does not match buffer {entry}, which has another meta_shape.")
    remote_buffer.meta_shape = meta_shape
    result._remote, result._sharded = (remote_buffer, offset), True
    result._grouping = result.replica_grouping
    return result


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: RetrievalMode = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    shape: Iterable[int] | None = None,
    per_group: bool = False,
) -> tuple[Variable, Tensor]:
    """A variable of which each replica keeps one shard, and that shard.

    Ops read the shard and update it in place; the variable is the session's handle for the whole
    value. One copy is spread over `shard_over` members of a group, by default all of its
    `const_rg`. The collectives that use the shard decide which members those are.
    """
    shards = _shard_count(grouping_of(replica_grouping), shard_over)
    result = variable(
        data,
        dtype,
        name,
        downcast,
        replica_grouping,
        retrieval_mode,
        log2_scale,
        nan_on_overflow,
        shape=shape,
        per_group=per_group,
    )
    shard = Tensor._create(result._graph, f"{result.name}_rts", _shard_spec(result.spec, shards))
    result._sharded, result._shard, result._shard_over = True, shard, shards
    result._grouping = result.replica_grouping
    return result, shard


def _shard_count(grouping: Grouping, shard_over: int | None) -> int:
    shards = grouping.strided_part.size if shard_over is None else operator.index(shard_over)
    if shards < 1 or grouping.size % shards:
        raise ValueError(
            f"shard_over is {shards}, which does not divide the group size, {grouping.size}."
        )
    return shards


def _shard_spec(whole: TensorSpec, shards: int) -> TensorSpec:
    return TensorSpec((-(-whole.nelms // shards),), whole.dtype, whole.shape or (1,))


def _withdrawn(refused: Variable, fault: str) -> ValueError:
    """The error for a variable that cannot be made, which leaves no trace in its graph."""
    del refused._graph._tensors[refused.name]
    return ValueError(f"Variable '{refused.name}' ({refused.spec}) {fault}")
