"""Cutting tensors apart and joining them. The forms that end in an underscore give views."""

import builtins
import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from replicasim._ir.cost import Cost
from replicasim._ir.node import add_node, apply, check_tensors, derived_name, numbered, op_error
from replicasim._ir.op import Op, V, ViewOp, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call, Shape
from replicasim._tiles import TileMapping, undo_slice
from replicasim.errors import ProgramError
from replicasim.ops._axes import checked_axis

Bounds = int | Sequence[int | None] | None


class Slice(ViewOp):
    # The indices kept on each axis.
    ranges: tuple[range, ...]

    @staticmethod
    def along(shape: Shape, axis: int, start: int, stop: int) -> "Slice":
        return Slice(
            tuple(range(start, stop) if a == axis else range(n) for a, n in enumerate(shape))
        )

    @property
    def slices(self) -> tuple[builtins.slice, ...]:
        return tuple(
            np.s_[r.start : r.stop if r.stop >= 0 else None : r.step] if r else np.s_[0:0]
            for r in self.ranges
        )

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec(map(len, self.ranges), x.dtype)

    def view(self, x: V) -> V | None:
        return x[self.slices] if self.ranges else x

    def undo(self, y: V, shape: Shape) -> V | None:
        return None

    def input_layout(self, wanted: TileMapping, x: TensorSpec) -> TileMapping | None:
        return undo_slice(wanted, x.shape, self.slices, x.dtype.as_numpy().itemsize)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(SliceGrad(self, x.shape), g=g)


class SliceGrad(Op):
    """Zeros, but for one window."""

    window: Slice
    shape: Shape
    strided = moves_data = True

    def infer(self, g: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, g.dtype)

    def bind(self, replica: Replica, out: Array, g: Array) -> Iterable[Call]:
        yield bind_copy(out, np.zeros((), out.dtype))
        yield bind_copy(out[self.window.slices or ...], g)

    def cost(self, out: TensorSpec, g: TensorSpec) -> Cost:
        return Cost(calls=1, streamed=out.nbytes + 2 * g.nbytes, rows=math.prod(g.shape[:-1]))

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(self.window, g=g)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        return [aligned(out, inputs[0])._replace(filled=self.window.slices)]


class Concat(Op):
    axis: int
    strided = moves_data = aliases = True

    def infer(self, *parts: TensorSpec) -> TensorSpec:
        axis, first = self.axis, parts[0]
        if len({(p.rank, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
            raise ProgramError(f"the shapes must agree on every axis but {axis}.")
        extent = sum(part.shape[axis] for part in parts)
        return TensorSpec((*first.shape[:axis], extent, *first.shape[axis + 1 :]), first.dtype)

    @property
    def joins_along(self) -> int:
        return self.axis

    def windows(self, shapes: Sequence[Shape]) -> list[Slice]:
        """Where parts of these shapes lie in the result."""
        edges = accumulate((shape[self.axis] for shape in shapes), initial=0)
        return [Slice.along(shapes[0], self.axis, *bounds) for bounds in pairwise(edges)]

    def bind(self, replica: Replica, out: Array, *parts: Array) -> Iterable[Call]:
        yield partial(np.concatenate, parts, self.axis, out)

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        rows = len(inputs) * math.prod(out.shape[: self.axis])
        return Cost(calls=1 + len(inputs), streamed=2 * out.nbytes, rows=rows)

    def grad(self, g: Tensor, y: Tensor, *parts: Tensor) -> list[Tensor]:
        return [apply(window, g=g) for window in self.windows([part.shape for part in parts])]

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        windows = self.windows([x.shape for x in inputs])
        return [Route(tuple(range(out.rank)), filled=window.slices) for window in windows]


def _slice(t: Tensor, bounds: dict[str, Any], in_place: bool) -> Tensor:
    check_tensors(t=t)
    given = {
        name: list(value) if np.ndim(value) else [value]
        for name, value in bounds.items()
        if value is not None
    }
    if not given.keys() - {"axis"}:
        return t
    count = len(next(iter(given.values())))
    if any(len(values) != count for values in given.values()):
        raise ValueError(f"The lists of a slice must have one length, but they are {given}.")

    ranges = list(map(range, t.shape))
    for index, listed in enumerate(given.get("axis", range(count))):
        axis = checked_axis("slice", t, listed)
        start, stop, step = (
            given[b][index] if b in given else None for b in ("start", "stop", "step")
        )
        ranges[axis] = ranges[axis][start:stop:step]
    return add_node(Slice(tuple(ranges)), {"t": t}, in_place=in_place).outputs[0]


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """A copy of `t[start:stop:step]` on each listed axis, by default the leading ones."""
    return _slice(t, {"start": start, "stop": stop, "step": step, "axis": axis}, in_place=False)


def slice_(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """As `slice`, but a view of `t`."""
    return _slice(t, {"start": start, "stop": stop, "step": step, "axis": axis}, in_place=True)


def subsample(t: Tensor, strides: int | Iterable[int]) -> Tensor:
    """A copy of `t[::strides[0], ::strides[1], ...]`."""
    check_tensors(t=t)
    steps = [*map(operator.index, strides if isinstance(strides, Iterable) else [strides])]
    if len(steps) > t.rank:
        raise ValueError(f"There are {len(steps)} strides for the shape {t.shape}.")
    if any(step < 1 for step in steps):
        raise op_error("subsample", f"strides must be positive, not {steps}.", [t])
    return slice(t, step=steps)


def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Copies of consecutive parts of `t`: `splits` equal ones, or ones of the listed sizes."""
    axis = checked_axis("split", t, axis)
    extent = t.shape[axis]
    if isinstance(splits, Iterable):
        sizes = [*map(operator.index, splits)]
    elif splits < 1 or extent % splits:
        raise ValueError(f"Axis {axis} of {t.shape} does not divide into {splits} equal parts.")
    else:
        sizes = [extent // splits] * splits
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise op_error("split", f"parts of sizes {sizes} do not make up axis {axis}.", [t])
    return [
        apply(Slice.along(t.shape, axis, *bounds), derived_name(t, f"split_{index}"), t=t)
        for index, bounds in enumerate(pairwise(accumulate(sizes, initial=0)))
    ]


def _concat(ts: Iterable[Tensor], axis: int, in_place: bool) -> Tensor:
    parts = numbered("ts", ts)
    if not parts:
        raise ValueError("concat needs at least one tensor.")
    check_tensors(**parts)
    if len(found := {t.dtype.name for t in parts.values()}) > 1:
        raise TypeError(f"The tensors to join must have the same type: {sorted(found)}.")
    op = Concat(checked_axis("concat", parts["ts[0]"], axis))
    return add_node(op, parts, in_place=in_place).outputs[0]


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """The tensors joined along an axis."""
    return _concat(ts, axis, in_place=False)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """As `concat`, but a view of the tensors."""
    return _concat(ts, axis, in_place=True)
