"""What a kernel may ask of the replica that it is bound on. The runtime provides it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol

from numpy.typing import DTypeLike

from replicasim._ir.grouping import Grouping
from replicasim._support.arrays import Array, Call, Shape

# Before version 4, MPI counts in C ints. Larger buffers go in pieces of this many bytes.
MESSAGE_LIMIT = 2**30


def pieces(length: int, bytes_each: int, limit: int) -> list[slice]:
    """`length` items cut into runs of at most `limit` bytes, or of one item if that is larger."""
    step = max(1, limit // bytes_each)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Mpi(Enum):
    """MPI's constants, for ops, which do not import it."""

    SUM = auto()
    PROD = auto()
    MIN = auto()
    MAX = auto()
    BAND = auto()
    BOR = auto()
    IN_PLACE = auto()
    PROC_NULL = auto()


class Group(Protocol):
    """A replica's group under one grouping."""

    def bind(self, function: str, *arguments: object) -> Call:
        """A call of this method of the group's communicator."""


class Replica(Protocol):
    @property
    def index(self) -> int: ...

    def scratch(self, shape: Shape, dtype: DTypeLike) -> Array:
        """Working memory for the step being bound. Other steps overwrite it."""

    def native(self, kernel: Any) -> Callable[..., object]:
        """The machine code that the host generated for a kernel."""

    def multiplier(self) -> Callable[[Array, Array, Array], list[Call]]:
        """For an op that `multiplies`: given a result and bfloat16 factors, it gives the calls."""

    def group(self, grouping: Grouping) -> Group: ...

    def next_transfer(self, stream: str) -> Array:
        """At run time, the array that a stream's next load reads, or its next store writes."""

    def keep(self, number: int, array: Array) -> None:
        """At run time, put a copy of the array aside for the host, under this number."""

    def print(self, text: str) -> None:
        """At run time, have the host write `text` to its standard error."""
