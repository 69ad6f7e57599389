"""The eight reductions, and how each crosses MPI with NumPy's result.

MPI is trusted only with sums and products of 32- and 64-bit numbers, minima and maxima of signed
integers, and bitwise logic. Everything else is turned into one of those on the way.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from replicasim._ir.cost import Cost
from replicasim._ir.op import bind_copy
from replicasim._ir.replica import NativeReduction, Replica
from replicasim._support.arrays import Array, Call, same_memory
from replicasim.ops._math.arithmetic import bind_divide

CollectiveOps = Literal["add", "mean", "mul", "min", "max", "and", "or", "square_add"]


class Reduction(Enum):
    ADD = "add"
    MEAN = "mean"
    MUL = "mul"
    MIN = "min"
    MAX = "max"
    AND = "and"
    OR = "or"
    SQUARE_ADD = "square_add"

    def __str__(self) -> str:
        return self.value


def to_collective_op(op: CollectiveOps) -> Reduction:
    """The reduction of this name. An unknown one is a `ValueError`."""
    try:
        return Reduction(op)
    except ValueError:
        names = [reduction.value for reduction in Reduction]
        raise ValueError(f"There is no collective op {op!r}. Choose from {names}.") from None


_NATIVE: dict[Reduction, NativeReduction] = {
    Reduction.ADD: "sum",
    Reduction.MEAN: "sum",
    Reduction.SQUARE_ADD: "sum",
    Reduction.MUL: "product",
    Reduction.MIN: "min",
    Reduction.MAX: "max",
    Reduction.AND: "and",
    Reduction.OR: "or",
}
_TRUE_IF_ANY = (Reduction.ADD, Reduction.SQUARE_ADD, Reduction.MAX, Reduction.OR)
_UFUNCS: dict[NativeReduction, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.logical_and,
    "or": np.logical_or,
}


@dataclass(frozen=True)
class Wire:
    """The form in which values of one dtype are reduced."""

    reduction: Reduction
    native: NativeReduction
    dtype: np.dtype[Any]
    # The members' values are brought together and reduced by NumPy, in replica order.
    ordered: bool

    @property
    def _keyed(self) -> bool:
        """Whether values travel as signed integers that sort as they do."""
        # MPI.MAX treats NaN differently on each rank, and libraries have got unsigned order wrong.
        return self.native in ("min", "max") and self.dtype.kind in "fu" and not self.ordered

    @property
    def needs_encoding(self) -> bool:
        return self._keyed or self.reduction is Reduction.SQUARE_ADD

    def carrier(self, values: Array) -> Array:
        """Encoded values as MPI is to see them."""
        if self._keyed:
            return values.view(f"i{self.dtype.itemsize}")
        # C defines wrapping for unsigned arithmetic only, and the bits are the same.
        if self.dtype.kind in "ib" and self.native not in ("min", "max"):
            return values.view(f"u{self.dtype.itemsize}")
        return values

    def encode(self, values: Array) -> Iterator[Call]:
        """Make values of the wire's dtype ready to be reduced, in place."""
        if self.reduction is Reduction.SQUARE_ADD:
            yield partial(np.multiply, values, values, out=values)
        if self._keyed:
            if self.dtype.kind == "f":
                winning_nan = np.copysign(np.nan, 1 if self.native == "max" else -1)
                yield lambda: np.copyto(values, winning_nan, where=np.isnan(values))
            yield partial(_swap_keys_and_values, self.carrier(values), self.dtype.kind)

    def decode(self, replica: Replica, values: Array, members: int) -> Iterator[Call]:
        """Finish the reduction of `members` encoded values, in place."""
        if self._keyed:
            yield partial(_swap_keys_and_values, self.carrier(values), self.dtype.kind)
        if self.reduction is Reduction.MEAN and self.native == "sum" and members > 1:
            if self.dtype.kind == "f" and members.bit_count() == 1:
                # Quicker than dividing, and for a power of two the same bits.
                yield partial(np.multiply, values, self.dtype.type(1 / members), out=values)
            else:
                yield from bind_divide(replica, values, values, np.array(members, self.dtype))

    def combine(self, out: Array, parts: Iterable[Array]) -> Iterator[Call]:
        """Reduce encoded parts from left to right."""
        first, *rest = map(self.carrier, parts)
        total = self.carrier(out)
        if not rest:
            yield bind_copy(total, first)
        for index, part in enumerate(rest):
            yield partial(_UFUNCS[self.native], total if index else first, part, out=total)

    def cost(self, encoded: int, decoded: int, members: int) -> Cost:
        """Encoding and decoding these many values, and combining them if MPI does not."""
        before, after = encoded * self.dtype.itemsize, decoded * self.dtype.itemsize
        total = Cost(calls=1, streamed=2 * before) * (self.reduction is Reduction.SQUARE_ADD)
        total += Cost(calls=1, streamed=2 * after) * (self.reduction is Reduction.MEAN)
        total += Cost(calls=8, elements=2 * encoded + decoded) * self._keyed
        return total + Cost(calls=members - 1, streamed=3 * before, scratch=before) * self.ordered


@cache
def wire_for(reduction: Reduction, dtype: np.dtype[Any], reproducible: bool) -> Wire:
    native = _NATIVE[reduction]
    if dtype.kind == "b" or native in ("and", "or"):
        return Wire(reduction, "or" if reduction in _TRUE_IF_ANY else "and", np.dtype(bool), False)
    if dtype.kind in "iu":
        # Open MPI's 8- and 16-bit sums saturate in some elements and wrap in others.
        width = 8 if reduction is Reduction.MEAN else max(4, dtype.itemsize)
        return Wire(reduction, native, np.dtype(f"{dtype.kind}{width}"), False)
    # MPI cannot order complex numbers, and with fused multiply-adds a*b and b*a may differ.
    ordered = dtype.kind == "c" and native != "sum"
    rounds = native in ("sum", "product")
    wide = np.promote_types(dtype, np.float32)
    return Wire(reduction, native, wide, ordered or (reproducible and rounds))


def bind_move(out: Array, x: Array) -> Iterator[Call]:
    """A copy that converts the dtype, unless the compiler put both in one place."""
    if not same_memory(out, x):
        yield bind_copy(out, x)


def _swap_keys_and_values(bits: Array, kind: str) -> None:
    limits = np.iinfo(bits.dtype)
    if kind == "u":
        bits ^= limits.min
    else:
        np.bitwise_xor(bits, limits.max, out=bits, where=bits < 0)
