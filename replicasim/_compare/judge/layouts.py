"""How the parts that replicas hold make up the reference's tensor."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np

from replicasim._compare.capture import NotComparable
from replicasim._support.arrays import Array, Shape
from replicasim._support.extents import divisors
from replicasim._support.words import did_you_mean

PADDING = -1

_DECLARED = re.compile(r"equal|sum|mean|any|ignore|axis:(?P<axis>-?\d+)(:(?P<blocks>[1-9]\d*))?")


class Declared(NamedTuple):
    """A layout that the user states."""

    kind: str
    axis: int = 0
    blocks: int = 1

    @staticmethod
    def parse(text: str) -> "Declared":
        if not (match := _DECLARED.fullmatch(text.strip().lower())):
            raise ValueError(
                f"There is no layout {text!r}. Choose from equal, axis:A, axis:A:BLOCKS, sum, "
                "mean, "
                "any and ignore."
            )
        if match["axis"] is None:
            return Declared(match[0])
        return Declared("axis", int(match["axis"]), int(match["blocks"] or 1))


def check_names(declared: Mapping[str, Declared], names: set[str]) -> None:
    if unknown := declared.keys() - names:
        name = min(unknown)
        raise NotComparable(
            f"A layout is declared for '{name}', but no variable or stream has that "
            f"name.{did_you_mean(name, names)}"
        )


class Layout(NamedTuple):
    description: str
    # For each piece, where its elements lie in the flat whole.
    indices: Sequence[Array]

    def gather(self, whole: Array, piece: int) -> tuple[Array, Array]:
        """What a piece should hold, flat, and which of its elements are not padding.

        The first axis of `whole` is time.
        """
        index = self.indices[piece].ravel()
        real = index != PADDING
        return whole.reshape(len(whole), -1)[:, index[real]], real


def regular_layouts(
    whole: Shape, shapes: Sequence[Shape], declared: Declared | None = None
) -> Iterator[Layout]:
    """The usual ways for pieces of these shapes, in the order of their replicas, to be a whole."""
    index = np.arange(math.prod(whole)).reshape(whole)
    kind = declared.kind if declared else None
    if all(math.prod(shape) == index.size for shape in shapes) and kind != "axis":
        yield Layout("equal", [index] * len(shapes))
        if whole == shapes[0][::-1] and len(whole) == 2:
            yield Layout("transposed", [index.T] * len(shapes))
    if kind == "equal" or not index.size or not all(map(math.prod, shapes)):
        return
    if len(set(shapes)) > 1:
        yield from _uneven_cuts(index, shapes)
        return
    part = (1,) * (len(whole) - len(shapes[0])) + shapes[0]
    if len(part) == len(whole):
        yield from _cuts(index, part, len(shapes), declared)
    if not declared and (len(whole) != 1 or len(part) != 1):
        for layout in _cuts(index.ravel(), (math.prod(part),), len(shapes), None):
            yield layout._replace(description=layout.description.replace("along axis 0", "flat"))


def _cuts(index: Array, part: Shape, pieces: int, declared: Declared | None) -> Iterator[Layout]:
    counts = [-(-extent // own) for extent, own in zip(index.shape, part, strict=True)]
    axes = [axis for axis, count in enumerate(counts) if count > 1]
    if declared and axes != [declared.axis % max(index.ndim, 1)]:
        return
    # So much padding can be added that the last pieces hold nothing else.
    choices = [counts] + [
        [more if axis == axes[0] else 1 for axis in range(index.ndim)]
        for more in divisors(pieces)
        if len(axes) == 1 and more > counts[axes[0]] and index.shape[axes[0]] % part[axes[0]]
    ]
    for counts in choices:
        tiles = math.prod(counts)
        if pieces % tiles or (tiles == 1 and index.shape == part):
            continue
        padding = [(0, c * p - e) for c, p, e in zip(counts, part, index.shape, strict=True)]
        padded = np.pad(index, padding, constant_values=PADDING) if np.any(padding) else index
        interleaved = divisors(part[axes[0]]) if len(axes) == 1 else [1]
        for blocks in [declared.blocks] if declared else interleaved:
            if axes and part[axes[0]] % blocks:
                continue
            text = f"cut in {tiles} along axis {' and '.join(map(str, axes))}" if axes else "padded"
            text += f", in {blocks} interleaved blocks" * (blocks > 1)
            for order in permutations(axes):
                cut = _tiles(padded, [(axis, counts[axis]) for axis in order], blocks)
                # Neighbouring pieces may be copies of one another.
                for stride in divisors(pieces // tiles):
                    yield Layout(text, [cut[piece // stride % tiles] for piece in range(pieces)])


def _tiles(index: Array, cuts: Sequence[tuple[int, int]], blocks: int) -> list[Array]:
    tiles = [index]
    for axis, count in cuts:
        places = np.arange(index.shape[axis]).reshape(blocks, count, -1).swapaxes(0, 1)
        tiles = [tile.take(own.ravel(), axis) for tile in tiles for own in places]
    return tiles


def _uneven_cuts(index: Array, shapes: Sequence[Shape]) -> Iterator[Layout]:
    for axis in range(index.ndim) if all(len(s) == index.ndim for s in shapes) else ():
        ends = np.cumsum([shape[axis] for shape in shapes])
        tiles = np.split(index, ends[:-1], axis)
        if [tile.shape for tile in tiles] == list(shapes):
            yield Layout(f"cut in {len(shapes)} along axis {axis}", tiles)


def wholes(parts: Sequence[Array]) -> Iterator[Array]:
    """What the reference's different parts may add up to. Their first axis is time."""
    if len(parts) == 1:
        yield parts[0]
        return
    for axis in range(1, parts[0].ndim):
        if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1:
            yield np.concatenate(parts, axis)
    if len({part.shape for part in parts}) == 1:
        yield np.stack(parts, 1)


class Columns:
    """Columns of values, among which the closest to others is found. Early rows count for more."""

    def __init__(self, values: Array, rows: int | None = None) -> None:
        """With `rows`, only that many count."""
        # Ranks import this package, and should not pay for SciPy.
        from scipy.spatial import KDTree

        self.values = values
        sizes = np.sqrt(np.mean(np.minimum(values**2, 1e100), axis=1, keepdims=True))
        ranks = np.arange(len(sizes)).clip(0, 3)[:, None]
        self._weights = 0.01**ranks / np.where(sizes, sizes, 1)
        self._weights[len(sizes) if rows is None else rows :] = 0
        # A tree is slow to search among many equal points.
        points = self._points(values)
        order = np.lexsort(points.T)
        self._firsts = order[np.append(True, np.diff(points[order], axis=0).any(axis=1))]
        self._tree = KDTree(points[self._firsts], balanced_tree=False)

    @cached_property
    def at_start(self) -> "Columns":
        return Columns(self.values, rows=1)

    def _points(self, values: Array) -> Array:
        points: Array = (values * self._weights).T.clip(-1e100, 1e100)
        return points

    def nearest(self, found: Array) -> Array:
        closest: Array = self._firsts[self._tree.query(self._points(found))[1]]
        return closest
