"""The collective-balanced reorder, which decides what each shard of a tensor holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from replicasim._support.arrays import Array, Call, Shape
from replicasim._tiles.copies import Copy, shard_length
from replicasim._tiles.cover import tile_table
from replicasim._tiles.layouts import from_intervals
from replicasim._tiles.mapping import TileMapping
from replicasim._tiles.pieces import Indices
from replicasim._tiles.plans import INDICES_PER_COPY, Plan, plan_for
from replicasim._tiles.tile_order import indices_by_tile, listing_copies

Allocator = Callable[[Shape, np.dtype[Any]], Array]
# NumPy has no elements of 2 GiB or more.
_LONGEST_RUN = 2**30


@dataclass(frozen=True, slots=True)
class Reorder:
    """Cuts a tensor into `shards` shards so that each has an equal part of every tile.

    Tile by tile, the elements are cut by rising index into one run for each member. Those left over
    lengthen one run each, going round the members from where the last tile stopped. Zeros pad each
    shard to `shard_size`. Tiles `[0-4] [5-8] [9-10]` give `[0 1 5 9] [2 3 6 10] [4 7 8 pad]`.

    The `bind_` methods return calls that do the work each time they are made, on the arrays given.
    `whole` is C-contiguous, of any shape with the mapping's element count; `rows` has its dtype and
    shape `(shards, shard_size)`, and each row is contiguous. `scratch` gives working memory.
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

    def elements(self, member: int) -> int:
        """The number of real elements in a member's shard; they come before its padding."""
        if not 0 <= member < self.shards:
            raise IndexError(f"there is no member {member} among {self.shards} shards")
        return shard_length(prod(self.mapping.shape), member, self.shards)

    def shard_mapping(self) -> TileMapping:
        """Where the first member's shard lies: each run on the tile that it was cut from."""
        return _shard_mapping(self)

    def bind_rearrange(
        self, whole: Array, rows: Array, scratch: Allocator = np.empty
    ) -> list[Call]:
        """Calls that copy `whole` into `rows`, a shard in each, and zero the padding."""
        return self._bind(whole, rows, range(self.shards), scratch, undo=False)

    def bind_undo(self, rows: Array, whole: Array, scratch: Allocator = np.empty) -> list[Call]:
        """Calls that put `whole` together from the shards in `rows`."""
        return self._bind(whole, rows, range(self.shards), scratch, undo=True)

    def bind_shard(
        self, whole: Array, member: int, out: Array, scratch: Allocator = np.empty
    ) -> list[Call]:
        """Calls that copy one member's shard of `whole` into `out`, and zero its padding."""
        row = out.reshape(1, out.size, copy=False)
        return self._bind(whole, row, range(member, member + 1), scratch, undo=False)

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

    def plan(self, members: range) -> Plan | None:
        """The strided copies that move these members' shards, or None if indices do."""
        return plan_for(self.mapping, members, self.shards)

    def _bind(
        self, whole: Array, rows: Array, members: range, scratch: Allocator, *, undo: bool
    ) -> list[Call]:
        if rows.shape != (len(members), self.shard_size):
            raise ValueError(f"rows need shape {(len(members), self.shard_size)}, not {rows.shape}")
        flat = _flat_bits(whole, prod(self.mapping.shape), whole.dtype, "the whole tensor")
        _flat_bits(rows[0], self.shard_size, whole.dtype, "a shard")
        if not flat.size:
            return []
        rows = rows.view(flat.dtype)
        # Padded shards come last, and the last is the shortest.
        full, shortest = max(0, self._unpadded - members.start), self.elements(members[-1])
        padding = rows[full:, shortest:]
        calls: list[Call] = []
        if padding.size and not undo:
            calls.append(partial(padding.view(np.uint8).fill, 0))

        plan = self.plan(members)
        if plan is None:
            table = _shard_indices(self)[members.start : members.stop]
            parts = (table[:full], rows[:full]), (table[full:, :shortest], rows[full:, :shortest])
            return calls + [_bind_indexed(flat, *part, undo) for part in parts if part[0].size]
        if not plan.listing:
            return calls + _bind_copies(flat, plan.copies, rows, members.start, undo)
        listed = scratch(flat.shape, flat.dtype)
        listing = _bind_listing(self.mapping, flat, listed, undo)
        cutting = _bind_copies(listed, plan.copies, rows, members.start, undo)
        return cutting + listing if undo else calls + listing + cutting

    @property
    def _unpadded(self) -> int:
        """How many shards have no padding."""
        return self.shards - self.padding


class PlainOrder(Reorder):
    """No reorder: the shards are consecutive slices, as those of a plain reduce-scatter are."""

    def elements(self, member: int) -> int:
        size = super().elements(0)
        return min(size, max(0, prod(self.mapping.shape) - member * size))

    def plan(self, members: range) -> Plan:
        size, full = self.shard_size, self._unpadded
        parts = members[: max(0, full - members.start)], range(full, full + 1)
        return Plan(
            [
                Copy(part[0] * size, 0, ((self.elements(part[0]), 1, 1),), part, size)
                for part in parts
                if part and part[0] in members and self.elements(part[0])
            ]
        )

    @property
    def _unpadded(self) -> int:
        return prod(self.mapping.shape) // max(1, self.shard_size)


@lru_cache(maxsize=256)
def _shard_mapping(reorder: Reorder) -> TileMapping:
    positions = [0, *np.cumsum(reorder.mapping.elements_per_tile()).tolist()]
    edges = (shard_length(position, 0, reorder.shards) for position in positions)
    return from_intervals([[range(start, stop)] for start, stop in pairwise(edges)])


@lru_cache(maxsize=32)
def _shard_indices(reorder: Reorder) -> Indices:
    """The flat indices in each member's shard, as rows. Padding has index 0."""
    mapping = reorder.mapping
    tiles = (tile_table(mapping._cover) + mapping._first_tile) % mapping.tiles
    by_tile = np.argsort(tiles, kind="stable")
    # Assign the elements round-robin, then sort each tile's members so that they form runs.
    keys = tiles[by_tile] * reorder.shards + np.arange(len(tiles)) % reorder.shards
    by_member = by_tile[np.argsort(np.sort(keys) % reorder.shards, kind="stable")]
    # Each padded shard lacks just its last element.
    ends = np.cumsum([reorder.elements(member) for member in range(reorder.shards)])
    return np.insert(by_member, ends[reorder._unpadded :], 0).reshape(reorder.shards, -1)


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


def _bind_listing(mapping: TileMapping, flat: Array, listed: Array, undo: bool) -> list[Call]:
    copies = listing_copies(mapping, flat.size // INDICES_PER_COPY)
    if copies is None:
        return [_bind_indexed(flat, _listed_indices(mapping), listed, undo)]
    return _bind_copies(flat, copies, listed[None], 0, undo)


@lru_cache(maxsize=4)
def _listed_indices(mapping: TileMapping) -> Indices:
    return np.concatenate(list(indices_by_tile(mapping)))


def _bind_copies(
    flat: Array, copies: list[Copy], rows: Array, first_member: int, undo: bool
) -> list[Call]:
    itemsize = flat.itemsize
    pitch = rows.strides[0] // itemsize if len(rows) > 1 else 0
    if pitch < 0:
        raise ValueError(f"rows must rise in memory, but have strides {rows.strides}")
    # From the first row to the last, with whatever lies between them.
    stretch = as_strided(rows, [(len(rows) - 1) * pitch + rows.shape[1]], [itemsize])

    def bound(copy: Copy) -> Call:
        members, run = copy.members, 1
        axes = ((len(members), copy.member_stride, members.step * pitch), *copy.axes)
        axes = tuple(axis for axis in axes if axis[0] > 1)
        if axes and axes[-1][1:] == (1, 1) and axes[-1][0] * itemsize <= _LONGEST_RUN:
            # NumPy moves a short contiguous run faster as one long element than in a loop.
            run, axes = axes[-1][0], axes[:-1]
        shape, dtype = [axis[0] for axis in axes], _bits(run * itemsize)

        def view(array: Array, start: int, side: int) -> Array:
            strides = [axis[side] * itemsize for axis in axes]
            return np.ndarray(shape, dtype, array, start * itemsize, strides)

        block = view(flat, copy.whole_start, 1)
        place = view(stretch, (members.start - first_member) * pitch + copy.shard_start, 2)
        target, source = (block, place) if undo else (place, block)
        return partial(target.__setitem__, ..., source)

    return list(map(bound, copies))
