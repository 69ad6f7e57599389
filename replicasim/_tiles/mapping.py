"""Tile mappings: which tile holds each element of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray

from replicasim._tiles import views
from replicasim._tiles.cover import Cover, boxes_by_tile, elements_in_place, indices_on
from replicasim._tiles.pieces import visited_elements


@dataclass(frozen=True, slots=True, repr=False)
class TileMapping:
    """Which tile holds each element of a tensor of `shape`. Every element is on exactly one.

    Its size depends on the number of tiles, never on the number of elements. Mappings that compare
    equal place every element alike; two that were reached in different ways may do so and differ.
    """

    shape: tuple[int, ...]
    _cover: Cover
    _first_tile: int = 0

    @property
    def tiles(self) -> int:
        """The number of tiles on the target."""
        return self._cover.tiles

    @property
    def tiles_used(self) -> int:
        """The number of tiles that hold at least one element."""
        return self._cover.tiles_used

    def elements_per_tile(self) -> NDArray[np.int64]:
        """A new array with the number of elements on each of the target's tiles."""
        counts, cut = self._cover.counts, self.tiles - self._first_tile
        return np.concatenate((counts[cut:], counts[:cut]))

    def intervals(self, tile: int) -> list[range]:
        """The runs of flat (C-order) indices that `tile` holds, rising and as long as possible."""
        runs: list[tuple[int, int]] = []
        for start, loops in boxes_by_tile(self._cover).get(self._own_tile(tile), []):
            length = 1
            if loops and loops[-1].stride == 1:
                length, loops = loops[-1].length, loops[:-1]
            runs += [(first, length) for first in visited_elements(start, loops).ravel().tolist()]
        intervals: list[range] = []
        for first, length in sorted(runs):
            joins = intervals and intervals[-1].stop == first
            intervals.append(range(intervals.pop().start if joins else first, first + length))
        return intervals

    def values(self, array: ArrayLike, tile: int) -> NDArray[Any]:
        """The elements of `array`, which has this shape, that `tile` holds, by rising index."""
        array = np.asarray(array)
        if array.shape != self.shape:
            raise ValueError(f"the mapping is for shape {self.shape}, not {array.shape}")
        return array.flat[indices_on(self._cover, self._own_tile(tile))]

    def reshape(self, shape: Sequence[int]) -> "TileMapping":
        """The mapping of the tensor reshaped to `shape`, which has no -1 in it."""
        shape = tuple(map(index, shape))
        if prod(shape) != self._cover.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape a mapping of shape {self.shape} to {shape}")
        return TileMapping(shape, self._cover, self._first_tile)

    def transpose(self, permutation: Sequence[int]) -> "TileMapping | None":
        """The mapping of the transposed tensor, or None if that has no compact form."""
        axes = normalize_axis_tuple(tuple(permutation), len(self.shape))
        if len(axes) != len(self.shape):
            raise ValueError(f"{axes} is not a permutation of the axes of shape {self.shape}")
        shape = tuple(self.shape[axis] for axis in axes)
        if self.tiles_used <= 1:
            return self.reshape(shape)
        cover = views.transposed(self._cover, self.shape, axes)
        return None if cover is None else TileMapping(shape, cover, self._first_tile)

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> "TileMapping | None":
        """The mapping of the sliced tensor, or None if that has no compact form."""
        cover, shape = self._cover, self.shape
        for axis, wanted in enumerate(slice_ranges(shape, slices)):
            if wanted != range(shape[axis]):
                narrowed = views.sliced(cover, shape, axis, wanted)
                if narrowed is None:
                    return None
                cover, shape = narrowed, (*shape[:axis], len(wanted), *shape[axis + 1 :])
        return TileMapping(shape, cover, self._first_tile)

    def __repr__(self) -> str:
        return f"<TileMapping of shape {self.shape} on {self.tiles_used} of {self.tiles} tiles>"

    def _shifted(self, tiles: int) -> "TileMapping":
        """The same layout that many tiles further on, wrapping round."""
        return TileMapping(self.shape, self._cover, (self._first_tile + tiles) % self.tiles)

    def _own_tile(self, tile: int) -> int:
        """The cover's number for a tile of the target."""
        if not 0 <= index(tile) < self.tiles:
            raise IndexError(f"there is no tile {tile}: the target has {self.tiles}")
        return (index(tile) - self._first_tile) % self.tiles


def slice_ranges(shape: tuple[int, ...], slices: slice | tuple[slice, ...]) -> list[range]:
    """The positions that `slices` keep along every axis of `shape`."""
    slices = slices if isinstance(slices, tuple) else (slices,)
    if not all(isinstance(each, slice) for each in slices):
        raise TypeError(f"a mapping is indexed by slices only, not by {slices}")
    if len(slices) > len(shape):
        raise IndexError(f"{len(slices)} slices are too many for shape {shape}")
    slices += (slice(None),) * (len(shape) - len(slices))
    return [range(length)[each] for length, each in zip(shape, slices, strict=True)]


def concatenate(mappings: Sequence[TileMapping], axis: int) -> TileMapping | None:
    """The mapping of tensors joined along `axis`, or None if that has no compact form."""
    first = mappings[0]
    axis = normalize_axis_index(axis, len(first.shape))
    if len({(m.tiles, len(m.shape), m.shape[:axis], m.shape[axis + 1 :]) for m in mappings}) > 1:
        raise ValueError(f"cannot concatenate {list(mappings)} along axis {axis}")
    parts = tuple((m._cover, m.shape, m._first_tile - first._first_tile) for m in mappings)
    cover = views.concatenated(parts, axis)
    shape = (*first.shape[:axis], sum(m.shape[axis] for m in mappings), *first.shape[axis + 1 :])
    return None if cover is None else TileMapping(shape, cover, first._first_tile)


def elements_moved(source: TileMapping, destination: TileMapping) -> int:
    """How many elements are on different tiles in two mappings of one shape."""
    if (source.shape, source.tiles) != (destination.shape, destination.tiles):
        raise ValueError(f"{source} and {destination} differ in shape or target")
    if source == destination:
        return 0
    shift = (source._first_tile - destination._first_tile) % source.tiles
    return source._cover.size - elements_in_place(source._cover, destination._cover, shift)
