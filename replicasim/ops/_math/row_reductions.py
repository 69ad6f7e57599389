"""Products, norms and log-sums: reductions that are simplest to state for the rows of a matrix."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value
from replicasim._ir.node import apply
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import Numbers, Term, linear_in
from replicasim._kernels.rows import sum_domain
from replicasim._support.arrays import Array, Call
from replicasim.ops._math.reductions import Axes, AxisReduction
from replicasim.ops._nn.fused import FusedGradient


class RowReduction(AxisReduction):
    """A reduction stated for a matrix in which each row holds the elements of one result."""

    def value(self, rows: Array) -> Any:
        """The result for each row."""
        raise NotImplementedError(f"{self.name} has no kernel.")

    def slope(self, rows: Array) -> Any:
        """The derivative of each row's result in each of its elements."""
        raise NotImplementedError(f"{self.name} has no gradient.")

    def last(self, x: Array) -> Array:
        """A view of `x` with the reduced axes last."""
        return np.moveaxis(x, self.axes, range(-len(self.axes), 0))

    def rows(self, x: Array) -> Array:
        return self.last(x).reshape(math.prod(self.kept(x.shape)), self.count(x.shape))

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield lambda: np.copyto(out, self.value(self.rows(x)).reshape(out.shape), "unsafe")

    def cost(self, *operands: TensorSpec) -> Cost:
        return super().cost(*operands) + cost.passes(operands[-1], binary=1) + Cost(calls=18)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(RowReductionGrad(self), x=x, g=g)


class RowReductionGrad(FusedGradient):
    forward: RowReduction
    strided = True

    @property
    def label(self) -> str:
        return f"{self.forward.name}_grad"

    def bind(self, replica: Replica, out: Array, x: Array, g: Array) -> Iterable[Call]:
        target = self.forward.last(out)

        def call() -> None:
            rows = self.forward.slope(self.forward.rows(x)) * g.reshape(-1, 1)
            target[...] = rows.reshape(target.shape)

        yield call

    def cost(self, out: TensorSpec, x: TensorSpec, g: TensorSpec) -> Cost:
        return cost.row_passes(x, g.nelms, 3) + Cost(calls=18)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return linear_in(1)


class Prod(RowReduction):
    def value(self, rows: Array) -> Any:
        return rows.prod(1, rows.dtype)

    def slope(self, rows: Array) -> Any:
        # The product of all the others, with no division to fail at a zero.
        others = np.ones_like(rows)
        others[:, 1:] *= rows[:, :-1].cumprod(1, rows.dtype)
        others[:, :-1] *= rows[:, :0:-1].cumprod(1, rows.dtype)[:, ::-1]
        return others


class _SumOfTerms(RowReduction):
    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return sum_domain(outputs[0], inputs[0], self.axes)


class L1(_SumOfTerms):
    def value(self, rows: Array) -> Any:
        return abs(rows).sum(1)

    def formula(self, x: Value) -> Value:
        return abs(x).sum()

    def slope(self, rows: Array) -> Any:
        return np.sign(rows)


class Sumsquare(_SumOfTerms):
    def value(self, rows: Array) -> Any:
        return (rows * rows).sum(1)

    def formula(self, x: Value) -> Value:
        return (x * x).sum()

    def slope(self, rows: Array) -> Any:
        return 2 * rows


class L2(RowReduction):
    float_only = True

    def value(self, rows: Array) -> Any:
        return np.sqrt((rows * rows).sum(1))

    def slope(self, rows: Array) -> Any:
        norms = self.value(rows)[:, None]
        return np.where(norms == 0, 0, rows / norms)


class Logsum(RowReduction):
    float_only = True

    def value(self, rows: Array) -> Any:
        return np.log(rows.sum(1))

    def slope(self, rows: Array) -> Any:
        return np.ones_like(rows) / rows.sum(1, keepdims=True)


class Logsumexp(RowReduction):
    float_only = True

    def _shifted(self, rows: Array) -> tuple[Array, Array]:
        """Each row's maximum, or 0 if that is not finite, and the exponentials relative to it."""
        peaks = np.nan_to_num(rows.max(1, initial=-np.inf), posinf=0, neginf=0)
        return peaks, np.exp(rows - peaks[:, None])

    def value(self, rows: Array) -> Any:
        peaks, powers = self._shifted(rows)
        return peaks + np.log(powers.sum(1))

    def slope(self, rows: Array) -> Any:
        _, powers = self._shifted(rows)
        return powers / powers.sum(1, keepdims=True)


def prod(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The product over the axes, in `t`'s dtype."""
    return Prod.of(t, axis, keepdims)


def l1(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`sum(abs(t))` over the axes."""
    return L1.of(t, axis, keepdims)


def l2(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`sqrt(sum(t * t))` over the axes. The gradient of a zero norm is zero."""
    return L2.of(t, axis, keepdims)


def sumsquare(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`sum(t * t)` over the axes."""
    return Sumsquare.of(t, axis, keepdims)


def logsum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(t))` over the axes."""
    return Logsum.of(t, axis, keepdims)


def logsumexp(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(t)))` over the axes, computed without overflow."""
    return Logsumexp.of(t, axis, keepdims)
