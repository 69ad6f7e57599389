"""The channels between the host and the replicas."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from replicasim import dtypes
from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.grouping import Grouping, ReplicaGrouping, plain_grouping
from replicasim._ir.handle import Handle
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Shape
from replicasim._support.source import Source, user_line


class Stream(Handle):
    """A channel to or from the host. Its shape is that of one transfer on one replica."""

    _graph: Graph
    _name: str
    _spec: TensorSpec
    _source: Source
    _equal_within: Grouping | None = None

    def __init__(self) -> None:
        raise NotImplementedError("A Stream cannot be constructed. Use h2d_stream or d2h_stream.")

    @classmethod
    def _create(cls, name: str, spec: TensorSpec) -> Self:
        self = object.__new__(cls)
        self._graph, self._spec, self._source = context.main_graph, spec, user_line()
        self._name = self._graph._unique_name(name)
        self._graph.ir._streams[self._name] = self
        return self

    @property
    def tensor_id(self) -> str:
        """The stream's name, which no tensor of the main graph has."""
        return self._name

    @property
    def spec(self) -> TensorSpec:
        """The shape and dtype together."""
        return self._spec

    @property
    def shape(self) -> Shape:
        """The shape of one transfer on one replica."""
        return self._spec.shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._spec.dtype

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self._name} {self.dtype!r} {self.shape}]"


class HostToDeviceStream(Stream):
    """What `ops.host_load` reads from."""


class DeviceToHostStream(Stream):
    """What `ops.host_store` writes to."""


def h2d_stream(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    *,
    equal_within: ReplicaGrouping | None = None,
) -> HostToDeviceStream:
    """A stream from the host to the replicas.

    `equal_within` promises that the members of each group are given the same data, as with a
    learning rate. The equality analysis relies on that, and every run checks it.
    """
    grouping = plain_grouping(context.ir, equal_within)
    stream = HostToDeviceStream._create(name or "h2d_stream", TensorSpec(shape, dtype))
    stream._equal_within = grouping
    return stream


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    """A stream from the replicas to the host."""
    return DeviceToHostStream._create(name or "d2h_stream", TensorSpec(shape, dtype))
