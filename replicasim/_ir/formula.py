"""An op's arithmetic as an expression, from which native kernels are generated."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from replicasim._support.arrays import Shape
from replicasim.dtypes import dtype, float32

if TYPE_CHECKING:
    from replicasim._ir.lowering import Operand


class Domain(NamedTuple):
    """The elements that a formula ranges over. Every operand broadcasts to `shape`."""

    shape: Shape
    outputs: Sequence[Operand]
    inputs: Sequence[Operand]
    # Whether the last axis is a row, along which, or across which, the formula reduces.
    by_rows: bool = False


def in_rows(
    length: int,
    outputs: Sequence[Operand],
    inputs: Sequence[Operand],
    across: Sequence[Operand] = (),
) -> Domain | None:
    """A domain of rows of this length, or None if an operand's strides do not allow it.

    The operands `across` have an element for each column. Each other one has an element for each
    element, as the first input does, or one for each row.
    """
    rows = inputs[0].spec.nelms // length

    def shaped(x: Operand) -> Operand | None:
        if any(x is other for other in across):
            return x.try_reshape((length,))
        return x.try_reshape((rows, x.spec.nelms // rows))

    operands = [found for x in (*outputs, *inputs) if (found := shaped(x))]
    if len(operands) < len(outputs) + len(inputs):
        return None
    return Domain((rows, length), operands[: len(outputs)], operands[len(outputs) :], by_rows=True)


class Value:
    """A float32 or a bool for each element. Either converts to the other where that is needed.

    Each operation rounds to float32, and none is reordered or contracted.
    """

    __slots__ = ("arguments", "detail", "dtype", "kind")

    def __init__(
        self, kind: str, *arguments: Value | float, detail: Hashable = None, dtype: dtype = float32
    ) -> None:
        self.kind, self.detail = kind, detail
        self.arguments = tuple(a if isinstance(a, Value) else number(a) for a in arguments)
        # A dtype that holds it exactly. For an op's input, that of the tensor.
        self.dtype = dtype

    def __add__(self, other: Value | float) -> Value:
        return Value("add", self, other)

    def __radd__(self, other: float) -> Value:
        return Value("add", other, self)

    def __sub__(self, other: Value | float) -> Value:
        return Value("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return Value("sub", other, self)

    def __mul__(self, other: Value | float) -> Value:
        return Value("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return Value("mul", other, self)

    def __truediv__(self, other: Value | float) -> Value:
        return Value("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return Value("div", other, self)

    def __neg__(self) -> Value:
        return Value("neg", self)

    def __abs__(self) -> Value:
        return Value("abs", self)

    def __lt__(self, other: Value | float) -> Value:
        return Value("less", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return Value("less", other, self)

    def __and__(self, other: Value) -> Value:
        return Value("and", self, other)

    def __or__(self, other: Value) -> Value:
        return Value("or", self, other)

    def __invert__(self) -> Value:
        return Value("not", self)

    def equals(self, other: Value | float) -> Value:
        return Value("equal", self, other)

    def choose(self, if_true: Value | float, otherwise: Value | float) -> Value:
        return Value("select", self, if_true, otherwise)

    def maximum(self, other: Value | float) -> Value:
        """NaN if either is."""
        return Value("maximum", self, other)

    def minimum(self, other: Value | float) -> Value:
        return Value("minimum", self, other)

    def sqrt(self) -> Value:
        return Value("sqrt", self)

    def floor(self) -> Value:
        return Value("floor", self)

    def ceil(self) -> Value:
        return Value("ceil", self)

    def fma(self, factor: Value | float, term: Value | float) -> Value:
        """`self * factor + term`, rounded once."""
        return Value("fma", self, factor, term)

    def power(self, exponent: Value) -> Value:
        """Only for two scalars."""
        return Value("power", self, exponent)

    def rounded(self, dtype: dtype) -> Value:
        """The nearest value that a tensor of this dtype holds."""
        if dtype is self.dtype and dtype is not float32:
            return self
        return Value("round", self, detail=dtype.name, dtype=dtype)

    def row_sum(self) -> Value:
        return Value("row_sum", self)

    def row_mean(self) -> Value:
        return self.row_sum() / Value("row_length")

    def row_max(self) -> Value:
        return Value("row_max", self)

    def sum(self) -> Value:
        """`row_sum` or `column_sum`, whichever suits the result. It too can only be a result."""
        return Value("sum", self)

    def column_sum(self) -> Value:
        """The sum over all rows. It is known only at the end, so it can only be a result."""
        return Value("column_sum", self)


def number(value: float) -> Value:
    # As text, since -0.0 equals 0.0 and NaN equals nothing.
    return Value("number", detail=float(value).hex())
