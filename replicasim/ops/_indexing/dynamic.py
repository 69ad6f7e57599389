"""Windows whose position is read at run time."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import apply, apply_in_place, check_tensors, op_error
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned, unaligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim._support.arrays import Array, Call, Shape, same_memory
from replicasim.errors import ProgramError
from replicasim.ops._axes import checked_axis
from replicasim.ops._indexing.indices import require_integers
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops._math.elementwise import broadcast_to, require_one_dtype

# A loop visits the same few positions in every run, so each step keeps the views for this many.
_REMEMBERED_POSITIONS = 256

# Views of the same elements in the whole tensor and in the window.
_Parts = list[tuple[Array, Array]]


def _runs(start: int, size: int, extent: int) -> list[tuple[slice, slice]]:
    """A window on one axis as slices of the axis and of the window: two pairs if it wraps round."""
    start %= max(extent, 1)
    head = min(size, extent - start)
    first = slice(start, start + head), slice(head)
    return [first] if head == size else [first, (slice(size - head), slice(head, size))]


class _Windowed(Op):
    """An op on a window of its first input, which starts where its second says."""

    axes: Shape
    sizes: Shape
    strided = moves_data = True

    def window_shape(self, shape: Shape) -> Shape:
        sizes = dict(zip(self.axes, self.sizes, strict=True))
        return tuple(sizes.get(axis, extent) for axis, extent in enumerate(shape))

    def check(self, t: TensorSpec, index: TensorSpec, *update: TensorSpec, **_: Any) -> None:
        require_integers("index's elements", index)
        if index.nelms != len(self.axes):
            raise ProgramError(f"the index needs one element for each of the axes {self.axes}.")
        window = self.window_shape(t.shape)
        if any(map(operator.gt, window, t.shape)):
            raise ProgramError(f"the window, {window}, is larger than the tensor.")
        if update and window not in (update[0].shape, (1, *update[0].shape)):
            raise ProgramError(f"the update must have the window's shape, {window}.")
        require_one_dtype(t, *update)

    def _locator(self, whole: Array, window: Array, dtype: Any) -> Callable[[bytes], _Parts]:
        """A function from the bytes of an index of this dtype to the parts of its window."""
        window = window.reshape(self.window_shape(whole.shape), copy=False)
        leading = range(len(self.axes))
        whole, window = (np.moveaxis(array, self.axes, leading) for array in (whole, window))

        @lru_cache(_REMEMBERED_POSITIONS)
        def parts(index: bytes) -> _Parts:
            runs = map(_runs, np.frombuffer(index, dtype).tolist(), self.sizes, whole.shape)
            # The trailing ellipses keep a scalar's parts views.
            keys = (zip(*part, (..., ...), strict=True) for part in itertools.product(*runs))
            return [(whole[in_whole], window[in_window]) for in_whole, in_window in keys]

        return parts

    def _slices(self, shape: Shape, index: Array) -> tuple[slice, ...] | None:
        """The window at a known index, unless it wraps round."""
        key = [slice(None)] * len(shape)
        for axis, start, size in zip(
            self.axes, index.reshape(-1).tolist(), self.sizes, strict=True
        ):
            (key[axis], _), *wrapped = _runs(start, size, shape[axis])
            if wrapped:
                return None
        return tuple(key)

    def _window_work(self, window: TensorSpec) -> LogicalWork:
        """Entries along the first axis are contiguous, so kernels use them where they lie."""
        if tuple(self.axes) == (0,):
            return LogicalWork(KernelKind.ADDRESSING, nbytes=0)
        return LogicalWork(KernelKind.OPAQUE, nbytes=2 * window.nbytes)


class DynamicSlice(_Windowed):
    def infer(self, t: TensorSpec, index: TensorSpec) -> TensorSpec:
        return TensorSpec(self.window_shape(t.shape), t.dtype)

    def bind(self, replica: Replica, out: Array, t: Array, index: Array) -> Iterable[Call]:
        parts = self._locator(t, out, index.dtype)

        def call() -> None:
            for source, target in parts(index.tobytes()):
                target[...] = source

        yield call

    def cost(self, out: TensorSpec, t: TensorSpec, index: TensorSpec) -> Cost:
        return cost.copy(out, out) + Cost(calls=1)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self._window_work(outputs[0])

    def grad(self, g: Tensor, y: Tensor, t: Tensor, index: Tensor) -> tuple[Tensor, None]:
        op = DynamicUpdate(self.axes, self.sizes)
        return apply(op, t=_zeros_like(t), index=index, t_update=g), None

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        t, index = inputs
        if (known := constants[1]) is None:
            return [aligned(out, t, self.axes, "opaque"), unaligned(index)]
        taken = self._slices(t.shape, known)
        return [aligned(out, t, () if taken else self.axes)._replace(taken=taken), unaligned(index)]


class DynamicUpdate(_Windowed):
    def bind(
        self, replica: Replica, out: Array, t: Array, index: Array, update: Array
    ) -> Iterable[Call]:
        parts = self._locator(out, update, index.dtype)

        def call() -> None:
            for target, source in parts(index.tobytes()):
                target[...] = source

        if not same_memory(out, t):
            yield bind_copy(out, t)
        yield call

    def cost(self, out: TensorSpec, t: TensorSpec, index: TensorSpec, update: TensorSpec) -> Cost:
        # As in place, which is how a loop fills a tensor.
        return cost.copy(update, update) + Cost(calls=1)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return self._window_work(inputs[2])

    def grad(
        self, g: Tensor, y: Tensor, t: Tensor, index: Tensor, update: Tensor
    ) -> tuple[Tensor, None, Tensor]:
        rest = apply(self, t=g, index=index, t_update=_zeros_like(update))
        window = apply(DynamicSlice(self.axes, self.sizes), t=g, index=index)
        return rest, None, reshaped(window, update.shape)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        t, index, update = inputs
        if (known := constants[1]) is None:
            route = aligned(out, update, self.axes, "opaque")
        else:
            filled = self._slices(t.shape, known)
            route = aligned(out, update, () if filled else self.axes)._replace(filled=filled)
        return [aligned(out, t), unaligned(index), route]


def _zeros_like(t: Tensor) -> Tensor:
    return broadcast_to(constant(0, t.dtype), t.shape)


def _window(
    name: str, t: Tensor, index: Tensor, axes: Iterable[int], sizes: Iterable[int]
) -> tuple[Shape, Shape]:
    check_tensors(t=t, index=index)
    axes = tuple(checked_axis(name, t, axis) for axis in axes)
    sizes = tuple(map(operator.index, sizes))
    if not len(set(axes)) == len(axes) == len(sizes) or min(sizes, default=0) < 0:
        cause = f"it needs distinct axes, each with a size of 0 or more, not {axes} and {sizes}."
        raise op_error(name, cause, [t, index])
    return axes, sizes


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Iterable[int], sizes: Iterable[int], no_overlap: bool
) -> Tensor:
    """A copy of the window of `t` that has `sizes[i]` entries on `axes[i]`, from `index[i]` on.

    `index` is read at run time, modulo the extents. A window that passes the end wraps round.
    """
    return apply(DynamicSlice(*_window("dynamic_slice", t, index, axes, sizes)), t=t, index=index)


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Iterable[int],
    sizes: Iterable[int],
    no_overlap: bool,
) -> Tensor:
    """A copy of `t` in which `t_update` replaces the window that `dynamic_slice` would read.

    `t_update` has the window's shape, or that shape without a leading 1.
    """
    op = DynamicUpdate(*_window("dynamic_update", t, index, axes, sizes))
    return apply(op, t=t, index=index, t_update=t_update)


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Iterable[int],
    sizes: Iterable[int],
    no_overlap: bool,
) -> Tensor:
    """As `dynamic_update`, but overwrites `t`."""
    op = DynamicUpdate(*_window("dynamic_update_", t, index, axes, sizes))
    return apply_in_place(op, t=t, index=index, t_update=t_update)
