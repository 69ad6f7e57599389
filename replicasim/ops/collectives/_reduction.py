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

from replicasim._ir.cost import Cost, passes
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Mpi, Replica
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Array, Call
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


_NATIVE: dict[Reduction, Mpi] = {
    Reduction.ADD: Mpi.SUM,
    Reduction.MEAN: Mpi.SUM,
    Reduction.SQUARE_ADD: Mpi.SUM,
    Reduction.MUL: Mpi.PROD,
    Reduction.MIN: Mpi.MIN,
    Reduction.MAX: Mpi.MAX,
    Reduction.AND: Mpi.BAND,
    Reduction.OR: Mpi.BOR,
}
_TRUE_IF_ANY = (Reduction.ADD, Reduction.SQUARE_ADD, Reduction.MAX, Reduction.OR)
_UFUNCS: dict[Mpi, np.ufunc] = {
    Mpi.SUM: np.add,
    Mpi.PROD: np.multiply,
    Mpi.MIN: np.minimum,
    Mpi.MAX: np.maximum,
    Mpi.BAND: np.logical_and,
    Mpi.BOR: np.logical_or,
}


@dataclass(frozen=True)
class Wire:
    """The form in which values of one dtype are reduced."""

    reduction: Reduction
    native: Mpi
    dtype: np.dtype[Any]
    # The members' values are brought together and reduced by NumPy, in replica order.
    ordered: bool

    @property
    def _keyed(self) -> bool:
        """Whether values travel as signed integers that sort as they do."""
        # MPI.MAX treats NaN differently on each rank, and libraries have got unsigned order wrong.
        return self.native in (Mpi.MIN, Mpi.MAX) and self.dtype.kind in "fu" and not self.ordered

    @property
    def needs_encoding(self) -> bool:
        return self._keyed or self.reduction is Reduction.SQUARE_ADD

    @property
    def carrier_dtype(self) -> str:
        """The dtype as which MPI is to see encoded values."""
        if self._keyed:
            return f"i{self.dtype.itemsize}"
        # C defines wrapping for unsigned arithmetic only, and the bits are the same.
        if self.dtype.kind in "ib" and self.native not in (Mpi.MIN, Mpi.MAX):
            return f"u{self.dtype.itemsize}"
        return self.dtype.name

    def carrier(self, values: Array) -> Array:
        return values.view(self.carrier_dtype)

    def encode(self, values: Array) -> Iterator[Call]:
        """Make values of the wire's dtype ready to be reduced, in place."""
        if self.reduction is Reduction.SQUARE_ADD:
            yield partial(np.multiply, values, values, out=values)
        if self._keyed:
            if self.dtype.kind == "f":
                winning_nan = np.copysign(np.nan, 1 if self.native == Mpi.MAX else -1)
                yield lambda: np.copyto(values, winning_nan, where=np.isnan(values))
            yield partial(_swap_keys_and_values, self.carrier(values), self.dtype.kind)

    def restore(self, values: Array) -> Iterator[Call]:
        """Turn what travelled back into values of the wire's dtype, in place."""
        if self._keyed:
            yield partial(_swap_keys_and_values, self.carrier(values), self.dtype.kind)

    def decode(self, replica: Replica, values: Array, members: int) -> Iterator[Call]:
        """Finish the reduction of `members` encoded values, in place."""
        yield from self.restore(values)
        if self.reduction is Reduction.MEAN and self.native == Mpi.SUM and members > 1:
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

    def decodes(self, members: int) -> bool:
        return self._keyed or (self.reduction is Reduction.MEAN and members > 1)

    def cost(self, values: TensorSpec) -> Cost:
        """Encoding or decoding these values."""
        return Cost(calls=4, elements=1.5 * values.nelms) if self._keyed else passes(values, 1)


class Encode(Op):
    wire: Wire

    def bind(self, replica: Replica, values: Array, _: Array) -> Iterator[Call]:
        return self.wire.encode(values)

    def cost(self, values: TensorSpec, _: TensorSpec) -> Cost:
        return self.wire.cost(values)


class Decode(Encode):
    members: int

    def bind(self, replica: Replica, values: Array, _: Array) -> Iterator[Call]:
        return self.wire.decode(replica, values, self.members)


class Combine(Op):
    """Reduces its input's rows in order."""

    wire: Wire

    def bind(self, replica: Replica, out: Array, rows: Array) -> Iterator[Call]:
        return self.wire.combine(out[0], rows)

    def cost(self, out: TensorSpec, rows: TensorSpec) -> Cost:
        return passes(out, binary=rows.shape[0] - 1)


@cache
def wire_for(reduction: Reduction, dtype: np.dtype[Any], reproducible: bool) -> Wire:
    native = _NATIVE[reduction]
    if dtype.kind == "b" or native in (Mpi.BAND, Mpi.BOR):
        return Wire(
            reduction, Mpi.BOR if reduction in _TRUE_IF_ANY else Mpi.BAND, np.dtype(bool), False
        )
    if dtype.kind in "iu":
        # Open MPI's 8- and 16-bit sums saturate in some elements and wrap in others.
        width = 8 if reduction is Reduction.MEAN else max(4, dtype.itemsize)
        return Wire(reduction, native, np.dtype(f"{dtype.kind}{width}"), False)
    # MPI cannot order complex numbers, and with fused multiply-adds a*b and b*a may differ.
    ordered = dtype.kind == "c" and native != Mpi.SUM
    rounds = native in (Mpi.SUM, Mpi.PROD)
    wide = np.promote_types(dtype, np.float32)
    return Wire(reduction, native, wide, ordered or (reproducible and rounds))


def _swap_keys_and_values(bits: Array, kind: str) -> None:
    limits = np.iinfo(bits.dtype)
    if kind == "u":
        bits ^= limits.min
    else:
        np.bitwise_xor(bits, limits.max, out=bits, where=bits < 0)
