"""Reductions over axes, and running sums."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value, in_rows
from replicasim._ir.node import apply, check_tensors, op_error
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import linear_in_first
from replicasim._kernels.blocked import into
from replicasim._kernels.rows import bind_sum, sum_domain
from replicasim._support.arrays import Array, Call, Shape
from replicasim.errors import ProgramError
from replicasim.ops._axes import checked_axis
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops._math.arithmetic import bind_divide
from replicasim.ops._math.elementwise import BroadcastTo, broadcast_to
from replicasim.ops._math.logic import masked

Axes = int | Iterable[int] | None


class AxisReduction(Op):
    axes: Shape
    keepdims: bool
    strided = True
    # It picks one of the elements, so there must be one.
    selects: ClassVar[bool] = False

    @classmethod
    def of(cls, t: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        check_tensors(t=t)
        axis = range(t.rank) if axis is None else axis
        listed = axis if isinstance(axis, Iterable) else [axis]
        axes = [checked_axis(cls.name, t, a) for a in listed]
        if len(set(axes)) < len(axes):
            raise op_error(cls.name, f"the axes {axis} hold a duplicate.", [t])
        return apply(cls(tuple(sorted(axes)), bool(keepdims)), t=t)

    def count(self, shape: Shape) -> int:
        """How many elements go into each result."""
        return math.prod(shape[axis] for axis in self.axes)

    def kept(self, shape: Shape) -> Shape:
        """The result's shape with `keepdims`, which broadcasts against the input."""
        return tuple(1 if axis in self.axes else extent for axis, extent in enumerate(shape))

    def infer(self, x: TensorSpec) -> TensorSpec:
        if self.selects and not self.count(x.shape):
            raise ProgramError("there is no element to choose along an empty axis.")
        dropped = (extent for axis, extent in enumerate(x.shape) if axis not in self.axes)
        return TensorSpec(self.kept(x.shape) if self.keepdims else dropped, x.dtype)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        shape = inputs[0].spec.shape
        if self.axes != tuple(range(len(shape) - len(self.axes), len(shape))):
            return None
        return in_rows(self.count(shape), outputs, inputs)

    def bind_reduce(self, ufunc: np.ufunc, out: Array, x: Array) -> Call:
        return partial(ufunc.reduce, x, self.axes, out.dtype, out, keepdims=self.keepdims)

    def cost(self, *operands: TensorSpec) -> Cost:
        out, x = operands[0], operands[-1]
        return cost.reduction(out, x, along_rows=x.rank - 1 in self.axes)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        (x,) = inputs
        kept = [axis for axis in range(x.rank) if self.keepdims or axis not in self.axes]
        axes = (None if axis in self.axes else kept.index(axis) for axis in range(x.rank))
        return [Route(tuple(axes), "reduced")]


class Sum(AxisReduction):
    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield bind_sum(out, x, self.axes)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return sum_domain(outputs[0], inputs[0], self.axes)

    def formula(self, x: Value) -> Value:
        return x.sum()

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return broadcast_to(reshaped(g, self.kept(x.shape)), x.shape)

    terms = linear_in_first


class Mean(AxisReduction):
    def check(self, x: TensorSpec) -> None:
        if x.dtype is dtypes.bool:
            raise ProgramError("it needs numbers, not bool.")

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield self.bind_reduce(np.add, out, x)
        yield from _bind_share(replica, out, out, self.count(x.shape))

    def formula(self, x: Value) -> Value:
        return x.row_mean()

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(MeanGrad(x.shape, self.count(x.shape)), g=reshaped(g, self.kept(x.shape)))

    terms = linear_in_first


class MeanGrad(BroadcastTo):
    count: int
    moves_data = False

    def bind(self, replica: Replica, out: Array, g: Array) -> Iterable[Call]:
        return _bind_share(replica, out, g, self.count)

    def formula(self, g: Value) -> Value:
        return g / self.count

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(MeanGrad(x.shape, self.count), g=super().grad(g, y, x))

    terms = linear_in_first


def _bind_share(replica: Replica, out: Array, total: Array, count: int) -> Iterable[Call]:
    if out.dtype.kind in "iu" and count > np.iinfo(out.dtype).max:
        # The count does not fit the dtype, and exceeds every total.
        return [into(out, np.multiply, total, 0)]
    return bind_divide(replica, out, total, np.array(count, out.dtype))


class Max(AxisReduction):
    selects = True
    ufunc: ClassVar[np.ufunc] = np.maximum

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield self.bind_reduce(self.ufunc, out, x)

    def formula(self, x: Value) -> Value:
        return x.row_max()

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        kept = self.kept(x.shape)
        return masked(reshaped(g, kept), ops.equal(x, reshaped(y, kept)))


class Min(Max):
    ufunc = np.minimum

    def formula(self, x: Value) -> Value:
        return -(-x).row_max()


class LambSquare(Op):
    strided = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec((), dtypes.float32)

    def compute(self, x: Array) -> Any:
        return np.square(x, dtype=np.result_type(x, np.float32)).sum()

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return in_rows(inputs[0].spec.nelms, outputs, inputs)

    def formula(self, x: Value) -> Value:
        return (x * x).row_sum()

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        wide = x.dtype if x.dtype is dtypes.float64 else dtypes.float32
        return ops.cast(x, wide) * ops.cast(g + g, wide)


class Cumsum(Op):
    axis: int
    backward: bool = False
    strided = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(x.shape, x.dtype)

    def check(self, x: TensorSpec) -> None:
        if not -x.rank <= self.axis < x.rank:
            raise ProgramError(f"there is no axis {self.axis} in rank {x.rank}.")

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        if self.backward:
            out, x = np.flip(out, self.axis), np.flip(x, self.axis)
        yield partial(np.add.accumulate, x, self.axis, out.dtype, out)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(Cumsum(self.axis, not self.backward), g=g)

    terms = linear_in_first


def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum over one axis, several, or by default all, in `t`'s dtype."""
    return Sum.of(t, axis, keepdims)


def mean(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean over the axes, in `t`'s dtype, so integers round toward zero."""
    return Mean.of(t, axis, keepdims)


def max(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value over the axes. Every element that equals it gets the whole gradient."""
    return Max.of(t, axis, keepdims)


def min(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least value over the axes. Every element that equals it gets the whole gradient."""
    return Min.of(t, axis, keepdims)


def lamb_square(t: Tensor) -> Tensor:
    """`sum(t * t)` as a float32 scalar, whatever `t`'s dtype."""
    return apply(LambSquare(), t=t)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    """The running sums along an axis."""
    return apply(Cumsum(operator.index(dim)), t=t)
