"""Where a compiled program's values live: buffers, and strided views of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from replicasim._ir.locations import Placement
from replicasim._ir.op import ViewOp
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Array, Shape
from replicasim._support.extents import strides_of
from replicasim._support.pickling import PickledAsCall
from replicasim.ops._indexing.shape import Reshape

# Layers repeat, so most views have the same spec as an earlier one.
_spec = lru_cache(maxsize=4096)(TensorSpec)


class Lifetime(Enum):
    TEMPORARY = auto()
    # Variables, and tensors that pass between the weight transfers and the run.
    PERSISTENT = auto()
    CONSTANT = auto()
    # Persistent, and outside the tiles. The first axis is the entries.
    REMOTE = auto()
    # Working memory of one step.
    SCRATCH = auto()


def aligned(nbytes: int) -> int:
    """The room that a buffer takes: whole cache lines, and at least one."""
    return (nbytes // -64 or -1) * -64


@dataclass(eq=False, slots=True)
class Buffer(PickledAsCall):
    """One storage. Hazards and liveness are per buffer."""

    name: str
    spec: TensorSpec
    lifetime: Lifetime
    placement: Placement
    # A constant's value.
    data: Array | None = None

    def whole(self) -> View:
        return View(self, Window.dense(self.spec.shape), self.name, self.spec)

    def part(self, window: Window, name: str | None = None) -> View:
        """For lowered steps only, since it keeps no path."""
        return View(self, window, name or self.name, _spec(window.shape, self.spec.dtype))


# A tuple, since those are compared and hashed without a call of Python code.
class Window(NamedTuple):
    """Some elements of a flat array, as NumPy describes them, but counted in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    @lru_cache(maxsize=4096)
    def dense(shape: Shape) -> Window:
        return Window(shape, strides_of(shape))

    def runs(self) -> list[tuple[int, int]]:
        """The length and stride of each axis, with those merged that one stride can span."""
        runs: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == extent * stride:
                runs[-1] = (runs[-1][0] * extent, stride)
            elif extent != 1:
                runs.append((extent, stride))
        return runs

    @property
    def is_dense(self) -> bool:
        return _is_dense(self.shape, self.strides)

    def reshape(self, shape: Shape, /) -> Window | None:
        if 0 in shape:
            return Window.dense(shape)
        strides = _reshaped(self.shape, self.strides, shape)
        return None if strides is None else Window(shape, strides, self.offset)

    def transpose(self, permutation: Shape, /) -> Window:
        shape = tuple(self.shape[axis] for axis in permutation)
        return Window(shape, tuple(self.strides[axis] for axis in permutation), self.offset)

    def __getitem__(self, slices: tuple[slice, ...], /) -> Window:  # type: ignore[override]
        return self.sliced(slices)

    def sliced(self, slices: tuple[slice, ...]) -> Window:
        shape, strides, offset = [], [], self.offset
        for extent, stride, key in zip(self.shape, self.strides, slices, strict=True):
            kept = range(extent)[key]
            shape.append(len(kept))
            strides.append(kept.step * stride)
            offset += kept.start * stride
        if 0 in shape:
            return Window.dense(tuple(shape))
        return Window(tuple(shape), tuple(strides), offset)


@lru_cache(maxsize=4096)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    in_order = strides == Window.dense(shape).strides
    return in_order or [stride for _, stride in Window(shape, strides).runs()] in ([], [1])


@lru_cache(maxsize=4096)
def _reshaped(old: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    runs = iter(Window(old, old_strides).runs())
    strides, left, step = [], 1, 1
    for extent in shape:
        if left == 1 and extent > 1:
            left, step = next(runs)
        if left % extent:
            return None
        left //= extent
        strides.append(left * step)
    return tuple(strides)


# Never changed, but not frozen: a frozen dataclass takes four times as long to make.
@dataclass(unsafe_hash=True, slots=True)
class View(PickledAsCall):
    """A step's operand. Two views are equal when they are the same elements."""

    buffer: Buffer
    window: Window
    # The tensor that it stands for.
    name: str = field(compare=False)
    spec: TensorSpec = field(compare=False)
    # The view ops that lead to it from the whole buffer.
    path: tuple[ViewOp, ...] = field(default=(), compare=False)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        window, spec = self.window, self.buffer.spec
        return window is Window.dense(spec.shape) or (
            math.prod(window.shape) == spec.nelms and window.is_dense
        )

    def renamed(self, name: str, spec: TensorSpec) -> View:
        return View(self.buffer, self.window, name, spec, self.path)

    @property
    def covers_buffer(self) -> bool:
        """Whether it is all of its buffer, in any order."""
        return math.prod(self.window.shape) == self.buffer.spec.nelms

    def reshape(self, shape: Shape, /) -> View:
        view = self.try_reshape(shape)
        assert view is not None
        return view

    def try_reshape(self, shape: Shape, /) -> View | None:
        window = self.window.reshape(shape)
        return None if window is None else self._with(window)

    def __getitem__(self, slices: tuple[slice, ...], /) -> View:
        return self._with(self.window.sliced(slices))

    def transpose(self, permutation: Shape, /) -> View:
        return self._with(self.window.transpose(permutation))

    def _with(self, window: Window) -> View:
        """For lowered steps only, since it keeps no path."""
        return View(self.buffer, window, self.name, _spec(window.shape, self.spec.dtype))

    def through(self, op: ViewOp, name: str, spec: TensorSpec) -> View | None:
        """The view that `op` takes of this one, or None if strides cannot express it."""
        window = op.view(self.window)
        if window is None:
            return None
        if window == self.window:
            return self.renamed(name, spec)
        view = View(self.buffer, window, name, spec, (*self.path, op))
        # Keeps the path short along a chain of views.
        path = (Reshape(window.shape),) if view.is_whole else view.path
        return View(self.buffer, window, name, spec, path)

    def moved_to(self, home: View) -> View | None:
        """This view, if its buffer's elements were those of `home`."""
        view: View | None = home.renamed(self.name, self.spec)
        for op in self.path:
            view = view and view.through(op, self.name, self.spec)
        return view
