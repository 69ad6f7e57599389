"""Arithmetic on two or more tensors."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from replicasim import ops
from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Value
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import apply, apply_in_place, check_tensors, numbered
from replicasim._ir.op import bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import PRODUCT, Numbers, Term, linear_in
from replicasim._ir.variables import as_tensor
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._math.elementwise import Elementwise, Numeric, Real, sum_to
from replicasim.ops._math.logic import masked

Pair = tuple[Tensor, Tensor | None]


class Add(Elementwise):
    ufunc = np.add
    commutes = True

    def formula(self, a: Value, b: Value) -> Value:
        return a + b

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        is_bias = inputs[0].rank > inputs[1].rank == 1
        return LogicalWork(KernelKind.BIAS if is_bias else KernelKind.POINTWISE)

    def grad(self, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
        return sum_to(g, a.shape), sum_to(g, b.shape)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return linear_in(0, 1)


class AddInPlace(Add):
    name = "add_"

    def infer(self, a: TensorSpec, b: TensorSpec) -> TensorSpec:
        return TensorSpec(a.shape, a.dtype, super().infer(a, b).meta_shape)

    def check(self, a: TensorSpec, b: TensorSpec) -> None:
        if super().infer(a, b).shape != a.shape:
            raise ProgramError("the sum is larger than the tensor that it is to overwrite.")


class Sub(Numeric):
    ufunc = np.subtract

    def formula(self, a: Value, b: Value) -> Value:
        return a - b

    def grad(self, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
        return sum_to(g, a.shape), -sum_to(g, b.shape)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return [Term((0,)), Term((1,), scale=-1)]


class Mul(Elementwise):
    ufunc = np.multiply
    commutes = True

    def formula(self, a: Value, b: Value) -> Value:
        return a * b

    def grad(self, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
        return sum_to(g * b, a.shape), sum_to(g * a, b.shape)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return PRODUCT


def bind_divide(replica: Replica, out: Array, a: Array, b: Array) -> Iterable[Call]:
    """`a / b`, which for integers rounds toward zero."""
    if out.dtype.kind not in "iu":
        yield partial(np.divide, a, b, out=out)
        return
    # Without its remainder the dividend divides exactly, so flooring does no harm.
    exact = replica.scratch(out.shape, out.dtype)
    yield partial(np.fmod, a, b, out=exact)
    yield partial(np.subtract, a, exact, out=exact)
    yield partial(np.floor_divide, exact, b, out=out)


class Div(Numeric):
    def bind(self, replica: Replica, out: Array, a: Array, b: Array) -> Iterable[Call]:
        return bind_divide(replica, out, a, b)

    def formula(self, a: Value, b: Value) -> Value:
        return a / b

    def grad(self, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
        share = g / b
        return sum_to(share, a.shape), -sum_to(share * y, b.shape)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return [Term((0,), (1,))]


class Fmod(Real):
    ufunc = np.fmod
    exponentials = 8

    def grad(self, g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Pair:
        if not b.dtype.is_floating_point:
            return sum_to(g, a.shape), None
        return sum_to(g, a.shape), sum_to(g * ((y - a) / b), b.shape)


class Pow(Numeric):
    further_passes = (1, 0)

    def bind(self, replica: Replica, out: Array, x: Array, e: Array) -> Iterable[Call]:
        if out.dtype.kind == "i":
            return [partial(_integer_power, out, x, e)]
        return [partial(_power, out, x, e)]

    def grad(self, g: Tensor, y: Tensor, x: Tensor, e: Tensor) -> Pair:
        # The textbook forms give 0 * inf where the exponent or the base is 0; the limit is 0.
        zero, one = as_tensor(0, x.dtype), as_tensor(1, x.dtype)
        slope = e * pow(x, ops.where(ops.equal(e, zero), one, e - one))
        if not x.dtype.is_floating_point:
            return sum_to(g * slope, x.shape), None
        growth = y * ops.log(ops.where(ops.equal(x, zero), one, x))
        return sum_to(g * slope, x.shape), sum_to(g * growth, e.shape)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return [Term((), (0,))] if (numbers[1] or 0) < 0 else []


def _power(out: Array, x: Array, e: Array) -> None:
    # Losses square and hand-written GELUs cube, which products do far faster than NumPy's power.
    exponent = e.item() if e.size == 1 else None
    if exponent == 2:
        np.square(x, out=out)
    elif exponent == 3:
        np.multiply(np.square(x, out=out), x, out=out)
    else:
        np.power(x, e, out=out)


def _integer_power(out: Array, x: Array, e: Array) -> None:
    # NumPy refuses negative exponents. Truncated, their results are 0 but for bases of 1 and -1.
    out[...] = np.where((e < 0) & (abs(x) != 1), 0, np.power(x, abs(e)))


class Extreme(Elementwise):
    def bind(self, replica: Replica, out: Array, first: Array, *rest: Array) -> Iterable[Call]:
        if not rest:
            yield bind_copy(out, first)
        for index, x in enumerate(rest):
            yield partial(self.ufunc, out if index else first, x, out=out)

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return cost.passes(out, binary=max(1, len(inputs) - 1))


class Maximum(Extreme):
    ufunc = np.maximum

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        if len(set(inputs)) != 1:
            raise ProgramError("it needs one or more tensors, all of one shape and dtype.")
        return inputs[0]

    def formula(self, *inputs: Value) -> Value:
        return reduce(Value.maximum, inputs)

    def grad(self, g: Tensor, y: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return [masked(g, ops.equal(x, y)) for x in inputs]


class Minimum(Extreme):
    ufunc = np.minimum

    def formula(self, *inputs: Value) -> Value:
        return reduce(Value.minimum, inputs)

    def grad(self, g: Tensor, y: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        least = [~ops.greater(x, y) for x in inputs]
        share = g / add_n(ops.cast(mask, g.dtype) for mask in least)
        return [sum_to(masked(share, m), x.shape) for x, m in zip(inputs, least, strict=True)]


class AddN(Elementwise):
    # Each addition rounds, as it does on hardware.
    widens_half = False

    def bind(self, replica: Replica, out: Array, *inputs: Array) -> Iterable[Call]:
        if len(inputs) == 1:
            yield bind_copy(out, inputs[0])
        queue = deque((x, False) for x in inputs)
        while len(queue) > 1:
            (a, a_is_ours), (b, _) = queue.popleft(), queue.popleft()
            total = out if not queue else a if a_is_ours else replica.scratch(out.shape, out.dtype)
            yield partial(np.add, a, b, out=total)
            queue.append((total, True))

    def formula(self, *inputs: Value) -> Value:
        queue = deque(inputs)
        while len(queue) > 1:
            queue.append((queue.popleft() + queue.popleft()).rounded(inputs[0].dtype))
        return queue[0]

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        partial_sums = Cost(scratch=out.nbytes * (len(inputs) // 2) * (len(inputs) > 2))
        return cost.passes(out, binary=max(1, len(inputs) - 1)) + partial_sums

    def grad(self, g: Tensor, y: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return [sum_to(g, x.shape) for x in inputs]

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        return linear_in(*range(len(inputs)))


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs + rhs`, with broadcasting. Integers wrap."""
    return apply(Add(), lhs=lhs, rhs=rhs)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs += rhs`. Returns an alias of `lhs`."""
    return apply_in_place(AddInPlace(), lhs=lhs, rhs=rhs)


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs - rhs`, with broadcasting."""
    return apply(Sub(), lhs=lhs, rhs=rhs)


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs * rhs`, with broadcasting."""
    return apply(Mul(), lhs=lhs, rhs=rhs)


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs / rhs`, with broadcasting. Integers give an integer, rounded toward zero."""
    return apply(Div(), lhs=lhs, rhs=rhs)


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    """The remainder of `lhs / rhs`, with the sign of `lhs`."""
    return apply(Fmod(), lhs=lhs, rhs=rhs)


def pow(t: Tensor, e: Any) -> Tensor:
    """`t` to the power `e`, which is a tensor or host data."""
    check_tensors(t=t)
    return apply(Pow(), t=t, e=as_tensor(e, t.dtype if t.dtype.is_floating_point else None))


def maximum(*ts: Tensor) -> Tensor:
    """The elementwise maximum of tensors of one shape."""
    return apply(Maximum(), **numbered("ts", ts))


def minimum(*ts: Tensor) -> Tensor:
    """The elementwise minimum, with broadcasting. Tensors that tie share the gradient equally."""
    if not ts:
        raise ValueError("minimum needs at least one tensor.")
    return apply(Minimum(), **numbered("ts", ts))


def add_n(ts: Iterable[Tensor]) -> Tensor:
    """The sum of one or more tensors, with broadcasting, added as a balanced tree."""
    inputs = numbered("ts", ts)
    if not inputs:
        raise ValueError("add_n needs at least one tensor.")
    return apply(AddN(), **inputs)
