"""Ops that rank elements. Among equal elements, the lowest index comes first."""

import math
import operator
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from replicasim import dtypes
from replicasim._ir.cost import Cost
from replicasim._ir.node import add_node, apply, check_tensors
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call, Shape
from replicasim.errors import ProgramError
from replicasim.ops._axes import checked_axis
from replicasim.ops._math.reductions import Axes, AxisReduction
from replicasim.ops._math.row_reductions import RowReduction
from replicasim.ops._nn.fused import FusedGradient


class Argmax(AxisReduction):
    selects = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(super().infer(x).shape, dtypes.int32)

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        indices = replica.scratch(out.shape, np.intp)
        yield partial(getattr(x, self.name), *self.axes, indices, keepdims=self.keepdims)
        yield bind_copy(out, indices)


class Argmin(Argmax):
    pass


class Median(RowReduction):
    selects = True

    def value(self, rows: Array) -> Any:
        middle = (rows.shape[1] - 1) // 2
        return np.partition(rows, middle)[:, middle]

    def slope(self, rows: Array) -> Any:
        count = rows.shape[1]
        return np.arange(count) == rows.argsort(stable=True)[:, (count - 1) // 2, None]


def _order(x: Array, axis: int, descending: bool) -> Array:
    if not descending:
        return x.argsort(axis, stable=True)
    # Sorting the mirror image keeps ties in order without negating, which could wrap.
    mirrored: Array = x.shape[axis] - 1 - np.flip(x, axis).argsort(axis, stable=True)
    return np.flip(mirrored, axis)


def _sorting_cost(x: TensorSpec, axis: int) -> Cost:
    comparisons = x.nelms * math.log2(max(2, x.shape[axis]))
    return Cost(calls=5, streamed=x.nbytes + 24 * x.nelms, elements=comparisons)


class Argsort(Op):
    axis: int
    descending: bool
    strided = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(x.shape, dtypes.int32)

    def compute(self, x: Array) -> Array:
        return _order(x, self.axis, self.descending)

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return _sorting_cost(x, self.axis)


class Topk(Op):
    k: int
    axis: int
    largest: bool
    strided = True
    results = 2

    def infer(self, x: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
        if not 0 <= self.k <= x.shape[self.axis]:
            raise ProgramError(f"it cannot take {self.k} elements along axis {self.axis}.")
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return TensorSpec(shape, x.dtype), TensorSpec(shape, dtypes.int32)

    def compute(self, x: Array) -> tuple[Array, Array]:
        indices = _order(x, self.axis, self.largest).take(np.arange(self.k), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def cost(self, values: TensorSpec, indices: TensorSpec, x: TensorSpec) -> Cost:
        return _sorting_cost(x, self.axis) + Cost(calls=10, elements=2 * values.nelms)

    def grad(
        self, g: Tensor | None, _: Tensor | None, values: Tensor, indices: Tensor, x: Tensor
    ) -> Tensor | None:
        return None if g is None else apply(TopkGrad(self.axis, x.shape), g=g, indices=indices)


class TopkGrad(FusedGradient):
    axis: int
    shape: Shape
    strided = moves_data = True

    def infer(self, g: TensorSpec, indices: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, g.dtype)

    def bind(self, replica: Replica, out: Array, g: Array, indices: Array) -> Iterable[Call]:
        yield partial(out.fill, 0)
        yield partial(np.put_along_axis, out, indices, g, self.axis)


class Histogram(Op):
    levels: tuple[float, ...]
    absolute: bool
    strided = True
    widens_half = False

    def infer(self, x: TensorSpec) -> TensorSpec:
        if x.dtype._is_float8 or not x.dtype.is_floating_point:
            raise ProgramError(f"it needs floats of 16 bits or more, not {x.dtype.name}.")
        return TensorSpec((len(self.levels) + 1,), dtypes.uint32)

    def compute(self, x: Array) -> Array:
        levels = np.array(self.levels, np.float32).astype(x.dtype)
        bins = levels.searchsorted(np.ravel(abs(x) if self.absolute else x), "right")
        return np.bincount(bins, minlength=len(levels) + 1)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """The int32 index of the first largest element along an axis, by default axis 0."""
    return Argmax.of(t, operator.index(dim), keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """The int32 index of the first least element along an axis, by default axis 0."""
    return Argmin.of(t, operator.index(dim), keepdim)


def argsort(t: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    """The int32 indices that sort along an axis. Ties keep their order, and NaN is the largest."""
    return apply(Argsort(checked_axis("argsort", t, axis), bool(descending)), t=t)


def median(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The middle value over the axes. Of two middle values it is the lower, never their mean."""
    return Median.of(t, axis, keepdims)


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest or least values along an axis, and their int32 indices.

    They are always sorted, with the most extreme first.
    """
    op = Topk(operator.index(k), checked_axis("topk", t, axis), bool(largest))
    values, indices = add_node(op, {"t": t}, ["topk_values", "topk_indices"]).outputs
    return values, indices


def histogram(t: Tensor, levels: Iterable[float], absolute_of_input: bool) -> Tensor:
    """The uint32 counts of the elements, or of their magnitudes, in the bins between `levels`.

    Bin `i` holds `levels[i - 1] <= x < levels[i]`, and the two end bins are unbounded.
    """
    check_tensors(t=t)
    edges = tuple(map(float, levels))
    if not all(low < high for low, high in pairwise(edges)):
        raise ValueError(f"A histogram's levels must rise strictly, but they are {list(edges)}.")
    return apply(Histogram(edges, bool(absolute_of_input)), t=t)
