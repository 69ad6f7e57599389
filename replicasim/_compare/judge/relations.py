"""How each intermediate tensor relates to the reference's tensors from the same line.

Intermediates have no declared layouts. But values in float64 are so particular that a tensor can be
taken to be a piece of the reference's if each of its values is found there.
"""

from collections.abc import Collection, Hashable, Sequence
from functools import cached_property, lru_cache, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from replicasim._compare.capture import Captured, Kind, Values
from replicasim._compare.judge.counterparts import (
    MATCHING,
    WHOLE,
    Counterpart,
    Match,
    finite_values,
    totals_by_term,
)
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.numbers import is_rounding, is_varied, joined, tolerance
from replicasim._compare.judge.places import Places
from replicasim._compare.judge.wording import Groups, group_name, groups_among, sums
from replicasim._support.arrays import Array
from replicasim._support.traversal import reached


class Relation(NamedTuple):
    match: Match
    counterpart: Counterpart | None = None
    factor: float = 1.0
    # For a sum or the like of its parts: which, as in "sum over replicas 0-3".
    reduction: str = ""


class _Forms:
    """A tensor's values end to end, as they are and summed over each way of grouping replicas."""

    def __init__(self, values: Values, ways: Sequence[Groups]) -> None:
        self.values, self.flat, self._ways = values, joined(values.values()), ways

    @cached_property
    def sums(self) -> list[tuple[Groups, Array]]:
        return [(groups, joined(totals)) for groups, totals in sums(self.values, self._ways)]


class Relations:
    def __init__(self, ours: Graph, theirs: Graph, unmatched: Collection[Captured]) -> None:
        """`unmatched` are the inputs and first values that are not the reference's."""
        self.ours, self.theirs, self._unmatched = ours, theirs, unmatched
        self.places = Places(theirs)
        self._known: dict[Captured, Relation] = {}
        # Those that do not match, and have not yet been tried for a factor, which takes longer.
        self._untried: set[Captured] = set()
        self._forms = lru_cache(1)(lambda t: _Forms(finite_values(t), self.ways(t)))
        self._ways: dict[tuple[int, ...], list[Groups]] = {}
        self._totals: dict[Hashable, dict[Captured, list[tuple[Values, int]]]] = {}
        self._of_totals: dict[tuple[int, Counterpart], Relation | None] = {}
        counts: set[float] = {
            ours.capture.replicas,
            *(g.size for c in (ours, theirs) for g in c.capture.groupings),
        }
        counts.add(ours.capture.replicas / theirs.capture.replicas)
        self._factors = sorted({c**power for c in counts for power in (1, -1, 2, -2)} - {1})

    def matches(self, tensor: Captured) -> bool:
        if tensor not in self._known:
            self._known[tensor] = self._relate(tensor)
        return self._known[tensor].match in MATCHING

    def is_whole(self, tensor: Captured) -> bool:
        """Whether it is the reference's tensor or pieces of it, and not a term of a sum."""
        return self.matches(tensor) and self._known[tensor].match in WHOLE

    def __getitem__(self, tensor: Captured) -> Relation:
        if not self.matches(tensor) and tensor in self._untried:
            self._untried.remove(tensor)
            self._known[tensor] = self._scaled(tensor) or self._known[tensor]
        return self._known[tensor]

    def behind(self, tensors: Sequence[Captured]) -> set[Captured]:
        """These, and what they were made from, as far back as that does not match."""
        return reached(tensors, lambda t: (p for p in t.parents if not self.matches(p)))

    def ways(self, tensor: Captured) -> list[Groups]:
        if (replicas := tuple(tensor.values)) not in self._ways:
            self._ways[replicas] = groups_among(self.ours.capture, replicas)
        return self._ways[replicas]

    def multiple(self, tensor: Captured) -> Relation | None:
        """If it is a tensor of any line, or pieces of one, times a count of replicas."""
        flat = self._forms(tensor).flat
        peak = _peak(flat) if flat.size else 0.0
        if peak.is_integer() or is_rounding(abs(peak), tensor.noise):
            return None
        for factor in self._factors:
            whole, noise = flat / factor, tensor.noise / factor
            for place in self.places.holding(tensor, np.array([peak / factor])):
                if place.pool.has_all(whole, noise) and not place.pool.has_by_chance(whole, noise):
                    return Relation(Match.SCALED, place, factor)
        return None

    def _relate(self, tensor: Captured) -> Relation:
        if tensor.kind is not Kind.INTERMEDIATE:
            is_given = tensor.kind is Kind.INPUT or tensor.step == 0
            return Relation(
                Match.PIECES if is_given and tensor not in self._unmatched else Match.UNKNOWN
            )
        if not tensor.elements or self.ours.is_running_sum(tensor):
            return Relation(Match.UNKNOWN)
        places = self._places(tensor)
        for find in (self._as_it_is, self._reduced, self._over_executions):
            for counterpart in places:
                if relation := find(tensor, counterpart):
                    return relation
        if tensor.over and not places and (gathered := self._as_variable(tensor)):
            return gathered
        if elsewhere := self._anywhere(tensor):
            # A sum is also a multiple of a mean.
            scaled = self._scaled(tensor)
            # A piece of its operand is that times 1.
            if not scaled or np.isclose(scaled.factor, 1):
                return elsewhere
            return elsewhere if scaled.reduction and elsewhere.reduction else scaled
        self._untried.add(tensor)
        return Relation(Match.DIFFERENT, places[0]) if places else Relation(Match.UNMATCHED)

    def _places(self, tensor: Captured) -> list[Counterpart]:
        if same := self.places.same(tensor):
            return same
        operands = self._of_operands(tensor)
        return operands if tensor.over else self.places.reading(operands, tensor)

    def _of_operands(self, tensor: Captured) -> list[Counterpart]:
        parents = tensor.parents[:4]
        known = (self._known[parent].counterpart for parent in parents if parent in self._known)
        return [c for p in parents for c in self.places.same(p)[:1]] or [*filter(None, known)]

    def _as_it_is(self, tensor: Captured, counterpart: Counterpart) -> Relation | None:
        forms = self._forms(tensor)
        if not counterpart.pool.has_all(forms.flat, tensor.noise):
            return None
        arrays = list(forms.values.values())
        if not tensor.size and not any(a.any() for a in arrays) and counterpart.peaks[0] > 1e-12:
            return None
        found = {counterpart.arrangement(array, tensor.noise) for array in (arrays[0], arrays[-1])}
        return Relation(
            next(m for m in (Match.REORDERED, Match.PIECES, Match.EQUAL) if m in found), counterpart
        )

    def _as_variable(self, tensor: Captured) -> Relation | None:
        """A weight that is gathered from its shards is a variable in the reference."""
        if not (held := self.places.variables(tensor.step)):
            return None
        flat = self._forms(tensor).flat
        relation = self._as_it_is(tensor, held)
        return relation if relation and not held.pool.has_by_chance(flat, tensor.noise) else None

    def _reduced(self, tensor: Captured, counterpart: Counterpart) -> Relation | None:
        values = self._forms(tensor).values
        # The maximum of a few right pieces and a wrong one is often among the right values.
        is_statistic = any(parent.elements > tensor.elements for parent in tensor.parents)
        for groups, total in self._forms(tensor).sums:
            size = len(groups[0])
            forms = {"sum": total, "mean": total / size}
            if tensor.roundoff and is_statistic and tensor.elements <= 4096:
                forms["maximum"] = joined(
                    reduce(np.maximum, (values[r] for r in g)) for g in groups
                )
            for name, whole in forms.items():
                if counterpart.pool.has_all(whole, tensor.noise * size) and whole.any():
                    reduction = f"{name} over {group_name(groups)}"
                    return _partial(counterpart, whole, tensor.noise * size, reduction)
        return None

    def _over_executions(self, tensor: Captured, counterpart: Counterpart) -> Relation | None:
        if (key := (tensor.step, tensor.site.line)) not in self._totals:
            self._totals[key] = totals_by_term(self.ours.at[key])
        for values, count in self._totals[key].get(tensor, ()):
            if (id(values), counterpart) not in self._of_totals:
                self._of_totals[id(values), counterpart] = _as_total(
                    _Forms(values, self.ways(tensor)), count, counterpart, tensor.noise
                )
            if relation := self._of_totals[id(values), counterpart]:
                return relation
        return None

    def _scaled(self, tensor: Captured) -> Relation | None:
        own = self._forms(tensor)
        forms = [("", own.flat)]
        forms += [(f"mean over {group_name(g)}", t / len(g[0])) for g, t in own.sums]
        places = self._places(tensor) or self._of_operands(tensor)
        for counterpart, (reduction, whole) in product(places, forms) if tensor.roundoff else ():
            if is_rounding(abs(peak := _peak(whole)), tensor.noise):
                continue
            factors = np.array(self._factors)
            if is_varied(whole):
                peaks = counterpart.peaks[counterpart.peaks > tolerance(0, counterpart.noise)]
                ratios = abs(peak) / peaks[-256:]
                factors = np.concatenate([factors, ratios, -ratios])
            few = whole[:: max(1, whole.size // 8)]
            likely = counterpart.pool.has(
                np.append(few, peak) / factors[:, None], tensor.noise
            ).all(axis=1)
            for factor in factors[likely & (abs(factors - 1) > 1e-6)].tolist():
                if counterpart.pool.has_all(whole / factor, tensor.noise / abs(factor)):
                    return Relation(Match.SCALED, counterpart, factor, reduction)
        return None

    def _anywhere(self, tensor: Captured) -> Relation | None:
        """A match with any line, as when the parallel code does the same work elsewhere."""
        own = self._forms(tensor)
        if not is_varied(own.flat):
            return None
        forms = [own.flat, *(t / d for g, t in own.sums for d in (1, len(g[0])))]
        for place in self.places.holding(tensor, np.array([*map(_peak, forms)])):
            relation = self._as_it_is(tensor, place) or self._reduced(tensor, place)
            is_sure = relation and relation.match is not Match.UNKNOWN
            if is_sure and not place.pool.has_by_chance(own.flat, tensor.noise):
                return relation
        return None


def _peak(values: Array) -> float:
    return float(values[np.abs(values).argmax()])


def _as_total(forms: _Forms, count: int, counterpart: Counterpart, noise: float) -> Relation | None:
    """`forms` are those of a sum over `count` micro-batches."""
    for size, total in [(1, forms.flat), *((len(groups[0]), t) for groups, t in forms.sums)]:
        for whole in (total / divisor for divisor in sorted({1, size, count, size * count})):
            if counterpart.pool.has_all(whole, noise) and whole.any():
                reduction = "sum over the micro-batches" + " and replicas" * (size > 1)
                return _partial(counterpart, whole, noise, reduction)
    return None


def _partial(counterpart: Counterpart, whole: Array, noise: float, reduction: str) -> Relation:
    if counterpart.pool.has_by_chance(whole, noise):
        return Relation(Match.UNKNOWN, counterpart)
    return Relation(Match.PARTIAL, counterpart, 1, reduction)
