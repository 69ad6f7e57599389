"""Attention a tile of scores at a time, as in FlashAttention (Dao and others, 2022)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from replicasim._ir.replica import Replica, pieces
from replicasim._support.arrays import Array, Shape

# Few queries waste little above the causal diagonal, and many keys keep the products efficient.
QUERIES, KEYS = 128, 512
# A tile of short sequences takes more heads and samples, until an array has this many elements.
ELEMENTS = 2**17
# 2**32 over the golden ratio, whose multiples spread small numbers over the words.
_GOLDEN = np.uint32(0x9E3779B9)

# Samples, key heads, all the query heads of each, and queries.
Rows = tuple[slice, slice, slice, slice]


class Sizes(NamedTuple):
    samples: int
    key_heads: int
    # The query heads that share a key head.
    group: int
    queries: int
    keys: int
    # The features of a query or a value, whichever has more.
    width: int

    @staticmethod
    def of(query: Shape, key: Shape, value: Shape) -> "Sizes":
        samples, key_heads, keys, width = key
        group = query[1] // key_heads
        return Sizes(samples, key_heads, group, query[2], keys, max(width, value[3]))

    def tile(self) -> "Sizes":
        queries, keys = min(self.queries, QUERIES), min(self.keys, KEYS)
        one_head = max(self.group * queries, self.width) * max(keys, self.width)
        room = ELEMENTS // one_head
        heads = max(1, min(self.key_heads, room))
        samples = max(1, min(self.samples, room // heads))
        return Sizes(samples, heads, self.group, queries, keys, self.width)

    def scratch_elements(self) -> tuple[int, int, int, int]:
        """Of an array of scores, of features by query, of features by key, and of one by query."""
        heads = self.samples * self.key_heads
        rows = heads * self.group * self.queries
        return rows * self.keys, rows * self.width, heads * self.keys * self.width, rows

    def scratch_bytes(self, itemsize: int, dropout: bool, backward: bool) -> int:
        """What a kernel asks for, if these are the sizes of its tile."""
        scores, features, by_key, rows = self.scratch_elements()
        floats = scores + 2 * features + rows + backward * (scores + max(features, by_key))
        return itemsize * floats + (1 + 8 * dropout) * scores


class _Workspace:
    """Scratch for a whole tile, which a tile at the edge takes in a smaller shape."""

    def __init__(self, replica: Replica, elements: int, dtype: DTypeLike) -> None:
        self._memory = replica.scratch((elements,), dtype)

    def __call__(self, *shape: int) -> Array:
        return self._memory[: math.prod(shape)].reshape(shape)


@dataclass
class Inputs:
    query: Array
    key: Array
    value: Array
    scale: float
    mask: Array | None
    causal: bool
    query_positions: Array
    key_positions: Array
    dropout: float
    # One seed, or one for each head of each sample.
    seed: Array | None


def _mix(words: Array, spare: Array | None = None) -> Array:
    """Permute uint32 words in place so that each bit affects all: MurmurHash3's last step."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words ^= np.right_shift(words, shift, spare)
        words *= np.uint32(factor)
    words ^= np.right_shift(words, 16, spare)
    return words


class _Kernel:
    """What both passes share.

    In a tile, the queries of all heads that share a key head are the rows of one matrix.
    """

    def __init__(self, replica: Replica, inputs: Inputs, out: Array, statistics: Array) -> None:
        self.inputs, self.dtype = inputs, inputs.query.dtype
        self.sizes = sizes = Sizes.of(inputs.query.shape, inputs.key.shape, inputs.value.shape)
        self.tile = sizes.tile()
        self.query, self.out = self.grouped(inputs.query), self.grouped(out)
        self.largest, self.total = map(self.grouped, statistics[..., None])
        self.mask = None
        if inputs.mask is not None:
            shape = (*inputs.query.shape[:3], sizes.keys)
            self.mask = self.grouped(np.broadcast_to(inputs.mask, shape))
        scores, features, _, rows = self.tile.scratch_elements()
        self._scores = _Workspace(replica, scores, self.dtype)
        self._scaled = _Workspace(replica, features, self.dtype)
        self._per_row = _Workspace(replica, rows, self.dtype)
        self._hidden = _Workspace(replica, scores, bool)
        if inputs.seed is not None:
            self._words = _Workspace(replica, 2 * scores, np.uint32)

    def grouped(self, x: Array) -> Array:
        """A view with the heads' axis split into key heads and the query heads of each."""
        return x.reshape(len(x), self.sizes.key_heads, self.sizes.group, *x.shape[2:], copy=False)

    def row_tiles(self) -> Iterator[tuple[Rows, Array]]:
        """Each tile's rows, and its queries times the scale."""
        sizes, tile = self.sizes, self.tile
        for rows in product(
            pieces(sizes.samples, 1, tile.samples),
            pieces(sizes.key_heads, 1, tile.key_heads),
            [slice(None)],
            pieces(sizes.queries, 1, tile.queries),
        ):
            query = self.query[rows]
            yield rows, np.multiply(query, self.inputs.scale, self._scaled(*query.shape))

    def score_tiles(self, rows: Rows, query: Array) -> Iterator[tuple[slice, Array]]:
        """Each run of keys that these rows may see, and its scores, with -inf where hidden."""
        for keys in pieces(self.sizes.keys, 1, self.tile.keys):
            future = None
            if self.inputs.causal:
                own, theirs = self.inputs.query_positions[rows[3]], self.inputs.key_positions
                seen = np.flatnonzero(theirs[keys] <= own.max())
                if not seen.size:
                    continue
                keys = slice(keys.start + seen[0], keys.start + seen[-1] + 1)
                if theirs[keys].max() > own.min():
                    future = self._hidden(len(own), keys.stop - keys.start)
                    np.greater(theirs[keys], own[:, None], future)

            key = self.inputs.key[*rows[:2], keys]
            scores = self._scores(*query.shape[:-1], key.shape[2])
            np.matmul(_matrices(query), key.mT, _matrices(scores))
            if future is not None:
                np.copyto(scores, -np.inf, where=future)
            if self.mask is not None and self.mask.dtype == bool:
                hidden = np.logical_not(self.mask[*rows, keys], self._hidden(*scores.shape))
                np.copyto(scores, -np.inf, where=hidden)
            elif self.mask is not None:
                scores += self.mask[*rows, keys]
            yield keys, scores

    def kept(self, rows: Rows, keys: slice, shape: Shape) -> Array | None:
        """Which weights of a tile survive dropout.

        Each is a hash of the head's seed and the two positions, so neither the tiling nor a split
        of the sequence among replicas changes it.
        """
        inputs, seed = self.inputs, self.inputs.seed
        if seed is None:
            return None
        by_head = _mix(_mix(seed[..., :1] + _GOLDEN) ^ seed[..., 1:])
        if seed.ndim == 1:
            heads = np.arange(math.prod(inputs.query.shape[:2]), dtype=np.uint32)
            by_head = _mix(by_head + heads.reshape(len(inputs.query), -1, 1) * _GOLDEN)
        queries = inputs.query_positions[rows[3]].astype(np.uint32)
        by_row = _mix(self.grouped(by_head)[rows[:2]] + queries * _GOLDEN)
        by_key = _mix(inputs.key_positions[keys].astype(np.uint32) + _GOLDEN)
        words, spare = self._words(2, *shape)
        _mix(np.bitwise_xor(by_row[..., None], by_key, words), spare)
        kept = self._hidden(*shape)
        np.greater_equal(words, int(inputs.dropout * 2**32), kept)
        return kept


def _matrices(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1, x.shape[-1], copy=False)


class Forward(_Kernel):
    """Fills `out`, and `statistics` with each query's log-sum-exp in two parts.

    They are the largest score and the sum of `exp(score - largest)`. Added up, the second would be
    lost beside a mask's -1e9.
    """

    def __init__(self, replica: Replica, inputs: Inputs, out: Array, statistics: Array) -> None:
        super().__init__(replica, inputs, out, statistics)
        _, features, _, _ = self.tile.scratch_elements()
        self._part = _Workspace(replica, features, self.dtype)

    def __call__(self) -> None:
        limits = np.finfo(self.dtype)
        # From a finite start, a row of hidden keys never gives inf - inf.
        self.largest.fill(limits.min)
        self.total.fill(0)
        self.out.fill(0)
        for rows, query in self.row_tiles():
            out, largest, total = self.out[rows], self.largest[rows], self.total[rows]
            per_row, part = self._per_row(*total.shape), self._part(*out.shape)
            for index, (keys, weights) in enumerate(self.score_tiles(rows, query)):
                weights.max(-1, per_row, keepdims=True, initial=limits.min)
                if index:
                    # What earlier tiles gave is relative to the largest score until then.
                    np.maximum(per_row, largest, out=per_row)
                    shrink = np.exp(np.subtract(largest, per_row, largest), largest)
                    total *= shrink
                    out *= shrink
                largest[...] = per_row
                weights -= per_row
                np.exp(weights, weights)
                total += weights.sum(-1, None, per_row, keepdims=True)
                if (kept := self.kept(rows, keys, weights.shape)) is not None:
                    weights *= kept
                np.matmul(_matrices(weights), self.inputs.value[*rows[:2], keys], _matrices(part))
                out += part
            # The largest weight is 1, so this changes only a row that saw nothing.
            np.maximum(total, 1, out=total)
            out /= np.multiply(total, 1 - self.inputs.dropout, per_row)


class Backward(_Kernel):
    """Computes the weights again, and fills the gradients of the query, the key and the value.

    Given one array for `gradients`, it fills that with the mask's gradient instead.
    """

    def __init__(
        self,
        replica: Replica,
        inputs: Inputs,
        gradients: tuple[Array, ...],
        g: Array,
        out: Array,
        statistics: Array,
    ) -> None:
        super().__init__(replica, inputs, out, statistics)
        self.gradients, self.g = gradients, self.grouped(g)
        scores, features, by_key, _ = self.tile.scratch_elements()
        self._of_scores = _Workspace(replica, scores, self.dtype)
        self._share = _Workspace(replica, features, self.dtype)
        self._part = _Workspace(replica, max(features, by_key), self.dtype)

    def __call__(self) -> None:
        for gradient in self.gradients:
            gradient.fill(0)
        for rows, query in self.row_tiles():
            # Dividing the gradient by the softmax's sum spares dividing every weight.
            g = np.divide(self.g[rows], self.total[rows], self._share(*self.g[rows].shape))
            mean = np.vecdot(g, self.out[rows], self._per_row(*g.shape[:-1]))
            if self.inputs.dropout:
                g /= 1 - self.inputs.dropout
            for keys, weights in self.score_tiles(rows, query):
                columns = (*rows[:2], keys)
                weights -= self.largest[rows]
                np.exp(weights, weights)
                of_scores = self._of_scores(*weights.shape)
                np.matmul(_matrices(g), self.inputs.value[columns].mT, _matrices(of_scores))
                if (kept := self.kept(rows, keys, weights.shape)) is not None:
                    of_scores *= kept
                of_scores -= mean[..., None]
                of_scores *= weights
                if len(self.gradients) == 1:
                    self._add_to_mask((*rows, keys), of_scores)
                    continue
                if kept is not None:
                    weights *= kept
                of_query, of_key, of_value = self.gradients
                self._add(of_value[columns], _matrices(weights).mT, _matrices(g))
                self._add(of_key[columns], _matrices(of_scores).mT, _matrices(query))
                of_query = self.grouped(of_query)[rows]
                self._add(of_query, _matrices(of_scores), self.inputs.key[columns])
        if len(self.gradients) > 1:
            np.multiply(self.gradients[0], self.inputs.scale, self.gradients[0])

    def _add(self, total: Array, a: Array, b: Array) -> None:
        part = self._part(*a.shape[:-1], b.shape[-1])
        total += np.matmul(a, b, part).reshape(total.shape)

    def _add_to_mask(self, tile: tuple[slice, ...], of_scores: Array) -> None:
        (total,) = self.gradients
        total = total[:, None] if total.shape[1] == 1 else self.grouped(total)
        summed = tuple(axis for axis, extent in enumerate(total.shape) if extent == 1)
        place = tuple(slice(None) if axis in summed else run for axis, run in enumerate(tile))
        total[place] += of_scores.sum(summed, keepdims=True)
