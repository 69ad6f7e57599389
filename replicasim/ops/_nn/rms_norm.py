"""Normalisation by the root mean square."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value, in_rows
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import add_node, apply
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._kernels.blocked import into
from replicasim._kernels.rows import as_rows, bind_product, bind_row_sums
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError
from replicasim.ops._math.elementwise import require_one_dtype
from replicasim.ops._math.factors import as_number
from replicasim.ops._nn.fused import FusedGradient


def _bind_normalise(out: Array, factors: Array, x: Array, eps: float) -> Iterator[Call]:
    """Calls that put one over each row's root mean square in `factors`, and scale by it."""
    yield partial(np.vecdot, x, x, factors)
    yield into(factors, np.divide, factors, x.shape[1])
    yield into(factors, np.add, factors, eps)
    yield into(factors, np.sqrt, factors)
    yield into(factors, np.divide, 1, factors)
    yield into(out, np.multiply, x, factors[:, None])


def _factor(x: Value, eps: float) -> Value:
    return 1 / ((x * x).row_mean() + eps).sqrt()


class RmsNorm(Op):
    eps: float
    float_only = True

    def infer(self, x: TensorSpec, weight: TensorSpec) -> TensorSpec:
        if not x.rank or weight.shape != x.shape[-1:]:
            raise ProgramError("the weight must have one element for each along the last axis.")
        require_one_dtype(x, weight)
        return TensorSpec(x.shape, x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array, weight: Array) -> Iterable[Call]:
        out, x = as_rows(out), as_rows(x)
        yield from _bind_normalise(out, replica.scratch((len(x),), x.dtype), x, self.eps)
        yield into(out, np.multiply, out, weight)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return in_rows(inputs[1].spec.nelms, outputs, inputs, across=inputs[1:])

    def formula(self, x: Value, weight: Value) -> Value:
        return x * _factor(x, self.eps) * weight

    def cost(self, out: TensorSpec, x: TensorSpec, weight: TensorSpec) -> Cost:
        rows = math.prod(x.shape[:-1])
        factors = Cost(calls=5, streamed=x.nbytes, scratch=x.nbytes / max(1, weight.nelms))
        return factors + cost.row_passes(x, rows, 2)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        # Spelled out in float32: a cast, a square, a mean, a product, a cast and a product.
        return LogicalWork(KernelKind.REDUCTION, eager_passes=9)

    def grad(self, g: Tensor, y: Tensor, x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return add_node(RmsNormGrad(self.eps), {"g": g, "x": x, "weight": weight}).outputs


class RmsNormGrad(FusedGradient):
    """The gradients of the input and the weight. It normalises again, so only the input is saved.

    With `h = g * weight`, the input's is `(h - normal * mean(h * normal)) / rms`.
    """

    eps: float

    def infer(self, g: TensorSpec, x: TensorSpec, weight: TensorSpec) -> Sequence[TensorSpec]:
        return g, weight

    def bind(self, replica: Replica, *operands: Array) -> Iterable[Call]:
        dweight, weight = operands[1], operands[4]
        dx, g, x = (as_rows(operands[index]) for index in (0, 2, 3))
        normal = replica.scratch(x.shape, x.dtype)
        factors, slope = replica.scratch((2, len(x)), x.dtype)
        yield from _bind_normalise(normal, factors, x, self.eps)
        yield into(dx, np.multiply, g, normal)
        yield bind_row_sums(dweight, dx.T)
        yield bind_product(slope, dx, weight)
        yield into(slope, np.divide, slope, len(weight))
        yield into(normal, np.multiply, normal, slope[:, None])
        yield into(dx, np.multiply, g, weight)
        yield into(dx, np.subtract, dx, normal)
        yield into(dx, np.multiply, dx, factors[:, None])

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return in_rows(inputs[2].spec.nelms, outputs, inputs, across=(outputs[1], inputs[2]))

    def formula(self, g: Value, x: Value, weight: Value) -> Sequence[Value]:
        factor, h = _factor(x, self.eps), g * weight
        # Both means come from one pass over the row.
        normal, slope = x * factor, (h * x).row_mean() * factor
        return (h - normal * slope) * factor, (g * normal).column_sum()

    def cost(self, dx: TensorSpec, dweight: TensorSpec, *inputs: TensorSpec) -> Cost:
        scratch = dx.nbytes + 2 * dx.nbytes / max(1, dweight.nelms)
        sums = Cost(calls=8, streamed=3 * dx.nbytes, scratch=scratch)
        return sums + cost.row_passes(dx, math.prod(dx.shape[:-1]), 4) + cost.passes(dx, binary=2)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        # The gradients of the six kernels that spell the norm out.
        return LogicalWork(KernelKind.REDUCTION, eager_passes=13)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x * rsqrt(mean(x * x) + eps) * weight`, with the mean and `weight` along the last axis."""
    return apply(RmsNorm(as_number("eps", eps)), x=x, weight=weight)
