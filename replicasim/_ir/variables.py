"""Tensors that get their values from the host: variables and constants."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from replicasim import dtypes
from replicasim._ir.context import context
from replicasim._ir.grouping import ReplicaGrouping, plain_grouping
from replicasim._ir.host_data import to_numpy
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Shape
from replicasim.errors import ProgramError

if TYPE_CHECKING:
    from replicasim._ir.remote_buffer import RemoteBuffer

RetrievalMode = Literal["one_per_group", "all_replicas"]


class HostBacked(Tensor):
    """A tensor whose value the host has a copy of."""

    _data: Array

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """`ops.ipu_copy` of this tensor, from the IPU `src`."""
        return super().copy_to_ipu(dst, src)


class Constant(HostBacked):
    """A value that is the same on every replica and never changes."""


class Variable(HostBacked):
    """A value that each replica keeps from run to run."""

    # None is one group of however many replicas the Ir comes to have.
    _grouping: ReplicaGrouping | None
    _retrieval_mode: RetrievalMode
    # Every replica's value, as last fetched, when those are read back and `_data` cannot hold them.
    _replica_data: Array | None = None
    # The buffer and entry where a remote variable lives.
    _remote: tuple[RemoteBuffer, int] | None = None
    # Whether each replica holds only a shard, and the tensor that is that shard if not remote.
    _sharded: bool = False
    _shard: Tensor | None = None
    _shard_over: int | None = None

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The groups of replicas that start with one value."""
        return self._grouping or self.ir.replica_grouping()

    @property
    def retrieval_mode(self) -> str:
        """What a session reads back: `"one_per_group"` or `"all_replicas"`."""
        return self._retrieval_mode

    @property
    def shape_on_replica(self) -> Shape:
        """The same as `shape`."""
        return self.shape

    @property
    def shape_on_host(self) -> Shape:
        """The shape with a leading axis for the groups, if there are several."""
        return self._data.shape

    @property
    def in_sync_with_ipu(self) -> bool:
        """False from a run until the variables are next copied to or from the host."""
        return self.ir._in_sync

    @property
    def _memmap_arr(self) -> Array | None:
        return self._data if isinstance(self._data, np.memmap) else None


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A tensor of the main graph that starts as `data` and keeps its value between runs.

    With several groups in `replica_grouping`, row `g` of `data` is the value on group `g`. A
    session reads back one value a group, or with `retrieval_mode="all_replicas"` one a replica.
    An `np.memmap` is not copied: it is the host's copy, and fetches write to it.
    """
    graph = context.graph
    if graph is not graph.main_graph:
        raise ValueError(
            f"A variable belongs in the main graph, not in '{graph.name}'. "
            "Pass it to this graph as an input."
        )
    retrieval_mode = "one_per_group" if retrieval_mode is None else retrieval_mode
    if retrieval_mode not in get_args(RetrievalMode):
        raise ValueError(
            f"retrieval_mode must be one of {get_args(RetrievalMode)}, not {retrieval_mode!r}."
        )
    grouping = plain_grouping(graph.ir, replica_grouping)

    mapped = isinstance(data, np.memmap)
    if mapped and grouping and grouping.stride is None:
        print(
            "warning: a memory map with a non-const replica grouping is copied, "
            "and its file will not be updated.",
            file=sys.stderr,
        )
        mapped = False
    array = to_numpy(data, dtype, downcast, not mapped, log2_scale, nan_on_overflow)

    shape = array.shape
    if grouping and grouping.count > 1:
        if shape[:1] != (grouping.count,):
            raise ProgramError.at(
                f"a variable over {grouping.count} groups needs data whose first axis is "
                f"{grouping.count} long, but the data has shape {shape}."
            )
        shape = shape[1:]
    result = Variable._create(graph, name, TensorSpec(shape, dtypes.dtype.as_dtype(array)))
    result._data, result._grouping, result._retrieval_mode = array, replica_grouping, retrieval_mode
    return result


def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A tensor of the current graph whose value is `data` on every replica."""
    graph = context.graph
    array = to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    spec = TensorSpec(array.shape, dtypes.dtype.as_dtype(array))
    if dtype is None and spec.dtype._is_float8:
        raise TypeError(f"A float8 constant needs its dtype stated: pass dtype={spec.dtype}.")
    result = Constant._create(graph, name, spec)
    result._data = array
    return result


def as_tensor(value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
    """A tensor as it is, or host data as a constant."""
    return value if isinstance(value, Tensor) else constant(value, dtype)
