"""A copy that is spread evenly over the tiles."""

import operator
from collections.abc import Iterable

from replicasim import Target, Tensor, TensorSpec, TileMapping
from replicasim._ir.node import apply
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._support.arrays import Array, Call
from replicasim._tiles import linear

__all__ = ["linear_layout"]


class _LinearLayout(Op):
    multiple: int
    name = "linear_layout"
    elementwise = strided = moves_data = True

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        yield bind_copy(out, x)

    def result_layout(self, spec: TensorSpec, target: Target) -> TileMapping:
        return linear(spec.shape, spec.dtype.as_numpy().itemsize, target, multiple=self.multiple)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g


def linear_layout(t: Tensor, bs: int = 1) -> Tensor:
    """A copy of `t`, of which each tile has one run that is a multiple of `bs` elements long."""
    if operator.index(bs) < 1:
        raise ValueError(f"bs must be at least 1, not {bs}.")
    return apply(_LinearLayout(int(bs)), t=t)
