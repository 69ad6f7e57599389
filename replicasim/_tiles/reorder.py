"""The collective-balanced reorder, which decides what each shard of a tensor holds."""

from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from replicasim._support.arrays import Array, Call
from replicasim._tiles.copies import Copy, member_copies, shard_length, share, tiles_cut_alike
from replicasim._tiles.cover import SMALL_TENSOR, indices_on, tile_table
from replicasim._tiles.layouts import from_intervals
from replicasim._tiles.mapping import TileMapping
from replicasim._tiles.pieces import Indices, Piece

# A bound strided copy, with its two views, takes about as much memory as this many indices.
_INDICES_PER_COPY = 64


@dataclass(frozen=True, slots=True)
class Reorder:
    """Cuts a tensor into `shards` shards so that each has an equal part of every tile.

    Tile by tile, the elements are cut by rising index into one run for each member. Those left over
    lengthen one run each, going round the members from where the last tile stopped. Zeros pad each
    shard to `shard_size`. Tiles `[0-4] [5-8] [9-10]` give `[0 1 5 9] [2 3 6 10] [4 7 8 pad]`.

    The `bind_` methods return calls that do the work each time they are made, on the arrays given.
    `whole` is C-contiguous, of any shape with the mapping's element count; `rows` has its dtype and
    shape `(shards, shard_size)`, and each row is contiguous.
    """

    mapping: TileMapping
    shards: int

    def __post_init__(self) -> None:
        if self.shards < 1:
            raise ValueError(f"a tensor needs at least 1 shard, not {self.shards}")

    @property
    def shard_size(self) -> int:
        """The length of every shard, padding included."""
        return self.elements(0)

    @property
    def padding(self) -> int:
        """The number of padded elements in all shards together."""
        return -prod(self.mapping.shape) % self.shards

    @property
    def is_strided(self) -> bool:
        """Whether strided copies can do the work, as they can for every freshly created layout.

        If not, as for the transpose of most linear layouts, a big tensor is moved far more slowly.
        """
        return self.mapping._cover.one_box_per_tile

    def elements(self, member: int) -> int:
        """The number of real elements in a member's shard; they come before its padding."""
        if not 0 <= member < self.shards:
            raise IndexError(f"there is no member {member} among {self.shards} shards")
        return shard_length(prod(self.mapping.shape), member, self.shards)

    def shard_mapping(self) -> TileMapping:
        """Where the first member's shard lies: each run on the tile that it was cut from."""
        return _shard_mapping(self)

    def bind_rearrange(self, whole: Array, rows: Array) -> list[Call]:
        """Calls that copy `whole` into `rows`, a shard in each, and zero the padding."""
        return self._bind(whole, self._by_member(rows), undo=False)

    def bind_undo(self, rows: Array, whole: Array) -> list[Call]:
        """Calls that put `whole` together from the shards in `rows`."""
        return self._bind(whole, self._by_member(rows), undo=True)

    def bind_shard(self, whole: Array, member: int, out: Array) -> list[Call]:
        """Calls that copy one member's shard of `whole` into `out`, and zero its padding."""
        return self._bind(whole, {member: out}, undo=False)

    def rearrange(self, whole: Array) -> Array:
        """A new array with one shard of `whole`, which need not be contiguous, in each row."""
        rows = np.empty((self.shards, self.shard_size), whole.dtype)
        for call in self.bind_rearrange(np.ascontiguousarray(whole), rows):
            call()
        return rows

    def undo(self, rows: Array) -> Array:
        """A new array of the mapping's shape, put together from the shards in `rows`."""
        whole = np.empty(self.mapping.shape, rows.dtype)
        for call in self.bind_undo(np.ascontiguousarray(rows), whole):
            call()
        return whole

    def moves(self) -> tuple[int, int]:
        """The strided copies that move the first shard, and their contiguous runs.

        There are none if it is moved by a table of indices.
        """
        pieces = self._strided_pieces()
        copies = [] if pieces is None else list(member_copies(pieces, 0, self.shards))
        runs = (prod(axis[0] for axis in copy.axes if axis[1:] != (1, 1)) for copy in copies)
        return len(copies), sum(runs)

    def _by_member(self, rows: Array) -> dict[int, Array]:
        if rows.shape != (self.shards, self.shard_size):
            raise ValueError(f"rows need shape {(self.shards, self.shard_size)}, not {rows.shape}")
        return dict(enumerate(rows))

    def _bind(self, whole: Array, shards: dict[int, Array], *, undo: bool) -> list[Call]:
        flat = _flat_bits(whole, prod(self.mapping.shape), whole.dtype, "the whole tensor")
        calls: list[Call] = []
        unpadded = {}
        for member, shard in shards.items():
            bits = _flat_bits(shard, self.shard_size, whole.dtype, "a shard")
            count = self.elements(member)
            if count:
                unpadded[member] = bits[:count]
            if count < self.shard_size and not undo:
                calls.append(partial(bits[count:].view(np.uint8).fill, 0))
        return calls + self._bind_moves(flat, unpadded, undo) if unpadded else calls

    def _strided_pieces(self) -> list[Piece] | None:
        """What strided copies move, if they can and no table of indices would be smaller."""
        if not self.is_strided:
            return None
        pieces = tiles_cut_alike(self.mapping, self.shards)
        is_few = (len(pieces) - 1) * _INDICES_PER_COPY <= self.shard_size
        return pieces if is_few or prod(self.mapping.shape) > SMALL_TENSOR else None

    def _bind_moves(self, flat: Array, shards: dict[int, Array], undo: bool) -> list[Call]:
        if (pieces := self._strided_pieces()) is not None:
            return [
                _bind_copy(flat, copy, shard, undo)
                for member, shard in shards.items()
                for copy in member_copies(pieces, member, self.shards)
            ]
        if flat.size <= SMALL_TENSOR:
            indices = _shard_indices(self)
            return [_bind_indexed(flat, indices[k], shard, undo) for k, shard in shards.items()]
        return [partial(self._move_tile_by_tile, flat, shards, undo)]

    def _move_tile_by_tile(self, flat: Array, shards: dict[int, Array], undo: bool) -> None:
        """Works out indices afresh, since keeping them would cost more than sharding saves."""
        position = 0
        for tile in np.flatnonzero(self.mapping.elements_per_tile()).tolist():
            indices = indices_on(self.mapping._cover, self.mapping._own_tile(tile))
            for member, shard in shards.items():
                run = share(position, len(indices), member, self.shards)
                place = shard[shard_length(position, member, self.shards) :][: len(run)]
                _bind_indexed(flat, indices[run.start : run.stop], place, undo)()
            position += len(indices)


class PlainOrder(Reorder):
    """No reorder: the shards are consecutive slices, as those of a plain reduce-scatter are."""

    @property
    def is_strided(self) -> bool:
        return True

    def elements(self, member: int) -> int:
        size = super().elements(0)
        return min(size, max(0, prod(self.mapping.shape) - member * size))

    def moves(self) -> tuple[int, int]:
        return 1, 1

    def _bind_moves(self, flat: Array, shards: dict[int, Array], undo: bool) -> list[Call]:
        pairs = ((flat[k * self.shard_size :][: len(shard)], shard) for k, shard in shards.items())
        return [partial(np.copyto, a, b) if undo else partial(np.copyto, b, a) for a, b in pairs]


@lru_cache(maxsize=256)
def _shard_mapping(reorder: Reorder) -> TileMapping:
    positions = [0, *np.cumsum(reorder.mapping.elements_per_tile()).tolist()]
    edges = (shard_length(position, 0, reorder.shards) for position in positions)
    return from_intervals([[range(start, stop)] for start, stop in pairwise(edges)])


@lru_cache(maxsize=32)
def _shard_indices(reorder: Reorder) -> list[Indices]:
    """The flat indices in each member's shard. Only for small tensors."""
    mapping = reorder.mapping
    tiles = (tile_table(mapping._cover) + mapping._first_tile) % mapping.tiles
    by_tile = np.argsort(tiles, kind="stable")
    # Assign the elements round-robin, then sort each tile's members so that they form runs.
    keys = tiles[by_tile] * reorder.shards + np.arange(len(tiles)) % reorder.shards
    members = np.sort(keys) % reorder.shards
    ends = np.cumsum(np.bincount(members))
    return np.split(by_tile[np.argsort(members, kind="stable")], ends[:-1])


def _flat_bits(array: Array, size: int, dtype: np.dtype[Any], role: str) -> Array:
    """A flat view of `array` as plain bits, which NumPy copies faster than structured elements."""
    if (array.size, array.dtype) != (size, dtype):
        raise ValueError(
            f"{role} needs {size} elements of {dtype}, not {array.size} of {array.dtype}"
        )
    if not array.flags.c_contiguous:
        raise ValueError(f"{role} must be C-contiguous, but has strides {array.strides}")
    return array.reshape(-1).view(_bits(array.itemsize))


def _bits(itemsize: int) -> str:
    return f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"


def _bind_indexed(flat: Array, indices: Indices, shard: Array, undo: bool) -> Call:
    if undo:
        return partial(flat.__setitem__, indices, shard)
    # The default mode would copy through a buffer.
    return partial(flat.take, indices, out=shard, mode="clip")


def _bind_copy(flat: Array, copy: Copy, shard: Array, undo: bool) -> Call:
    axes, itemsize, run = copy.axes, flat.itemsize, 1
    if axes and axes[-1][1:] == (1, 1):
        # NumPy moves a short contiguous run faster as one long element than in a loop of its own.
        run, axes = axes[-1][0], axes[:-1]
    shape, dtype = [axis[0] for axis in axes], _bits(run * itemsize)

    def view(array: Array, start: int, strides: list[int]) -> Array:
        return np.ndarray(shape, dtype, array, start * itemsize, [s * itemsize for s in strides])

    block = view(flat, copy.whole_start, [axis[1] for axis in axes])
    place = view(shard, copy.shard_start, [axis[2] for axis in axes])
    return (
        partial(block.__setitem__, ..., place) if undo else partial(place.__setitem__, ..., block)
    )
