"""The balanced reorder as a few strided copies.

With the elements listed tile by tile, the reorder gives each member as many as a round-robin
assignment would. So where a tile's runs lie follows from its *position*, the number of elements
on earlier tiles, and tiles of one shape whose positions differ by a multiple of the shard count are
cut alike and can be copied together. So can the runs of members that are cut alike.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from replicasim._tiles.mapping import TileMapping
from replicasim._tiles.pieces import (
    Indices,
    Loop,
    Loops,
    Piece,
    period,
    visited_tiles,
    volume,
)


class Copy(NamedTuple):
    """A strided block of the whole tensor and its place in shards, all counted in elements."""

    whole_start: int
    shard_start: int
    axes: tuple[tuple[int, int, int], ...]  # length, stride in the whole, stride in the shard
    # Each of these gets such a block, `member_stride` further on in the whole than the last one's.
    members: range = range(1)
    member_stride: int = 0


def shard_length(count: int, member: int, shards: int) -> int:
    """How many of the first `count` elements go to `member`."""
    return (count - member + shards - 1) // shards


def share(position: int, size: int, member: int, shards: int) -> range:
    """Which of the `size` elements of the tile at `position` go to `member`."""

    def sent_to_earlier_members(count: int) -> int:
        return count // shards * member + min(count % shards, member)

    end = position + size
    first = sent_to_earlier_members(end) - sent_to_earlier_members(position)
    return range(
        first, first + shard_length(end, member, shards) - shard_length(position, member, shards)
    )


def tiles_cut_alike(mapping: TileMapping, shards: int) -> Iterator[Piece]:
    """The mapping as pieces that count positions in place of tiles, in steps that `shards` divides.

    The mapping must have at most one box on each tile.
    """
    counts = mapping.elements_per_tile()
    positions = np.roll(np.cumsum(counts) - counts, -mapping._first_tile)
    for piece in mapping._cover.pieces:
        for even in _evenly_spaced(piece, positions):
            yield from _phases(even, shards)


def member_copies(pieces: Iterable[Piece], members: range, shards: int) -> Iterator[Copy]:
    """The copies that fill these members' shards, given the result of `tiles_cut_alike`."""
    for piece in pieces:
        grid = tuple((length, stride, step // shards) for length, stride, step in piece.grid)
        for alike, distance in _members_cut_alike(piece, members, shards):
            run = share(piece.tile, volume(piece.box), alike[0], shards)
            shard_start = shard_length(piece.tile, alike[0], shards)
            for start, box in _boxes_of_run(piece.start, piece.box, run.start, run.stop):
                axes = tuple((n, step, volume(box[i + 1 :])) for i, (n, step, _) in enumerate(box))
                yield Copy(start, shard_start, grid + axes, alike, distance)
                shard_start += volume(box)


def _members_cut_alike(piece: Piece, members: range, shards: int) -> Iterator[tuple[range, int]]:
    """Members whose runs of a box have one shape, and the distance between those runs."""
    size, row = volume(piece.box), volume(piece.box[1:])
    stride = piece.box[0].stride if piece.box else 0
    # Runs change in length only where the leftovers start and stop going round.
    turns = {edge % shards for edge in (piece.tile, piece.tile + size)}
    edges = sorted({members.start, members.stop, *(turn for turn in turns if turn in members)})
    for first, stop in pairwise(edges):
        if length := len(share(piece.tile, size, first, shards)):
            cycle = period(length, row)
            for member in range(first, stop)[:cycle]:
                yield range(member, stop, cycle), length * cycle // row * stride


def _evenly_spaced(piece: Piece, positions: Indices) -> Iterator[Piece]:
    """Halve `piece` until each loop steps evenly through positions, as when no tile wraps round."""
    grid = piece.grid
    found = positions[visited_tiles(piece.tile, grid) % len(positions)]
    steps = {}
    for axis, loop in enumerate(grid):
        gaps = np.diff(found, axis=axis)
        steps[loop] = int(gaps.flat[0])
        if (gaps != steps[loop]).any():
            widest = max(grid, key=lambda loop: abs(loop.tile_step))
            depth, half = piece.loops.index(widest), widest.length // 2
            for first, length in ((0, half), (half, widest.length - half)):
                part = piece.part(depth, first, widest._replace(length=length))
                yield from _evenly_spaced(part, positions)
            return
    loops = tuple(loop._replace(tile_step=steps.get(loop, 0)) for loop in piece.loops)
    yield Piece(piece.start, int(np.ravel(found)[0]), loops)


def _phases(piece: Piece, shards: int) -> Iterator[Piece]:
    """Part the tiles of `piece` so that all steps between positions are multiples of `shards`."""
    cycles = [period(loop.tile_step, shards) for loop in piece.loops]
    turns = [range(min(c, loop.length)) for c, loop in zip(cycles, piece.loops, strict=True)]
    for firsts in product(*turns):
        phase = piece
        for depth in reversed(range(len(cycles))):
            (length, stride, step), cycle = piece.loops[depth], cycles[depth]
            repeats = len(range(firsts[depth], length, cycle))
            phase = phase.part(depth, firsts[depth], Loop(repeats, stride * cycle, step * cycle))
        yield phase


def _boxes_of_run(start: int, box: Loops, first: int, stop: int) -> Iterator[tuple[int, Loops]]:
    """Elements `first` to `stop` of a box, in order: part of a row, whole rows, part of a row."""
    if not box and first < stop:
        yield start, ()
    while box and first < stop:
        stride, inner = box[0].stride, box[1:]
        row_size = volume(inner)
        row, column = divmod(first, row_size)
        if column or stop - first < row_size:
            taken = min(row_size - column, stop - first)
            yield from _boxes_of_run(start + row * stride, inner, column, column + taken)
        else:
            taken = (stop - first) // row_size * row_size
            yield start + row * stride, (Loop(taken // row_size, stride), *inner)
        first += taken
