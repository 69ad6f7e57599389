"""Targets, tile mappings and the collective-balanced reorder. NumPy only: it knows no IR.

- Create a `TileMapping` with `linear`, `blocks`, `columns` or `from_intervals`.
- Follow views forwards with its `reshape`, `transpose` and slicing, and with `concatenate`;
  backwards with `reshape`, `transpose`, `undo_slice` and slicing. All but `reshape` give None
  where the exact answer has no compact form.
- `elements_moved` counts what an exchange between two mappings moves.
- `Reorder` cuts a mapped tensor into shards.

Results are cached by shape, so asking again for each op of a long program is cheap.
"""

from replicasim._tiles.cover import SMALL_TENSOR
from replicasim._tiles.layouts import FLOOR_BYTES, blocks, columns, from_intervals, linear
from replicasim._tiles.mapping import TileMapping, concatenate, elements_moved
from replicasim._tiles.reorder import PlainOrder, Reorder
from replicasim._tiles.target import Target
from replicasim._tiles.unwinding import undo_slice

__all__ = [
    "FLOOR_BYTES",
    "SMALL_TENSOR",
    "PlainOrder",
    "Reorder",
    "Target",
    "TileMapping",
    "blocks",
    "columns",
    "concatenate",
    "elements_moved",
    "from_intervals",
    "linear",
    "undo_slice",
]
