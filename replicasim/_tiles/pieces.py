"""The closed form behind tile mappings, and its arithmetic.

A piece is a nest of loops over flat element indices in which each loop also steps through tiles.
Runs of 4 elements on 3 successive tiles are one piece: `Loop(3, 4, 1)` around `Loop(4, 1, 0)`.
"""

from collections.abc import Iterable, Iterator
from math import gcd, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Loop(NamedTuple):
    """`length` turns, each `stride` elements and `tile_step` tiles after the last."""

    length: int
    stride: int
    tile_step: int = 0


Loops = tuple[Loop, ...]


class Piece(NamedTuple):
    """Elements from `start` on tiles from `tile`, which count modulo the target's tiles.

    Each loop's stride exceeds the span of those inside it, so indices come out in rising order.
    """

    start: int
    tile: int
    loops: Loops

    @property
    def box(self) -> Loops:
        """The loops that stay on one tile."""
        return tuple(loop for loop in self.loops if not loop.tile_step)

    @property
    def grid(self) -> Loops:
        """The loops that repeat the box on other tiles."""
        return tuple(loop for loop in self.loops if loop.tile_step)

    def part(self, depth: int, first: int, *loops: Loop) -> "Piece":
        """This piece with the loop at `depth` replaced by `loops`, which begin at turn `first`."""
        _, stride, tile_step = self.loops[depth]
        kept = tuple(loop for loop in loops if loop.length > 1)
        return Piece(
            self.start + first * stride,
            self.tile + first * tile_step,
            self.loops[:depth] + kept + self.loops[depth + 1 :],
        )


def make_piece(start: int, tile: int, loops: Iterable[Loop]) -> Piece:
    """The piece of non-empty `loops` given in any order and direction, with as few as possible."""
    nest: list[Loop] = []
    for length, stride, tile_step in sorted(loops, key=lambda loop: abs(loop.stride)):
        if length == 1:
            continue
        if stride < 0:
            start += (length - 1) * stride
            tile += (length - 1) * tile_step
            stride, tile_step = -stride, -tile_step
        if nest:
            inner = nest[-1]
            if (stride, tile_step) == (inner.length * inner.stride, inner.length * inner.tile_step):
                nest[-1] = Loop(length * inner.length, inner.stride, inner.tile_step)
                continue
        nest.append(Loop(length, stride, tile_step))
    return Piece(start, tile, tuple(reversed(nest)))


def volume(loops: Loops) -> int:
    """How many elements `loops` visit."""
    return prod(loop.length for loop in loops)


def span(loops: Loops) -> int:
    """The distance from the first element that `loops` visit to the last."""
    return sum((length - 1) * stride for length, stride, _ in loops)


def period(stride: int, modulus: int) -> int:
    """After how many strides an index has the same remainder again."""
    return modulus // gcd(stride, modulus)


def visited_elements(start: int, loops: Loops) -> Indices:
    """The index at every turn of `loops`, with one array axis for each loop."""
    indices = np.array(start, np.int64)
    for length, stride, _ in loops:
        indices = indices[..., None] + np.arange(length) * stride
    return indices


def visited_tiles(tile: int, loops: Loops) -> Indices:
    """The tile at every turn of `loops`, with one array axis for each loop."""
    return visited_elements(tile, tuple(Loop(length, step) for length, _, step in loops))


def split_at_rows(piece: Piece, row: int) -> Iterator[Piece]:
    """Cut `piece` so that each loop either steps by whole rows or stays inside one."""
    partial = tuple(loop for loop in piece.loops if loop.stride % row)
    if piece.start % row + span(partial) < row:
        yield piece
        return
    depth = piece.loops.index(partial[0])
    length, stride, tile_step = partial[0]
    cycle = period(stride, row)
    turn = 0
    if length >= 2 * cycle:
        cycles = Loop(length // cycle, stride * cycle, tile_step * cycle)
        yield from split_at_rows(piece.part(depth, 0, cycles, Loop(cycle, stride, tile_step)), row)
        turn = length - length % cycle
    inner_span = span(partial[1:])
    while turn < length:
        room = row - 1 - (piece.start + turn * stride) % row - inner_span
        if room < 0:
            yield from split_at_rows(piece.part(depth, turn), row)
            turn += 1
        else:
            fitting = min(room // stride + 1, length - turn)
            yield piece.part(depth, turn, Loop(fitting, stride, tile_step))
            turn += fitting


def select(piece: Piece, wanted: range) -> Iterator[Piece]:
    """The elements of `piece` that are in the rising range `wanted`, numbered by place in it."""
    if not piece.loops:
        if piece.start in wanted:
            yield Piece(wanted.index(piece.start), piece.tile, ())
        return
    _, stride, tile_step = piece.loops[0]
    inside, edges = _turns_between(piece.start, piece.loops, wanted[0], wanted[-1])
    for turn in edges:
        yield from select(piece.part(0, turn), wanted)
    cycle = period(stride, wanted.step)
    phases = inside[:cycle]
    if len(piece.loops) == 1:
        # At most one phase meets `wanted`: solve for it, since a huge step has too many to try.
        distance = (wanted.start - piece.start) // gcd(stride, wanted.step)
        solution = distance * pow(stride // gcd(stride, wanted.step), -1, cycle)
        phases = phases[(solution - phases.start) % cycle :][:1]
    for turn in phases:
        repeats = len(range(turn, inside.stop, cycle))
        outer = Loop(repeats, stride * cycle // wanted.step, tile_step * cycle)
        for start, tile, loops in select(piece.part(0, turn), wanted):
            yield Piece(start, tile, (outer, *loops))


def overlap(start: int, loops: Loops, other_start: int, other_loops: Loops) -> int:
    """How many elements two nests of loops both visit."""
    if not loops and not other_loops:
        return int(start == other_start)
    other_stride = other_loops[0].stride if other_loops else 1
    if not loops or loops[0].stride < other_stride:
        return overlap(other_start, other_loops, start, loops)
    stride, inner = loops[0].stride, loops[1:]
    inside, edges = _turns_between(start, loops, other_start, other_start + span(other_loops))
    # Between its ends the other nest repeats, so turns a whole cycle apart share equally many.
    cycle = period(stride, other_stride)
    weights = [(turn, len(range(turn, inside.stop, cycle))) for turn in inside[:cycle]]
    weights += [(turn, 1) for turn in edges]
    return sum(
        weight * overlap(start + turn * stride, inner, other_start, other_loops)
        for turn, weight in weights
    )


def _turns_between(start: int, loops: Loops, low: int, high: int) -> tuple[range, list[int]]:
    """The outer loop's turns that lie wholly in `[low, high]`, and those that cross an end."""
    length, stride, _ = loops[0]
    end = start + span(loops[1:])
    first, stop = max(0, -((end - low) // stride)), min(length, (high - start) // stride + 1)
    inside = range(max(0, -((start - low) // stride)), min(length, (high - end) // stride + 1))
    ends = sorted({first, stop - 1}) if first < stop else []
    return inside, [turn for turn in ends if turn not in inside]
