"""Recipes for variables."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir.context import context
from replicasim._ir.graph import graph_input
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.remote_variables import (
    _shard_spec,
    remote_replica_sharded_variable,
    remote_variable,
)
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Variable, variable
from replicasim._support.arrays import Array, Shape
from replicasim.addons._initial_values import InitialValues, Source, is_inspected
from replicasim.addons._memory_maps import mapped
from replicasim.addons.dot_tree import DotTree
from replicasim.addons.named_replica_grouping import NamedReplicaGrouping
from replicasim.addons.named_tensors import NamedTensors

if TYPE_CHECKING:
    from replicasim.addons.remote import NamedRemoteBuffers

__all__ = [
    "NamedVariableFactories",
    "VariableFactory",
    "add_replica_sharded_variable_input",
    "add_variable_input",
]


class VariableFactory:
    """Makes variables, and graph inputs for them, from a function or an iterable of values.

    A function is called once as a trial. The first value is then drawn, and kept for the first
    variable. With `shard_over`, the inputs are shards. `shape` states the values' shape, so that
    inspecting the program need not call the function; the dtype is then float32 by default.
    """

    def __init__(
        self,
        data_iter: Source,
        dtype: dtypes.dtype | None = None,
        name: str | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int = 1,
        *,
        shape: Iterable[int] | None = None,
    ) -> None:
        self._values = InitialValues(data_iter, dtype, shape)
        self.name, self.by_ref = name, by_ref
        self.replica_grouping = replica_grouping or context.ir.replica_grouping()
        shards, members = operator.index(shard_over), self.replica_grouping.group_size
        if shards > members:
            raise AssertionError(
                f"shard_over is {shards}, but a group has only {members} replicas."
            )
        self.replica_sharded = shards > 1
        spec = _shard_spec(self._values.spec, shards) if shards > 1 else self._values.spec
        self.dtype, self.shape = spec.dtype, spec.shape
        self.meta_shape: Shape | None = spec.meta_shape or None

    def create_input(self, prefix: str | None = None) -> Tensor:
        """A new input of the current graph, for one of these variables or its shard."""
        name = _prefixed(prefix, self.name or "t")
        return graph_input(self.shape, self.dtype, name, self.by_ref, self.meta_shape)

    def next_data(self, empty: bool = False) -> Array:
        """The next value, or with several groups one for each, stacked. `empty` gives zeros."""
        if empty:
            return np.zeros(self._on_host.shape, self.dtype.as_numpy())
        values = [self._values.next() for _ in range(self.replica_grouping.num_groups)]
        return np.stack(values) if len(values) > 1 else values[0]

    def create_tensor(
        self,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: str | Path | None = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """A whole variable of the next data.

        With `memmap_dir` its host copy is the raw file `<name>.npy` there. A file that exists is
        used as it is.
        """
        return self._create(variable, name, empty, memmap_dir, read_only_if_exists)

    def create_remote_tensor(
        self,
        buffer: RemoteBuffer,
        entry: int,
        name: str | None = None,
        empty: bool = False,
        memmap_dir: str | Path | None = None,
        read_only_if_exists: bool = False,
    ) -> Variable:
        """As `create_tensor`, in an entry of a buffer. It is sharded if the buffer is."""
        kind = remote_replica_sharded_variable if buffer.meta_shape else remote_variable
        make = partial(kind, remote_buffer=buffer, offset=entry)
        return self._create(make, name, empty, memmap_dir, read_only_if_exists)

    @property
    def _on_host(self) -> TensorSpec:
        groups, shape = self.replica_grouping.num_groups, self._values.spec.shape
        return TensorSpec((groups, *shape) if groups > 1 else shape, self.dtype)

    def _create(
        self,
        make: Callable[..., Variable],
        name: str | None,
        empty: bool,
        memmap_dir: str | Path | None,
        read_only_if_exists: bool,
    ) -> Variable:
        make = partial(make, dtype=self.dtype, replica_grouping=self.replica_grouping)
        name, spec = name or self.name or "t", self._on_host
        if is_inspected() or (empty and memmap_dir is None):
            return make(partial(self.next_data, empty), name=name, shape=spec.shape)
        if memmap_dir is None:
            return make(self.next_data(), name=name)
        name = context.graph._unique_name(name)
        fill = None if empty else self.next_data
        data = mapped(Path(memmap_dir, f"{name}.npy"), spec, fill, read_only_if_exists)
        with context._changed(_scopes=()):
            return make(data, name=name)

    def __repr__(self) -> str:
        return f"VariableFactory[{self.name} {TensorSpec(self.shape, self.dtype, self.meta_shape)}]"


class NamedVariableFactories(DotTree[VariableFactory]):
    """A tree of factories. Each `init` method makes new tensors, in sorted order of their paths."""

    def init(
        self,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: str | Path | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """A variable from each factory, named by `prefix` and its path."""
        how = empty, memmap_dir, read_only_if_exists
        return self._each(lambda path, f: f.create_tensor(_prefixed(prefix, path), *how))

    def init_remote(
        self,
        buffers: "NamedRemoteBuffers",
        entry: int = 0,
        prefix: str | None = None,
        empty: bool = False,
        memmap_dir: str | Path | None = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """As `init`, with each variable in one entry of the buffer at its path."""
        homes = {path: buffers[path] for path in self.keys_flat()}
        how = empty, memmap_dir, read_only_if_exists
        return self._each(
            lambda path, f: f.create_remote_tensor(
                homes[path], entry, _prefixed(prefix, path), *how
            )
        )

    def init_zero(self) -> NamedTensors:
        """Tensors of the current graph that become zeros each time this point is reached."""
        return self._fresh("zero")

    def init_undef(self) -> NamedTensors:
        """As `init_zero`, for tensors whose first value does not matter."""
        return self._fresh("undef")

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        """Each factory's grouping."""
        leaves = self.to_dict().items()
        return NamedReplicaGrouping.from_dict({path: f.replica_grouping for path, f in leaves})

    def _fresh(self, kind: Literal["zero", "undef"]) -> NamedTensors:
        return self._each(lambda path, f: ops.init(f.shape, f.dtype, path, kind, f.meta_shape))

    def _each(self, make: Callable[[str, VariableFactory], Tensor]) -> NamedTensors:
        paths, factories = self.unpack()
        return NamedTensors.pack(paths, map(make, paths, factories))


def _prefixed(prefix: Any, name: str) -> str:
    return name if prefix in (None, "") else f"{prefix}.{name}"


def add_variable_input(
    name: str,
    data_iter: Source,
    dtype: dtypes.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
    *,
    shape: Iterable[int] | None = None,
) -> tuple[Tensor, VariableFactory]:
    """A new input of the current graph, and the factory of its variables."""
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shape=shape)
    return factory.create_input(), factory


def add_replica_sharded_variable_input(
    name: str,
    data_iter: Source,
    dtype: dtypes.dtype | None = None,
    by_ref: bool = False,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    *,
    shape: Iterable[int] | None = None,
) -> tuple[Tensor, VariableFactory]:
    """As `add_variable_input`, for a shard of each value: by default over the whole group."""
    shards = _shard_count(replica_grouping, shard_over)
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shards, shape=shape)
    return factory.create_input(), factory


def _shard_count(grouping: ReplicaGrouping | None, shard_over: int | None) -> int:
    return shard_over or (grouping or context.ir.replica_grouping()).group_size
