"""Choosing how a reorder moves its elements, so that it makes few calls and keeps little."""

from functools import lru_cache
from itertools import islice
from math import prod
from typing import NamedTuple

from replicasim._tiles.copies import Copy, member_copies, tiles_cut_alike
from replicasim._tiles.cover import SMALL_TENSOR
from replicasim._tiles.mapping import TileMapping
from replicasim._tiles.pieces import volume
from replicasim._tiles.tile_order import in_tile_order

# A bound strided copy, with its two views, takes about as much memory as this many indices.
INDICES_PER_COPY = 64
# Up to this many copies take less time than a second pass over a big tensor.
_FEW_COPIES = 256


class Plan(NamedTuple):
    copies: list[Copy]
    # If not 0, they copy from a list of the elements in tile order, which takes about this many
    # more copies to make.
    listing: int = 0

    @property
    def runs(self) -> int:
        """How many contiguous runs the copies move."""
        return sum(
            len(copy.members) * prod(axis[0] for axis in copy.axes if axis[1:] != (1, 1))
            for copy in self.copies
        )


@lru_cache(maxsize=256)
def plan_for(mapping: TileMapping, members: range, shards: int) -> Plan | None:
    """Strided copies for these members' shards, or None if a table of indices is smaller."""
    cover = mapping._cover
    most = max(3, cover.size // INDICES_PER_COPY)

    def at_most(limit: int, source: TileMapping) -> list[Copy] | None:
        if not source._cover.one_box_per_tile:
            return None
        found = member_copies(tiles_cut_alike(source, shards), members, shards)
        copies = list(islice(found, limit + 1))
        return copies if len(copies) <= limit else None

    if (direct := at_most(min(most, _FEW_COPIES), mapping)) is not None:
        return Plan(direct)
    if cover.size <= SMALL_TENSOR:
        return None
    boxes = sum(1 if cover.one_box_per_tile else volume(piece.grid) for piece in cover.pieces)
    if boxes > most or (listed := at_most(most - boxes, in_tile_order(mapping))) is None:
        return None
    direct = at_most(min(most, 2 * (boxes + len(listed))), mapping)
    return Plan(listed, boxes) if direct is None else Plan(direct)
