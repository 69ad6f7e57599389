"""The softmax."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.formula import Domain, Value, in_rows
from replicasim._ir.node import apply
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._kernels import functions
from replicasim._kernels.rows import as_rows, bind_row_maxima, bind_row_sums
from replicasim._support.arrays import Array, Call
from replicasim.ops._axes import checked_axis
from replicasim.ops._nn.fused import FusedGradient


class Softmax(Op):
    axis: int
    float_only = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(x.shape, x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        if not out.size:
            return
        out, x = as_rows(out, self.axis), as_rows(x, self.axis)
        per_row = replica.scratch((len(x),), x.dtype)
        yield from bind_row_maxima(replica, per_row, x)
        yield partial(np.subtract, x, per_row[:, None], out)
        yield partial(np.exp, out, out)
        yield bind_row_sums(per_row, out)
        yield partial(np.divide, out, per_row[:, None], out)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return in_rows(math.prod(inputs[0].spec.shape[self.axis :]), outputs, inputs)

    def formula(self, x: Value) -> Value:
        grown = functions.exp(x - x.row_max())
        return grown * (1 / grown.row_sum())

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        rows = math.prod(x.shape[: self.axis])
        per_row = Cost(calls=5, streamed=2 * x.nbytes, rows=2 * rows)
        return per_row + cost.row_passes(x, rows, 2) + cost.passes(x, 1) + cost.exponentials(x)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(SoftmaxGrad(self.axis), g=g, y=y)


class SoftmaxGrad(FusedGradient):
    axis: int

    def bind(self, replica: Replica, out: Array, g: Array, y: Array) -> Iterable[Call]:
        out, g, y = (as_rows(array, self.axis) for array in (out, g, y))
        per_row = replica.scratch((len(y),), y.dtype)
        yield partial(np.vecdot, g, y, per_row)
        yield partial(np.subtract, g, per_row[:, None], out)
        yield partial(np.multiply, out, y, out)

    def domain(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> Domain | None:
        return in_rows(math.prod(inputs[0].spec.shape[self.axis :]), outputs, inputs)

    def formula(self, g: Value, y: Value) -> Value:
        return (g - (g * y).row_sum()) * y

    def cost(self, out: TensorSpec, g: TensorSpec, y: TensorSpec) -> Cost:
        return cost.row_passes(y, math.prod(y.shape[: self.axis]), 2) + cost.passes(y, binary=1)


def softmax(t: Tensor, axis: int) -> Tensor:
    """`exp(t)`, scaled to sum to 1 over `axis` and all later axes together.

    This is the rule of ONNX opset 11. It agrees with PyTorch's only for the last axis.
    """
    return apply(Softmax(checked_axis("softmax", t, axis)), t=t)
