"""Undoing views: a mapping for a view's input that gives the view a wanted mapping.

A reshape is undone by `TileMapping.reshape` to the input's shape, a concatenation by slicing.
"""

from replicasim._tiles.layouts import blocks
from replicasim._tiles.mapping import TileMapping, concatenate, slice_ranges
from replicasim._tiles.target import Target


def undo_slice(
    wanted: TileMapping, shape: tuple[int, ...], slices: tuple[slice, ...], itemsize: int
) -> TileMapping | None:
    """A mapping of `shape` whose `slices` are laid out as `wanted`, and the rest in blocks.

    None if a slice is empty or skips elements, or if the result has no compact form.
    """
    ranges = slice_ranges(shape, slices)
    if tuple(map(len, ranges)) != wanted.shape:
        raise ValueError(f"{slices} of shape {shape} do not have shape {wanted.shape}")
    if not all(kept and abs(kept[-1] - kept[0]) + 1 == len(kept) for kept in ranges):
        return None
    target, next_tile = Target(wanted.tiles), wanted._first_tile + wanted.tiles_used
    whole = wanted[tuple(slice(None, None, 1 if kept.step > 0 else -1) for kept in ranges)]
    for axis, kept in enumerate(ranges):
        if whole is None or len(kept) == shape[axis]:
            continue
        low = min(kept[0], kept[-1])
        margins = []
        for length in (low, shape[axis] - low - len(kept)):
            margin_shape = (*whole.shape[:axis], length, *whole.shape[axis + 1 :])
            margins.append(blocks(margin_shape, itemsize, target, next_tile))
            next_tile += margins[-1].tiles_used
        whole = concatenate([margins[0], whole, margins[1]], axis)
    return whole
