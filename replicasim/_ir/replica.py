"""What a kernel may ask of the replica that it is bound on. The runtime provides it."""

from typing import Literal, Protocol

from numpy.typing import DTypeLike

from replicasim._ir.grouping import Grouping
from replicasim._support.arrays import Array, Call, Shape

NativeReduction = Literal["sum", "product", "min", "max", "and", "or"]

# Before version 4, MPI counts in C ints. Larger buffers go in pieces of this many bytes.
MESSAGE_LIMIT = 2**30


def pieces(length: int, bytes_each: int, limit: int) -> list[slice]:
    """`length` items cut into runs of at most `limit` bytes, or of one item if that is larger."""
    step = max(1, limit // bytes_each)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Group(Protocol):
    """A replica's group under one grouping. Each method binds MPI calls to contiguous arrays.

    `rows` has a row for each member; the other arrays are flat.
    """

    def all_reduce(self, out: Array, x: Array, reduction: NativeReduction) -> list[Call]: ...
    def reduce_scatter(self, out: Array, rows: Array, reduction: NativeReduction) -> list[Call]: ...
    def all_gather(self, rows: Array, x: Array) -> list[Call]: ...
    def all_to_all(self, received: Array, rows: Array) -> list[Call]: ...


class Replica(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def reproducible(self) -> bool:
        """Whether results must be the same bits whatever the merging and the MPI library."""

    def scratch(self, shape: Shape, dtype: DTypeLike) -> Array:
        """Working memory for the step being bound. Other steps overwrite it."""

    def group(self, grouping: Grouping) -> Group: ...

    def next_transfer(self, stream: str) -> Array:
        """At run time, the array that a stream's next load reads, or its next store writes."""

    def print(self, text: str) -> None:
        """At run time, have the host write `text` to its standard error."""
