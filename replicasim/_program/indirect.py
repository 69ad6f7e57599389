"""Views that strides cannot express, such as those of `concat_`."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from replicasim._ir.nesting import allow_depth
from replicasim._ir.op import Op, ViewOp
from replicasim._ir.spec import TensorSpec
from replicasim._program.storage import Lifetime, View, Window
from replicasim.ops._indexing.shape import Reshape, Transpose
from replicasim.ops._indexing.slicing import Concat, Slice


@dataclass(frozen=True, eq=False)
class Indirect:
    """It is gathered to be read, and scattered when it is written."""

    op: ViewOp | Concat
    parts: tuple[Value, ...]
    name: str
    spec: TensorSpec
    depth: int
    # The ways that lead from it to storage. A write takes each of them.
    paths: int
    is_constant: bool
    # Where each part of a concatenation starts along its axis, and where the last ends.
    edges: tuple[int, ...]


Value = View | Indirect


def is_constant(value: Value) -> bool:
    if isinstance(value, View):
        return value.buffer.lifetime is Lifetime.CONSTANT
    return value.is_constant


def renamed(value: Value, name: str, spec: TensorSpec) -> Value:
    if isinstance(value, View):
        return value.renamed(name, spec)
    return replace(value, name=name, spec=spec)


def view_of(op: Op, parts: Sequence[Value], name: str, spec: TensorSpec) -> Value:
    """The view that an op takes of its inputs."""
    assert isinstance(op, ViewOp | Concat)
    first = parts[0]
    if len(parts) > 1:
        return _indirect(op, parts, name, spec)
    if isinstance(op, Concat):
        return renamed(first, name, spec)
    if isinstance(first, View):
        return first.through(op, name, spec) or _indirect(op, parts, name, spec)
    if op.view(whole := Window.dense(first.spec.shape)) == whole:
        return renamed(first, name, spec)
    if (
        isinstance(first.op, Concat)
        and spec.nelms
        and (found := _of_parts(op, first, first.op.axis))
    ):
        return view_of(Concat(found[1]), found[0], name, spec)
    return _indirect(op, parts, name, spec)


def _indirect(op: ViewOp | Concat, parts: Sequence[Value], name: str, spec: TensorSpec) -> Indirect:
    nested = [part for part in parts if isinstance(part, Indirect)]
    depth = 1 + max((part.depth for part in nested), default=0)
    allow_depth(depth, "views that are not strided")
    paths = len(parts) + sum(part.paths - 1 for part in nested)
    extents = (part.spec.shape[op.axis] for part in parts) if isinstance(op, Concat) else ()
    edges = tuple(accumulate(extents, initial=0))
    return Indirect(op, tuple(parts), name, spec, depth, paths, all(map(is_constant, parts)), edges)


def _of_parts(op: ViewOp, joined: Indirect, axis: int) -> tuple[list[Value], int] | None:
    """A view of a concatenation as views of only the parts that it covers, and their axis."""

    def part_view(own: ViewOp, part: Value) -> Value:
        spec = own.infer(part.spec)
        assert isinstance(spec, TensorSpec)
        return view_of(own, [part], part.name, spec)

    if isinstance(op, Transpose):
        return [part_view(op, part) for part in joined.parts], op.permutation.index(axis)
    if isinstance(op, Reshape):
        row = math.prod(op.shape[1:])
        leads = math.prod(joined.spec.shape[:axis]) == 1
        if not (op.shape and leads and all(part.spec.nelms % row == 0 for part in joined.parts)):
            return None
        shapes = [(part.spec.nelms // row, *op.shape[1:]) for part in joined.parts]
        return list(map(part_view, map(Reshape, shapes), joined.parts)), 0
    if not isinstance(op, Slice):
        return None
    kept, edges, views = op.ranges[axis], joined.edges, []
    direction = 1 if kept.step > 0 else -1
    rising = kept[::direction]
    for index in range(bisect_right(edges, rising[0]) - 1, bisect_right(edges, rising[-1])):
        start = edges[index]
        if inside := rising[bisect_left(rising, start) : bisect_left(rising, edges[index + 1])]:
            own = range(inside.start - start, inside.stop - start, inside.step)[::direction]
            ranges = (*op.ranges[:axis], own, *op.ranges[axis + 1 :])
            views.append(part_view(Slice(ranges), joined.parts[index]))
    return views[::direction], axis
