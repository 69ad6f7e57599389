"""Where an op puts its inputs' elements, so that the order inside a shard can be followed."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from replicasim._ir.spec import TensorSpec

# What an op does along an axis that it does not keep:
# - "reduced": it combines the elements, and their order does not matter;
# - "opaque": only the run can tell, and the program is trusted to keep each element in its place;
# - "exchanged": it cuts the axis among the replicas, or joins theirs;
# - "mixed": anything else.
Treatment = Literal["reduced", "opaque", "exchanged", "mixed"]


class Route(NamedTuple):
    """How the elements of one input reach a result."""

    # For each axis of the input, the result's axis along which it is carried, or None.
    axes: tuple[int | None, ...]
    others: Treatment = "mixed"
    # The part of the input that is read, if not all of it.
    taken: tuple[slice, ...] | None = None
    # The part of the result that it replaces, if not all of it.
    filled: tuple[slice, ...] | None = None


def aligned(
    out: TensorSpec, x: TensorSpec, without: Collection[int] = (), others: Treatment = "mixed"
) -> Route:
    """The route of an input that broadcasts to the result, but for the result's axes `without`."""
    axes = range(out.rank - x.rank, out.rank)
    return Route(tuple(None if axis < 0 or axis in without else axis for axis in axes), others)


def unaligned(x: TensorSpec, others: Treatment = "mixed") -> Route:
    """The route of an input of which no axis is kept."""
    return Route((None,) * x.rank, others)
