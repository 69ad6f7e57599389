"""The reference's tensors from one place, in all the forms that another run's may take."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum
from functools import cached_property

import numpy as np

from replicasim._compare.capture import Captured, Values
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.numbers import Pool, close, finite, is_varied
from replicasim._compare.judge.wording import groups_among, sums
from replicasim._support.arrays import Array, Shape

# The most executions of one line, such as one for each layer, that a micro-batch is taken to have.
_LONGEST_PERIOD = 64


class Match(Enum):
    """From best to worst."""

    EQUAL = "equal"
    PIECES = "pieces"
    PARTIAL = "partial sums"
    UNKNOWN = "not kept, or not yet complete"
    UNMATCHED = "no counterpart"
    REORDERED = "another order"
    SCALED = "scaled"
    DIFFERENT = "different"


WHOLE = (Match.EQUAL, Match.PIECES)
MATCHING = (*WHOLE, Match.PARTIAL)
OFF = (Match.REORDERED, Match.SCALED, Match.DIFFERENT)


class Counterpart:
    """The reference's tensors from one place in one step."""

    def __init__(self, graph: Graph, tensors: Sequence[Captured]) -> None:
        self.tensors = tensors
        self.noise = max(tensor.noise for tensor in tensors)
        self.own = [finite(array) for tensor in tensors for array in tensor.values.values()]
        self._graph = graph

    @cached_property
    def arrays(self) -> list[Array]:
        """Its own, and the wholes of which they may be parts."""
        arrays = list(self.own)
        for values, count in [
            *((finite_values(t), 1) for t in self.tensors),
            *_totals(self.tensors),
        ]:
            forms = [(count, list(values.values()))] if count > 1 else []
            ways = groups_among(self._graph.capture, list(values)) if len(values) > 1 else []
            forms += [(count * len(groups[0]), totals) for groups, totals in sums(values, ways)]
            arrays += [
                a / divisor for terms, totals in forms for a in totals for divisor in (1, terms)
            ]
        return arrays

    @cached_property
    def pool(self) -> Pool:
        return Pool(self.arrays, self.noise)

    @cached_property
    def peaks(self) -> Array:
        return np.unique([np.abs(array).max(initial=0) for array in self.arrays])

    @cached_property
    def _by_shape(self) -> dict[Shape, tuple[list[Array], Array]]:
        shapes = defaultdict(list)
        for array in self.own:
            shapes[array.shape].append(array)
        return {s: (own, np.array([np.vdot(a, a) for a in own])) for s, own in shapes.items()}

    def arrangement(self, array: Array, noise: float) -> Match:
        """For an array whose values are all here."""
        if array.shape not in self._by_shape:
            return Match.PIECES
        arrays, squares = self._by_shape[array.shape]
        alike = np.flatnonzero(np.abs(squares - np.vdot(array, array)) <= 1e-5 * squares)
        if any(close(array, arrays[index], noise + self.noise) for index in alike):
            return Match.EQUAL
        return Match.REORDERED if alike.size and is_varied(array) else Match.PIECES


def finite_values(tensor: Captured) -> Values:
    return {replica: finite(array) for replica, array in tensor.values.items()}


def totals_by_term(tensors: Sequence[Captured]) -> dict[Captured, list[tuple[Values, int]]]:
    """For each of a line's tensors, the sums over micro-batches that it may be a term of."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tuple((r, array.shape) for r, array in tensor.values.items())].append(tensor)
    totals = defaultdict(list)
    for own in alike.values():
        stacked = {r: finite(np.stack([t.values[r] for t in own])) for r in own[0].values}
        for period in range(1, min(len(own) // 2, _LONGEST_PERIOD) + 1):
            for first in range(period) if len(own) % period == 0 else ():
                total = (
                    {r: a[first::period].sum(axis=0) for r, a in stacked.items()},
                    len(own) // period,
                )
                for tensor in own[first::period]:
                    totals[tensor].append(total)
    return totals


def _totals(tensors: Sequence[Captured]) -> list[tuple[Values, int]]:
    return list({id(t): t for own in totals_by_term(tensors).values() for t in own}.values())
