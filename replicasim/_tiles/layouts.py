"""The layouts that a tensor can be created with.

Each takes the tensor's shape, the bytes in an element and the target, and uses successive tiles
from `first_tile`, wrapping round. Only tiles at a tensor's edge hold under 128 bytes.

To put successive small tensors on successive tiles, add each mapping's `tiles_used` to the
`first_tile` of the next. Start big tensors on tile 0: they fill most tiles anyway, and
`elements_moved` has to count afresh for each new distance between first tiles.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import lcm, prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from replicasim._support.arrays import Shape
from replicasim._support.extents import strides_of
from replicasim._tiles.cover import Cover
from replicasim._tiles.mapping import TileMapping
from replicasim._tiles.pieces import Loop, Piece, make_piece
from replicasim._tiles.target import Target

FLOOR_BYTES = 128
_GRAIN_BYTES = 8
# Long sides of blocks are multiples of this, so that 2, 4 or 8 shards take whole rows of a block.
_SIDE_MULTIPLE = 8
# Blocks are compared with this margin on each side, which favours square ones over thin ones.
_SIDE_MARGIN = 4


def linear(
    shape: Shape, itemsize: int, target: Target, first_tile: int = 0, *, multiple: int = 1
) -> TileMapping:
    """Equal runs of consecutive elements, in whole 8-byte grains and multiples of `multiple`."""
    cover = _linear(prod(shape), itemsize, target.tiles, multiple)
    return TileMapping(tuple(shape), cover, first_tile % target.tiles)


def blocks(shape: Shape, itemsize: int, target: Target, first_tile: int = 0) -> TileMapping:
    """Near-square blocks of the matrix whose columns are the last axis, as `matmul` wants."""
    cover = _blocks(prod(shape[:-1]), prod(shape[-1:]), itemsize, target.tiles)
    return TileMapping(tuple(shape), cover, first_tile % target.tiles)


def columns(
    shape: Shape, itemsize: int, target: Target, first_tile: int = 0, *, axis: int
) -> TileMapping:
    """A few columns of every entry along `axis` on each tile, as `gather` wants its table.

    The entries are divided too only where whole columns would not fit in a tile's memory.
    """
    axis = normalize_axis_index(axis, len(shape))
    cover = _columns(prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]), itemsize, target)
    return TileMapping(tuple(shape), cover, first_tile % target.tiles)


def from_intervals(intervals: Sequence[Sequence[range]]) -> TileMapping:
    """The 1-D mapping in which tile `t` holds the runs of consecutive indices `intervals[t]`."""
    runs = sorted((run.start, len(run), t) for t, own in enumerate(intervals) for run in own if run)
    size = 0
    pieces: list[Piece] = []
    for start, length, tile in runs:
        if start != size:
            raise ValueError(f"element {min(start, size)} is not on exactly one tile")
        pieces.append(make_piece(start, tile, [Loop(length, 1)]))
        size += length
    return TileMapping((size,), Cover(pieces, len(intervals)))


@lru_cache(maxsize=4096)
def _linear(size: int, itemsize: int, tiles: int, multiple: int = 1) -> Cover:
    run = max(_ceil_div(size, tiles), _ceil_div(FLOOR_BYTES, itemsize))
    grain = lcm(_whole_grains(1, itemsize), multiple)
    return _grid((size,), (_round_up(run, grain),), tiles)


@lru_cache(maxsize=4096)
def _blocks(height: int, width: int, itemsize: int, tiles: int) -> Cover:
    floor = _ceil_div(FLOOR_BYTES, itemsize)
    if height * width <= floor:
        return _linear(height * width, itemsize, tiles)

    def tidy(side: int) -> int:
        return side if side <= 2 * _SIDE_MULTIPLE else _round_up(side, _SIDE_MULTIPLE)

    candidates = []
    for narrowest in np.unique(-(-width // np.arange(1, min(tiles, width) + 1))).tolist():
        block_width = min(width, tidy(_whole_grains(narrowest, itemsize)))
        tiles_down = tiles // _ceil_div(width, block_width)
        lowest = max(_ceil_div(height, tiles_down), _ceil_div(floor, block_width))
        block_height = min(height, tidy(lowest))
        if block_height * block_width >= floor:
            cost = (block_height + _SIDE_MARGIN) * (block_width + _SIDE_MARGIN)
            candidates.append((cost, block_height, block_width))
    return _grid((height, width), min(candidates)[1:], tiles)


@lru_cache(maxsize=4096)
def _columns(before: int, entries: int, after: int, itemsize: int, target: Target) -> Cover:
    if not before * entries * after:
        return Cover((), target.tiles)
    fewest = _ceil_div(FLOOR_BYTES, itemsize * entries)
    narrowest = max(fewest, _ceil_div(after, max(1, target.tiles // before)))
    width = min(after, _whole_grains(narrowest, itemsize))
    depth = min(before, max(_ceil_div(before, target.tiles), _ceil_div(fewest, width)))
    height = entries
    if depth * entries * width * itemsize > target.tile_memory:
        tiles_down = target.tiles // (_ceil_div(before, depth) * _ceil_div(after, width))
        lowest = _ceil_div(FLOOR_BYTES, itemsize * depth * width)
        height = max(_ceil_div(entries, tiles_down), lowest)
    return _grid((before, entries, after), (depth, height, width), target.tiles)


def _grid(shape: Shape, block: Shape, tiles: int) -> Cover:
    """One block on each tile, in C order; those at the far edges are cut short."""
    counts = [_ceil_div(length, side) for length, side in zip(shape, block, strict=True)]
    factors = []
    for length, side, stride, step in zip(
        shape, block, strides_of(shape), strides_of(counts), strict=True
    ):
        full, rest = divmod(length, side)
        body = Piece(0, 0, (Loop(full, side * stride, step), Loop(side, stride)))
        edge = Piece(full * side * stride, full * step, (Loop(rest, stride),))
        factors.append([piece for piece, present in ((body, full), (edge, rest)) if present])
    pieces = (
        make_piece(
            sum(part.start for part in parts),
            sum(part.tile for part in parts),
            [loop for part in parts for loop in part.loops],
        )
        for parts in product(*factors)
    )
    return Cover(pieces, tiles)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _round_up(number: int, multiple: int) -> int:
    return _ceil_div(number, multiple) * multiple


def _whole_grains(elements: int, itemsize: int) -> int:
    return _round_up(elements, max(1, _GRAIN_BYTES // itemsize))
