"""One rank's recorded step, as plain data that needs no PyTorch."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from replicasim._program.storage import Window
from replicasim._support.source import Source
from replicasim._torch.record.ops import TorchOp
from replicasim.dtypes import dtype


class Ref(NamedTuple):
    """Some elements of a storage."""

    storage: int
    window: Window
    dtype: dtype

    @property
    def elements(self) -> int:
        return math.prod(self.window.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.as_numpy().itemsize

    @property
    def is_gapless(self) -> bool:
        """Whether its elements are one run of the storage, in any order."""
        return self.end - self.window.offset == self.elements

    @property
    def end(self) -> int:
        axes = zip(self.window.shape, self.window.strides, strict=True)
        return self.window.offset + 1 + sum((extent - 1) * stride for extent, stride in axes)

    def run(self, start: int, length: int) -> "Ref":
        return self._replace(window=Window((length,), (1,), self.window.offset + start))

    def columns(self, rows: int, width: int, start: int, length: int) -> "Ref":
        """Some columns, if its elements are taken as a matrix."""
        if rows == 1:
            return self.run(start, length)
        return self._replace(window=Window((rows, length), (width, 1), self.window.offset + start))


class Input(NamedTuple):
    """Values that no op of the step has made: data, older tensors, or a generator's state."""

    # The same for the same input in each step and on each rank.
    key: Hashable
    is_random: bool = False


class Call(NamedTuple):
    kind: str
    members: tuple[int, ...]
    reduction: str | None
    peer: int | None
    # The same on all the ranks that take part, and for no other call of the step.
    key: Hashable

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("send", "recv")


class Wait(NamedTuple):
    key: Hashable


class Event(NamedTuple):
    what: TorchOp | Input | Call | Wait
    reads: tuple[Ref, ...]
    writes: tuple[Ref, ...]
    source: Source


@dataclass
class Variable:
    """A `Held`, with checksums in place of its values."""

    name: str
    kind: str
    ref: Ref
    source: Source
    owner: str | None
    replicas: list[tuple[int, ...]]
    piece: tuple[int, ...]
    declared: tuple[int, ...] | None
    bypass: Source | None
    # Its first value, whether that is one number throughout, and its value after each step.
    first: Hashable = None
    is_constant: bool = False
    later: tuple[Hashable, ...] = ()


@dataclass
class Trace:
    rank: int
    number: int
    events: list[Event]
    variables: list[Variable]
    # Each storage's bytes.
    sizes: dict[int, int]
    # For each input's key, its checksum in each step that had it.
    inputs: dict[Hashable, list[Hashable]] = field(default_factory=dict)
    is_compiled: bool = False
