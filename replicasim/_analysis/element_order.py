"""Which element of which shard each element of a tensor stands for.

An order is a pattern of runs that repeats along the flattened tensor, so it is the same for any
shape, and its size does not grow with the tensor's.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from replicasim._ir.routes import Route, Treatment
from replicasim._program.storage import Window
from replicasim._support.arrays import Shape
from replicasim._support.source import Source

# Past this many runs, only the shards in a tensor are followed, and not their places.
_MOST_RUNS = 4096


@dataclass(eq=False)
class Origin:
    """A shard whose order is followed. Origins that are joined must have the same order."""

    name: str
    source: Source
    meta_shape: Shape
    length: int
    _parent: Origin | None = None

    @property
    def kind(self) -> Hashable:
        """What origins must have in common to line up."""
        return self.meta_shape, self.length

    @property
    def root(self) -> Origin:
        origin = self
        while origin._parent:
            origin._parent = origin._parent._parent or origin._parent
            origin = origin._parent
        return origin

    def join(self, other: Origin) -> None:
        if (ours := self.root) is not (theirs := other.root):
            theirs._parent = ours


class Loss(NamedTuple):
    """The op at which an order was lost."""

    label: str
    source: Source


class Mark(NamedTuple):
    """What is known of some consecutive elements."""

    # The shards that they come from, one of each kind.
    origins: tuple[Origin, ...]
    # The element at index `i` of the pattern is element `i + shift` of the one origin. With None,
    # its place is not known, but is trusted to be right wherever it is used.
    shift: int | None = None
    loss: Loss | None = None


class Run(NamedTuple):
    stop: int
    # None for elements that come from no shard.
    mark: Mark | None


# Each run starts where the last one stopped. Empty for a tensor that holds nothing of a shard.
Order = tuple[Run, ...]
Combine = Callable[[Mark, Mark, Loss], Mark]


def order_of(origin: Origin) -> Order:
    return (Run(origin.length, Mark((origin,), 0)),) if origin.length > 1 else ()


def marks(order: Order) -> Iterator[Mark]:
    return (run.mark for run in order if run.mark)


def meet(a: Mark, b: Mark, loss: Loss) -> Mark:
    """The mark of an element that is computed from two."""
    origins = _united([a, b])
    if a.loss or b.loss:
        return a if a.loss else b
    if a.shift is None and b.shift is None:
        return Mark(origins)
    exact, other = (b, a) if a.shift is None else (a, b)
    kinds = {origin.kind for origin in other.origins}
    if other.shift in (None, exact.shift) and exact.origins[0].kind in kinds:
        return exact
    return Mark(a.origins + b.origins, loss=loss)


def either(a: Mark, b: Mark, loss: Loss) -> Mark:
    """The mark of an element that is one of two."""
    if a.loss or b.loss:
        return a if a.loss else b
    origins = _united([a, b])
    return Mark(origins, a.shift if a.shift == b.shift and len(origins) == 1 else None)


def combined(a: Order, b: Order, combine: Combine, loss: Loss) -> Order:
    """Two orders of one tensor, combined element by element."""
    if not a or not b or a == b:
        return a or b
    period = math.lcm(a[-1].stop, b[-1].stop)
    left, right = _cut(a, 0, period), _cut(b, 0, period)
    runs: list[Run] = []
    i = j = 0
    while i < len(left):
        (left_stop, x), (right_stop, y) = left[i], right[j]
        stop = min(left_stop, right_stop)
        runs.append(Run(stop, combine(x, y, loss) if x and y else x or y))
        i, j = i + (left_stop == stop), j + (right_stop == stop)
    return _tidied(runs)


def blurred(order: Order, loss: Loss | None = None) -> Order:
    """The same shards, at places that are trusted, or with a `loss`, that cannot be followed."""
    if not (found := list(marks(order))):
        return ()
    earlier = next((mark for mark in found if mark.loss), None)
    return (Run(1, earlier or Mark(_united(found), loss=loss)),)


def viewed(order: Order, window: Window, loss: Loss) -> Order:
    """The order of a strided view of a tensor."""
    if 0 in window.shape:
        return ()
    if _is_uniform(order):
        return order
    period = order[-1].stop
    axes = list(itertools.dropwhile(lambda axis: axis[1] % period == 0, window.runs()))
    if axes and axes[-1][1] == 1:
        *rows, (length, _) = axes
        if length % period == 0 and window.offset % period == 0 and not rows:
            return order
        if math.prod(extent for extent, _ in rows) <= _MOST_RUNS:
            starts = itertools.product(*((i * step for i in range(n)) for n, step in rows))
            return _end_to_end(_cut(order, window.offset + sum(s), length) for s in starts)
    elif any(stride == 1 for _, stride in axes):
        # Shards that are stacked along the last axis, which a sum or a slice will part again.
        shape, strides = zip(*sorted(axes, key=lambda axis: axis[1] == 1), strict=True)
        stacked = viewed(order, Window(shape, strides, window.offset), loss)
        return blurred(stacked, None if _holds_whole_shards(stacked, shape[-1]) else loss)
    first = window.offset + sum(min(0, (extent - 1) * stride) for extent, stride in axes)
    span = 1 + sum((extent - 1) * abs(stride) for extent, stride in axes)
    return _scrambled(_cut(order, first, span), loss)


def overwritten(
    order: Order, size: int, parts: Iterable[tuple[Window, Order]], loss: Loss
) -> Order:
    """The order of a tensor of `size` elements after windows of it are replaced."""
    rows: list[tuple[int, int, Order]] = []
    unplaced: list[Order] = []
    for window, part in parts:
        *outer, (length, stride) = window.runs() or [(1, 1)]
        count = math.prod(extent for extent, _ in outer)
        if stride == 1 and len(rows) + count <= _MOST_RUNS:
            starts = itertools.product(*((i * step for i in range(n)) for n, step in outer))
            rows += (
                (window.offset + sum(start), length, _cut(part, row * length, length))
                for row, start in enumerate(starts)
            )
        else:
            strides = [stride for _, stride in window.runs()]
            in_order = strides[-1] > 0 and strides == sorted(strides, reverse=True)
            unplaced.append(blurred(part) if in_order else _scrambled(part, loss))
    pieces, done = [], 0
    for start, length, row_order in sorted(rows, key=lambda row: row[0]):
        pieces += [_cut(order, done, start - done), row_order]
        done = start + length
    result = _end_to_end([*pieces, _cut(order, done, size - done)])
    return blurred(tuple(itertools.chain(result, *unplaced))) if any(unplaced) else result


def routed(order: Order, shape: Shape, route: Route, result: Shape, loss: Loss) -> Order:
    """The order that an input of `shape` gives to the part of a result that it reaches."""
    if route.taken:
        window = Window.dense(shape).sliced(route.taken)
        order, shape = viewed(order, window, loss), window.shape
    extents = list(shape)
    dropped = [axis for axis, to in enumerate(route.axes) if to is None and shape[axis] != 1]
    if route.others == "mixed" and math.prod(shape[axis] for axis in dropped) == math.prod(shape):
        return blurred(order, loss)
    for axis in reversed(dropped):
        order = _folded(order, tuple(extents), axis, route.others, loss)
        extents[axis] = 1
    strides = [0] * len(result)
    for to, extent, stride in zip(
        route.axes, extents, Window.dense(tuple(extents)).strides, strict=True
    ):
        if to is not None and extent > 1:
            strides[to] = stride
    return viewed(order, Window(result, tuple(strides)), loss)


def _folded(order: Order, shape: Shape, axis: int, treatment: Treatment, loss: Loss) -> Order:
    """The order that is left when an op combines or picks the elements along one axis."""
    window = Window.dense(shape)
    if _is_uniform(order) or window.strides[axis] % order[-1].stop == 0:
        return order
    if window.strides[axis] == 1 and treatment == "reduced":
        # A statistic of a shard, or of a block of one.
        return ()
    if window.strides[axis] == 1 or shape[axis] > _MOST_RUNS:
        return blurred(order, None if treatment == "opaque" else loss)
    result: Order = ()
    for index in range(shape[axis]):
        key = tuple(
            slice(index, index + 1) if a == axis else slice(None) for a in range(len(shape))
        )
        part = viewed(order, window.sliced(key), loss)
        result = combined(result, part, either if treatment == "opaque" else meet, loss)
        if result and all(mark and mark.loss for _, mark in result):
            break
    return result


def _is_uniform(order: Order) -> bool:
    return not order or order[-1].stop == 1


def _united(found: Iterable[Mark]) -> tuple[Origin, ...]:
    """One origin of each kind, to which the others of that kind are joined."""
    first: dict[Hashable, Origin] = {}
    for mark in found:
        for origin in mark.origins:
            first.setdefault(origin.kind, origin).join(origin)
    return tuple(first.values())


def _scrambled(order: Order, loss: Loss) -> Order:
    return blurred(order, loss if any(mark.shift is not None for mark in marks(order)) else None)


def _holds_whole_shards(order: Order, row: int) -> bool:
    """Whether each shard in the order has its whole span to itself, and fits in a row.

    A span may have gaps, since a single element that was cut out and put back leaves no mark.
    """
    spans = {(-m.shift, m.origins[0].length) for m in marks(order) if m.shift is not None}
    return all(
        length <= row
        and 0 <= start <= order[-1].stop - length
        and all(mark.shift == 0 for mark in marks(_cut(order, start, length)))
        for start, length in spans
    )


def _moved(mark: Mark | None, by: int) -> Mark | None:
    return mark._replace(shift=mark.shift - by) if by and mark and mark.shift is not None else mark


def _cut(order: Order, start: int, length: int) -> Order:
    """The runs of `length` elements from `start` on, in a pattern of that length."""
    if not length:
        return ()
    if _is_uniform(order):
        return (Run(length, order[0].mark if order else None),)
    period = order[-1].stop
    start %= period
    if length // period * len(order) > _MOST_RUNS:
        return _cut(blurred(order), 0, length)
    runs: list[Run] = []
    index, base = bisect_right(order, start, key=lambda run: run.stop), -start
    while not runs or runs[-1].stop < length:
        stop, mark = order[index]
        runs.append(Run(min(stop + base, length), _moved(mark, base)))
        index += 1
        if index == len(order):
            index, base = 0, base + period
    return tuple(runs)


def _end_to_end(pieces: Iterable[Order]) -> Order:
    runs: list[Run] = []
    for piece in pieces:
        start = runs[-1].stop if runs else 0
        runs += [Run(start + stop, _moved(mark, start)) for stop, mark in piece]
    return _tidied(runs)


def _tidied(runs: Sequence[Run]) -> Order:
    """The same order with neighbouring runs joined where they can be."""
    kept = [a for a, b in itertools.pairwise(runs) if a.mark != b.mark] + list(runs[-1:])
    placed = any(mark.shift is not None for mark in marks(tuple(kept)))
    if len(kept) > _MOST_RUNS or (len(kept) == 1 and not placed):
        return blurred(tuple(kept))
    return tuple(kept)
