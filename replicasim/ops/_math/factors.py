"""Parameters that are either Python numbers or scalar tensors, read at run time."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from replicasim._ir import formula
from replicasim._ir.formula import Value
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import Term
from replicasim._kernels.blocked import blocks, into
from replicasim._support.arrays import Array, Call, from_torch, kind_of
from replicasim.errors import ProgramError

Factor = float | Tensor
# An op's factors: a number, or None for one that is among its last inputs.
Factors = tuple[float | None, ...]


def as_number(name: str, value: object) -> float:
    array = np.asarray(None if isinstance(value, Tensor) else from_torch(value))
    if array.size != 1 or kind_of(array.dtype) not in "biuf":
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number: float = array.item()
    return number


def held(number: float, dtype: np.dtype[Any]) -> Array:
    """A number as a kernel in this dtype uses it: truncated for integers, else as float32."""
    with np.errstate(all="ignore"):
        return np.array(number).astype(np.int64 if dtype.kind in "iu" else np.float32).astype(dtype)


def split_factors(**given: object) -> tuple[Factors, dict[str, Tensor]]:
    """An op's `factors`, and the inputs that go with them."""
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    return tuple(None if n in tensors else as_number(n, v) for n, v in given.items()), tensors


class Factored(Op):
    """An op whose inputs are tensors of one shape, then those of its factors that are tensors."""

    factors: Factors
    elementwise = strided = takes_counters = True

    def check(self, *inputs: TensorSpec) -> None:
        data = inputs[: len(inputs) - self.factors.count(None)]
        if any(spec.nelms != 1 for spec in inputs[len(data) :]):
            raise ProgramError("each factor must be a scalar.")
        if any(spec.dtype.is_complex for spec in inputs) or data[0].dtype.name == "bool":
            raise ProgramError("it needs real numbers.")
        self.check_data(*data)

    def check_data(self, *data: Any, **_: Any) -> None:
        """As `check`, for the inputs that are not factors."""
        if len({spec.shape for spec in data}) > 1:
            raise ProgramError("the shapes must be equal, as it does not broadcast.")

    def bind_factors(
        self, replica: Replica, operands: Sequence[Array]
    ) -> Generator[Call, None, list[Array]]:
        """Returns the operands, then every factor as a scalar of the result's dtype."""
        dtype, start = operands[0].dtype, len(operands) - self.factors.count(None)
        arrays, tensors = list(operands[:start]), iter(operands[start:])
        for number in self.factors:
            factor = next(tensors).reshape(()) if number is None else held(number, dtype)
            arrays.append(factor if factor.dtype == dtype else replica.scratch((), dtype))
            if arrays[-1] is not factor:
                yield bind_copy(arrays[-1], factor)
        return arrays

    def with_factors(self, inputs: Sequence[Value]) -> list[Value]:
        """For a formula: the inputs that are not factors, then every factor."""
        start = len(inputs) - self.factors.count(None)
        tensors = iter(inputs[start:])
        factors = (next(tensors) if n is None else formula.number(n) for n in self.factors)
        return [*inputs[:start], *factors]

    def scaled(self, index: int, factor: int, inputs: Sequence[TensorSpec]) -> Term:
        """The term that is one of the inputs times one of the factors."""
        number = self.factors[factor]
        if number is not None:
            return Term((index,), scale=number)
        return Term((index, len(inputs) - self.factors[factor:].count(None)))


def bind_scaled_add(
    replica: Replica,
    operands: list[Array],
    a: Array | None,
    b: Array | None,
    *,
    square: bool = False,
) -> Iterator[Call]:
    """`out = a*x + b*y`, or with `y*y`, for the operands `out, x, y`. None is a factor of 1."""
    for out, x, y, work in blocks(replica, operands, operands[0].dtype):
        if square:
            yield into(work, np.square, y)
            y = work
        if b is not None:
            yield into(work, np.multiply, y, b)
            y = work
        if a is not None:
            yield into(out, np.multiply, x, a)
            x = out
        yield into(out, np.add, x, y)
