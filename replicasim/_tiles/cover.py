"""A set of pieces that covers a tensor, with the figures that follow from it."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from replicasim._tiles.pieces import (
    Indices,
    Loops,
    Piece,
    overlap,
    visited_elements,
    visited_tiles,
    volume,
)

# Up to this many elements, a table with an entry for each is quicker than closed forms, and small.
SMALL_TENSOR = 1 << 16


class Cover:
    """Pieces that hold each flat index below `size` once, on tiles numbered from the first in use.

    Mappings that differ only in shape or first tile share one cover, and so its cached figures.
    """

    def __init__(self, pieces: Iterable[Piece], tiles: int) -> None:
        self.pieces = tuple(sorted(pieces))
        self.tiles = tiles
        self.size = sum(volume(piece.loops) for piece in self.pieces)
        self._hash = hash((self.pieces, tiles))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Cover) and (self.tiles, self.pieces) == (other.tiles, other.pieces)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Cover, (self.pieces, self.tiles)

    @cached_property
    def counts(self) -> Indices:
        """The number of elements on each tile."""
        counts = np.zeros(self.tiles, np.int64)
        for piece in self.pieces:
            np.add.at(counts, visited_tiles(piece.tile, piece.grid) % self.tiles, volume(piece.box))
        return counts

    @cached_property
    def tiles_used(self) -> int:
        """The number of tiles that hold anything."""
        return int(np.count_nonzero(self.counts))

    @cached_property
    def one_box_per_tile(self) -> bool:
        """Whether no tile holds several boxes, whose elements might alternate."""
        return sum(volume(piece.grid) for piece in self.pieces) == self.tiles_used


@lru_cache(maxsize=32)
def boxes_by_tile(cover: Cover) -> dict[int, list[tuple[int, Loops]]]:
    """For each tile in use, the first index and the loops of every box on it."""
    boxes = defaultdict(list)
    for piece in cover.pieces:
        box, grid = piece.box, piece.grid
        starts = visited_elements(piece.start, grid).ravel().tolist()
        tiles = visited_tiles(piece.tile, grid).ravel().tolist()
        for start, tile in zip(starts, tiles, strict=True):
            boxes[tile % cover.tiles].append((start, box))
    return dict(boxes)


def indices_on(cover: Cover, tile: int) -> Indices:
    """The flat indices on one tile, in rising order."""
    boxes = [visited_elements(*box).ravel() for box in boxes_by_tile(cover).get(tile, [])]
    return np.sort(np.concatenate(boxes), kind="stable") if boxes else np.empty(0, np.int64)


def tile_table(cover: Cover) -> Indices:
    """The tile of every element. Only for small tensors."""
    table = np.empty(cover.size, np.int64)
    for start, tile, loops in cover.pieces:
        table[visited_elements(start, loops)] = visited_tiles(tile, loops) % cover.tiles
    return table


_recent_tile_table = lru_cache(maxsize=32)(tile_table)


@lru_cache(maxsize=1 << 14)
def elements_in_place(cover: Cover, other: Cover, shift: int) -> int:
    """How many elements on a tile `t` of `cover` are on tile `t + shift` of `other`."""
    if cover.size <= SMALL_TENSOR:
        distance = _recent_tile_table(other) - _recent_tile_table(cover)
        return int(np.count_nonzero((distance == shift) | (distance == shift - cover.tiles)))
    other_boxes = boxes_by_tile(other)
    return sum(
        overlap(*box, *other_box)
        for tile, boxes in boxes_by_tile(cover).items()
        for other_box in other_boxes.get((tile + shift) % cover.tiles, [])
        for box in boxes
    )
