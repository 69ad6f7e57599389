"""Variables that live in remote buffers."""

import operator
from typing import Any

from replicasim import dtypes
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.variables import RetrievalMode, Variable, variable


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
) -> Variable:
    """A variable whose value on each replica is entry `offset` of a remote buffer.

    Ops reach it through `remote_load` and `remote_store`; the result is the session's handle.
    """
    result = variable(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    entry = remote_buffer._spec
    if result.dtype != entry.dtype or result.nelms != entry.nelms:
        del result._graph._tensors[result.name]
        raise ValueError(f"Variable '{result.name}' ({result.spec}) does not match buffer {entry}.")
    result._remote = remote_buffer, operator.index(offset)
    return result
