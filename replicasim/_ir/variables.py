"""Tensors that get their values from the host: variables and constants."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from replicasim import dtypes
from replicasim._ir.context import context
from replicasim._ir.grouping import Grouping, ReplicaGrouping, plain_grouping
from replicasim._ir.host_copy import Conversion, HostCopy, Initialiser, snapshot
from replicasim._ir.host_data import to_numpy
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Shape
from replicasim._support.choices import check_choice
from replicasim.errors import ProgramError

if TYPE_CHECKING:
    from replicasim._ir.graph import Graph
    from replicasim._ir.remote_buffer import RemoteBuffer

RetrievalMode = Literal["one_per_group", "all_replicas"]


class HostBacked(Tensor):
    """A tensor whose value the host has a copy of."""

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        """`ops.ipu_copy` of this tensor, from the IPU `src`."""
        return super().copy_to_ipu(dst, src)


class Constant(HostBacked):
    """A value that is the same on every replica and never changes."""

    _data: Array


class Variable(HostBacked):
    """A value that each replica keeps from run to run."""

    _host: HostCopy
    # None is one group of however many replicas the Ir comes to have.
    _grouping: ReplicaGrouping | None
    _retrieval_mode: RetrievalMode
    # Every replica's value, as last fetched, when those are read back and `_host` cannot hold them.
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
        return self._host.spec.shape

    @property
    def in_sync_with_ipu(self) -> bool:
        """False from a run until the variables are next copied to or from the host."""
        return self.ir._in_sync

    @property
    def _memmap_arr(self) -> Array | None:
        return self._host.memory_map

    @property
    def _data(self) -> Array:
        """The host's copy. This may call the initialiser, so nothing that inspects may read it."""
        return self._host.read()


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
    *,
    shape: Iterable[int] | None = None,
    per_group: bool = False,
) -> Variable:
    """A tensor of the main graph that starts as `data` and keeps its value between runs.

    With several groups in `replica_grouping`, row `g` of `data` is the value on group `g`. A
    session reads back one value a group, or with `retrieval_mode="all_replicas"` one a replica.
    An `np.memmap` is not copied: it is the host's copy, and fetches write to it.

    `data` may be an initialiser: a function that returns data of `shape`, called only when a
    session first needs the value. With `per_group`, `data(g)` returns the value on group `g` alone.
    """
    graph = context.graph
    if graph is not graph.main_graph:
        raise ValueError(
            f"A variable belongs in the main graph, not in '{graph.name}'. "
            "Pass it to this graph as an input."
        )
    retrieval_mode = "one_per_group" if retrieval_mode is None else retrieval_mode
    check_choice("retrieval_mode", retrieval_mode, get_args(RetrievalMode))
    grouping = plain_grouping(graph.ir, replica_grouping)
    convert = Conversion(dtype, downcast, log2_scale, nan_on_overflow)

    if callable(data):
        result = _initialised(graph, name, grouping, data, convert, shape, per_group)
    elif shape is not None or per_group:
        raise TypeError(
            "`shape` and `per_group` describe an initialiser, but `data` is no function: "
            f"its type is {type(data).__name__}."
        )
    else:
        host = _host_copy(data, convert, grouping, graph.ir._keeps_weights)
        result = Variable._create(graph, name, _on_replica(host.spec, grouping))
        result._host = host
    result._grouping, result._retrieval_mode = replica_grouping, retrieval_mode
    return result


def _host_copy(data: Any, convert: Conversion, grouping: Grouping | None, keep: bool) -> HostCopy:
    if isinstance(data, np.memmap):
        if grouping is None or grouping.stride is not None:
            return HostCopy.of(convert(data, copy=False))
        print(
            "warning: a memory map with a non-const replica grouping is copied, "
            "and its file will not be updated.",
            file=sys.stderr,
        )
    return snapshot(data, convert, keep=keep)


def _initialised(
    graph: Graph,
    name: str | None,
    grouping: Grouping | None,
    function: Callable[..., Any],
    convert: Conversion,
    shape: Iterable[int] | None,
    per_group: bool,
) -> Variable:
    if shape is None:
        raise TypeError("A variable with an initialiser needs `shape`, the shape that it returns.")
    # Arguments that suit no data are refused now.
    convert(np.float32(0), copy=False)
    returned = TensorSpec(shape, convert.dtype or dtypes.float32)
    result = Variable._create(
        graph, name, returned if per_group else _on_replica(returned, grouping)
    )
    subject = f"{result._source}: the initialiser of variable '{result.name}'"
    make = Initialiser(function, per_group, returned, convert, subject)
    groups = grouping.count if grouping else 1
    on_host = TensorSpec((groups, *result.shape) if groups > 1 else result.shape, result.dtype)
    result._host = HostCopy(on_host, make, groups if per_group else 1)
    return result


def _on_replica(on_host: TensorSpec, grouping: Grouping | None) -> TensorSpec:
    if grouping is None or grouping.count == 1:
        return on_host
    if on_host.shape[:1] != (grouping.count,):
        raise ProgramError.at(
            f"a variable over {grouping.count} groups needs data whose first axis is "
            f"{grouping.count} long, but the data has shape {on_host.shape}."
        )
    return TensorSpec(on_host.shape[1:], on_host.dtype)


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
