"""A tensor's elements listed tile by tile, from which any reorder takes few strided copies."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

import numpy as np

from replicasim._tiles.copies import Copy, member_copies, tiles_cut_alike
from replicasim._tiles.cover import Cover, indices_on
from replicasim._tiles.mapping import TileMapping
from replicasim._tiles.pieces import Indices, Loop, make_piece


def in_tile_order(mapping: TileMapping) -> TileMapping:
    """The mapping of that list."""
    pieces, start, tile = [], 0, 0
    for size, equal in groupby(mapping.elements_per_tile().tolist()):
        count = len(list(equal))
        if size:
            pieces.append(make_piece(start, tile, [Loop(count, size, 1), Loop(size, 1)]))
        start, tile = start + count * size, tile + count
    return TileMapping((start,), Cover(pieces, mapping.tiles))


def indices_by_tile(mapping: TileMapping) -> Iterator[Indices]:
    """The flat indices on each tile in use."""
    for tile in np.flatnonzero(mapping.elements_per_tile()).tolist():
        yield indices_on(mapping._cover, mapping._own_tile(tile))


@lru_cache(maxsize=32)
def listing_copies(mapping: TileMapping, limit: int) -> list[Copy] | None:
    """The copies that make the list, unless a ragged layout needs more than `limit`."""
    if mapping._cover.one_box_per_tile:
        return list(member_copies(tiles_cut_alike(mapping, 1), range(1), 1))
    # The boxes on a tile may alternate, so look for strides in the indices themselves.
    copies: list[Copy] = []
    position = 0
    for indices in indices_by_tile(mapping):
        for start, count, stride, length in _strided_runs(indices):
            copies.append(Copy(start, position, ((count, stride, length), (length, 1, 1))))
            position += count * length
        if len(copies) > limit:
            return None
    return copies


def _strided_runs(indices: Indices) -> Iterator[tuple[int, int, int, int]]:
    """Rising indices as evenly spaced runs: the first index, and their count, stride and length."""
    edges = np.concatenate(([0], np.flatnonzero(np.diff(indices) != 1) + 1, [len(indices)]))
    starts, lengths = indices[edges[:-1]], np.diff(edges)
    # The stride to each run from the one before, or 0 if their lengths differ.
    strides = np.where(np.diff(lengths) == 0, np.diff(starts), 0)
    changes = np.flatnonzero(np.diff(strides, append=-1)) + 1
    first = 0
    while first < len(starts):
        stride = int(strides[first]) if first < len(strides) else 0
        last = int(changes[changes.searchsorted(first, "right")]) if stride else first
        yield int(starts[first]), last - first + 1, stride, int(lengths[first])
        first = last + 1
