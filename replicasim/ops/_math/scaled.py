"""Scaled sums and wrapping counters."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Value
from replicasim._ir.node import apply, apply_in_place
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import Numbers, Term
from replicasim._ir.variables import constant
from replicasim._kernels.blocked import into
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._casts import in_dtype
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops._math.elementwise import Real
from replicasim.ops._math.factors import (
    Factor,
    Factored,
    as_number,
    bind_scaled_add,
    held,
    split_factors,
)

_SMALLEST_FACTOR = float(np.finfo(np.float32).smallest_normal)


class ScaledAdd(Factored):
    refuses_constants = True

    def check_data(self, x: TensorSpec, y: TensorSpec) -> None:
        super().check_data(x, y)
        if x.dtype is not y.dtype and not x.dtype.is_floating_point:
            raise ProgramError("only floats may differ in dtype. Convert one with ops.cast.")

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        out, x, y, *scalars = yield from self.bind_factors(replica, operands)
        a, b = (None if n == 1 else f for n, f in zip(self.factors, scalars, strict=True))
        yield from bind_scaled_add(replica, [out, x, y], a, b)

    def formula(self, *inputs: Value) -> Value:
        x, y, a, b = self.with_factors(inputs)
        return x * a + y * b

    def with_input_scaled(self, index: int, scale: float) -> Op | None:
        a, b = self.factors
        # The factor is held as float32, so it must stay in the range where that is exact.
        if index != 1 or b is None or not _SMALLEST_FACTOR < abs(b * scale) < 1:
            return None
        return replace(self, factors=(a, b * scale))

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return cost.passes(out, unary=2 - self.factors.count(1), binary=1)

    def grad(self, g: Tensor, _: Tensor, x: Tensor, y: Tensor, *given: Tensor) -> list[Tensor]:
        # In float32, as the kernel works: a loss scale or its inverse may not fit float16.
        dtype = dtypes.float32 if g.dtype._is_half else g.dtype
        wide = partial(in_dtype, dtype=dtype)
        tensors, wide_g = iter(given), wide(g)
        of_terms, of_factors = [], []
        for term, number in zip((x, y), self.factors, strict=True):
            if number is None:
                factor = next(tensors)
                of_terms.append(wide_g * reshaped(wide(factor), ()))
                of_factors.append(reshaped(ops.sum(wide_g * wide(term)), factor.shape))
            elif number == 1:
                of_terms.append(g)
            else:
                of_terms.append(wide_g * constant(held(number, dtype.as_numpy()), dtype))
        return of_terms + of_factors

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return [self.scaled(0, 0, inputs), self.scaled(1, 1, inputs)]


class IncrementMod(Real):
    increment: float
    modulus: float

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield into(out, np.add, x, held(self.increment, out.dtype))
        yield into(out, np.fmod, out, held(self.modulus, out.dtype))

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g


def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    """`a*X + b*Y` in `X`'s dtype, without broadcasting. The factors are numbers or scalars."""
    factors, tensors = split_factors(a=a, b=b)
    return apply(ScaledAdd(factors), X=X, Y=Y, **tensors)


def scaled_add_(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    """As `scaled_add`, but overwrites `X` and returns an alias of it."""
    factors, tensors = split_factors(a=a, b=b)
    return apply_in_place(ScaledAdd(factors), X=X, Y=Y, **tensors)


def _increment_mod(increment: float, modulus: float) -> IncrementMod:
    return IncrementMod(as_number("increment", increment), as_number("modulus", modulus))


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`fmod(t + increment, modulus)`. The two numbers are truncated if `t` holds integers."""
    return apply(_increment_mod(increment, modulus), t=t)


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    """As `increment_mod`, but overwrites `t` and returns an alias of it."""
    return apply_in_place(_increment_mod(increment, modulus), t=t)
