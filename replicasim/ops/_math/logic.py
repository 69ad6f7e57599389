"""Comparisons, logic and selection."""

from collections.abc import Iterable
from typing import cast

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir.formula import Value
from replicasim._ir.node import apply, check_tensor_ipu_and_tile_set, check_tensors
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim._kernels.blocked import bind_masked, bits, into
from replicasim._support.arrays import Array, Call
from replicasim.ops._math.elementwise import (
    Elementwise,
    broadcast_shape,
    require_one_dtype,
    shared_meta_shape,
    sum_to,
)


class Predicate(Elementwise):
    """A test of each element of one tensor."""

    widens_half = False

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(x.shape, dtypes.bool, x.meta_shape)


class Isnan(Predicate):
    ufunc = np.isnan

    def formula(self, x: Value) -> Value:
        return ~x.equals(x)


class Isinf(Predicate):
    ufunc = np.isinf

    def formula(self, x: Value) -> Value:
        return abs(x).equals(np.inf)


class Isfinite(Predicate):
    ufunc = np.isfinite

    def formula(self, x: Value) -> Value:
        return abs(x) < np.inf


class LogicalNot(Predicate):
    ufunc = np.logical_not

    def formula(self, x: Value) -> Value:
        return ~x


class Relation(Elementwise):
    """A test of each pair of elements."""

    widens_half = False

    def infer(self, a: TensorSpec, b: TensorSpec) -> TensorSpec:
        return TensorSpec(broadcast_shape(a.shape, b.shape), dtypes.bool)


class LogicalAnd(Relation):
    ufunc = np.logical_and

    def formula(self, a: Value, b: Value) -> Value:
        return a & b


class LogicalOr(Relation):
    ufunc = np.logical_or

    def formula(self, a: Value, b: Value) -> Value:
        return a | b


class Comparison(Relation):
    def check(self, a: TensorSpec, b: TensorSpec) -> None:
        require_one_dtype(a, b)


class Equal(Comparison):
    ufunc = np.equal

    def formula(self, a: Value, b: Value) -> Value:
        return a.equals(b)


class Greater(Comparison):
    ufunc = np.greater

    def formula(self, a: Value, b: Value) -> Value:
        return a > b


class Less(Comparison):
    ufunc = np.less

    def formula(self, a: Value, b: Value) -> Value:
        return a < b


class Where(Elementwise):
    moves_data = True
    further_passes = (0, 2)

    def infer(self, condition: TensorSpec, a: TensorSpec, b: TensorSpec) -> TensorSpec:
        require_one_dtype(a, b)
        shape = broadcast_shape(condition.shape, a.shape, b.shape)
        return TensorSpec(shape, a.dtype, shared_meta_shape(condition, a, b))

    def bind(
        self, replica: Replica, out: Array, condition: Array, a: Array, b: Array
    ) -> Iterable[Call]:
        if out.dtype.kind == "c":
            yield lambda: np.copyto(out, np.where(condition, a, b))
            return
        # b ^ ((a ^ b) * condition) selects exactly, without a branch to mispredict.
        out, a, b = bits(out), bits(a), bits(b)
        yield into(out, np.bitwise_xor, a, b)
        yield into(out, np.multiply, out, condition)
        yield into(out, np.bitwise_xor, out, b)

    def formula(self, condition: Value, a: Value, b: Value) -> Value:
        return condition.choose(a, b)

    def grad(
        self, g: Tensor, y: Tensor, condition: Tensor, a: Tensor, b: Tensor
    ) -> tuple[None, Tensor, Tensor]:
        return None, sum_to(masked(g, condition), a.shape), sum_to(masked(g, ~condition), b.shape)


class Masked(Elementwise):
    moves_data = True

    def infer(self, x: TensorSpec, keep: TensorSpec) -> TensorSpec:
        return TensorSpec(broadcast_shape(x.shape, keep.shape), x.dtype, x.meta_shape)

    def bind(self, replica: Replica, out: Array, x: Array, keep: Array) -> Iterable[Call]:
        yield bind_masked(out, x, keep)

    def formula(self, x: Value, keep: Value) -> Value:
        return keep.choose(x, 0)

    def grad(self, g: Tensor, y: Tensor, x: Tensor, keep: Tensor) -> tuple[Tensor, None]:
        return sum_to(masked(g, keep), x.shape), None


def masked(t: Tensor, keep: Tensor) -> Tensor:
    """`t` where the bools `keep` hold and 0 elsewhere, with broadcasting."""
    return apply(Masked(), t=t, keep=keep)


def equal(lhs: Tensor, rhs: Tensor | int) -> Tensor:
    """The bools `lhs == rhs`, with broadcasting. For integers, `rhs` may be a Python int."""
    if isinstance(rhs, int) and isinstance(lhs, Tensor) and lhs.dtype.as_numpy().kind in "iu":
        rhs = constant(rhs, lhs.dtype)
    return apply(Equal(), lhs=lhs, rhs=cast(Tensor, rhs))


def greater(input: Tensor, other: Tensor) -> Tensor:
    """The bools `input > other`, with broadcasting."""
    return apply(Greater(), input=input, other=other)


def less(input: Tensor, other: Tensor) -> Tensor:
    """The bools `input < other`, with broadcasting."""
    return apply(Less(), input=input, other=other)


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    """True where both are non-zero, with broadcasting. The dtypes may differ."""
    return apply(LogicalAnd(), lhs=lhs, rhs=rhs)


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    """True where either is non-zero, with broadcasting. The dtypes may differ."""
    return apply(LogicalOr(), lhs=lhs, rhs=rhs)


def logical_not(t: Tensor) -> Tensor:
    """True where `t` is zero."""
    return apply(LogicalNot(), t=t)


def isnan(t: Tensor) -> Tensor:
    """True where `t` is NaN."""
    return apply(Isnan(), t=t)


def isinf(t: Tensor) -> Tensor:
    """True where `t` is infinite, of either sign."""
    return apply(Isinf(), t=t)


def isfinite(t: Tensor) -> Tensor:
    """True where `t` is neither infinite nor NaN."""
    return apply(Isfinite(), t=t)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs` where `condition` is non-zero and `rhs` elsewhere. All three broadcast."""
    check_tensors(condition=condition, lhs=lhs, rhs=rhs)
    if condition.dtype is not dtypes.bool:
        check_tensor_ipu_and_tile_set(condition=condition, lhs=lhs, rhs=rhs)
        condition = ops.cast(condition, dtypes.bool)
    return apply(Where(), condition=condition, lhs=lhs, rhs=rhs)
