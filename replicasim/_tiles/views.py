"""What transposing, slicing and concatenating do to a cover.

Each gives None where the exact result would take more pieces than a fixed multiple of the tiles.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from math import prod

from replicasim._support.arrays import Shape
from replicasim._support.extents import strides_of
from replicasim._tiles.cover import Cover
from replicasim._tiles.pieces import Loop, Piece, make_piece, select, split_at_rows

# A run of consecutive elements is at most 2 * rank - 1 boxes; this leaves room for chains of views.
_PIECES_PER_TILE = 32
_SPARE_PIECES = 1024


@lru_cache(maxsize=1024)
def transposed(cover: Cover, shape: Shape, permutation: Shape) -> Cover | None:
    """The cover of a tensor of `shape` after its axes are permuted."""
    # Axes that stay together move as one, which spares the cuts between them.
    groups: list[list[int]] = []
    for axis in permutation:
        if groups and groups[-1][-1] == axis - 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    lengths = [prod(shape[axis] for axis in group) for group in groups]
    _, old_shape, strides = zip(
        *sorted(zip(groups, lengths, strides_of(lengths), strict=True)), strict=True
    )
    pieces = (_join(factors, strides) for factors in _factorise(cover.pieces, old_shape))
    return _compact(pieces, cover.tiles)


@lru_cache(maxsize=1024)
def sliced(cover: Cover, shape: Shape, axis: int, wanted: range) -> Cover | None:
    """The cover of the positions `wanted` along one axis of a tensor of `shape`."""
    if not wanted:
        return Cover((), cover.tiles)
    before, length, after = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
    strides, offset = [len(wanted) * after, after, 1], 0
    if wanted.step < 0:
        wanted, strides[1], offset = wanted[::-1], -after, (len(wanted) - 1) * after
    # Parts that the slice misses yield no piece, so the limit has to count them too.
    factorised = list(
        islice(_factorise(cover.pieces, (before, length, after)), _limit(cover.tiles))
    )
    if len(factorised) == _limit(cover.tiles):
        return None
    pieces = (
        _join((outer, kept, inner), strides, offset)
        for outer, middle, inner in factorised
        for kept in select(middle, wanted)
    )
    return _compact(pieces, cover.tiles)


@lru_cache(maxsize=1024)
def concatenated(parts: tuple[tuple[Cover, Shape, int], ...], axis: int) -> Cover | None:
    """The cover of tensors joined along `axis`; each part is a cover, its shape and first tile."""
    row = sum(prod(shape[axis:]) for _, shape, _ in parts)

    def pieces() -> Iterator[Piece]:
        offset = 0
        for cover, shape, first_tile in parts:
            matrix = prod(shape[:axis]), prod(shape[axis:])
            for factors in _factorise(cover.pieces, matrix):
                start, tile, loops = _join(factors, (row, 1), offset)
                yield Piece(start, tile + first_tile, loops)
            offset += matrix[1]

    return _compact(pieces(), parts[0][0].tiles)


def _factorise(pieces: Iterable[Piece], shape: Sequence[int]) -> Iterator[tuple[Piece, ...]]:
    """Cut `pieces` into products that have one factor for each axis, in positions along it."""
    row = prod(shape[1:])
    for piece in pieces:
        if len(shape) == 1:
            yield (piece,)
            continue
        for start, tile, loops in split_at_rows(piece, row):
            down = tuple(Loop(n, stride // row, step) for n, stride, step in loops if stride >= row)
            along = Piece(start % row, 0, loops[len(down) :])
            for factors in _factorise([along], shape[1:]):
                yield (Piece(start // row, tile, down), *factors)


def _join(factors: Sequence[Piece], strides: Sequence[int], start: int = 0) -> Piece:
    """The product of `factors` in a tensor whose axes have `strides`."""
    tile, loops = 0, []
    for factor, unit in zip(factors, strides, strict=True):
        start += factor.start * unit
        tile += factor.tile
        loops += [Loop(length, stride * unit, step) for length, stride, step in factor.loops]
    return make_piece(start, tile, loops)


def _limit(tiles: int) -> int:
    return _PIECES_PER_TILE * tiles + _SPARE_PIECES


def _compact(pieces: Iterable[Piece], tiles: int) -> Cover | None:
    taken = list(islice(pieces, _limit(tiles)))
    return Cover(taken, tiles) if len(taken) < _limit(tiles) else None
