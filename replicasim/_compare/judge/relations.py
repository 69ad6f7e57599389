"""How each intermediate tensor relates to the reference's tensors from the same line.

Intermediates have no declared layouts. But values in float64 are so particular that a tensor can be
taken to be a piece of the reference's if each of its values is found there.
"""

from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from replicasim._compare.capture import Captured, Kind, Values
from replicasim._compare.judge.counterparts import (
    MATCHING,
    Counterpart,
    Match,
    finite_values,
    totals_by_term,
)
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.numbers import is_varied, joined
from replicasim._compare.judge.wording import Groups, group_name, groups_among, sums
from replicasim._support.arrays import Array


class Relation(NamedTuple):
    match: Match
    counterpart: Counterpart | None = None
    factor: float = 1.0
    # For a sum or the like of its parts: which, as in "sum over replicas 0-3".
    reduction: str = ""


class Relations:
    def __init__(self, ours: Graph, theirs: Graph, unmatched: Collection[Captured]) -> None:
        """`unmatched` are the inputs and first values that are not the reference's."""
        self.ours, self.theirs, self._unmatched = ours, theirs, unmatched
        self._known: dict[Captured, Relation] = {}
        self._counterparts: dict[Hashable, Counterpart] = {}
        self._ways: dict[tuple[int, ...], list[Groups]] = {}
        self._totals: dict[Hashable, dict[Captured, list[tuple[Values, int]]]] = {}
        self._of_totals: dict[tuple[int, Counterpart], Relation | None] = {}
        self._indices: dict[int, tuple[Array, Array, list[Counterpart]]] = {}
        counts: set[float] = {
            ours.capture.replicas,
            *(g.size for c in (ours, theirs) for g in c.capture.groupings),
        }
        counts.add(ours.capture.replicas / theirs.capture.replicas)
        self._factors = sorted({c**power for c in counts for power in (1, -1, 2, -2)} - {1})

    def matches(self, tensor: Captured) -> bool:
        return self[tensor].match in MATCHING

    def __getitem__(self, tensor: Captured) -> Relation:
        if tensor not in self._known:
            self._known[tensor] = self._relate(tensor)
        return self._known[tensor]

    def ways(self, tensor: Captured) -> list[Groups]:
        if (replicas := tuple(tensor.values)) not in self._ways:
            self._ways[replicas] = groups_among(self.ours.capture, replicas)
        return self._ways[replicas]

    def at_same_place(self, tensor: Captured) -> list[Counterpart]:
        """From the same call stack, and from the same line."""
        keys = ((tensor.step, tensor.site), (tensor.step, tensor.site.line))
        return [self._counterpart(key) for key in keys if key in self.theirs.at]

    def _counterpart(self, key: tuple[int, Hashable]) -> Counterpart:
        if key not in self._counterparts:
            self._counterparts[key] = Counterpart(self.theirs, self.theirs.at[key])
        return self._counterparts[key]

    def _relate(self, tensor: Captured) -> Relation:
        if tensor.kind is not Kind.INTERMEDIATE:
            is_given = tensor.kind is Kind.INPUT or tensor.step == 0
            return Relation(
                Match.PIECES if is_given and tensor not in self._unmatched else Match.UNKNOWN
            )
        if not tensor.elements or self.ours.is_running_sum(tensor):
            return Relation(Match.UNKNOWN)
        places = self.at_same_place(tensor) or self._by_dataflow(tensor)
        for find in (self._as_it_is, self._reduced, self._over_executions):
            for counterpart in places:
                if relation := find(tensor, counterpart):
                    return relation
        for counterpart in places or self._of_operands(tensor):
            if relation := self._scaled(tensor, counterpart):
                return relation
        fallback = Relation(Match.DIFFERENT, places[0]) if places else Relation(Match.UNMATCHED)
        return self._anywhere(tensor) or fallback

    def _of_operands(self, tensor: Captured) -> list[Counterpart]:
        parents = tensor.parents[:4]
        known = (self._known[parent].counterpart for parent in parents if parent in self._known)
        return [c for p in parents for c in self.at_same_place(p)[:1]] or [*filter(None, known)]

    def _by_dataflow(self, tensor: Captured) -> list[Counterpart]:
        """For a line that the reference does not run: what it does with the same operands."""
        operands = self._of_operands(tensor)
        if tensor.over:
            return operands
        readers = (child for c in operands for t in c.tensors for child in self.theirs.children[t])
        keys = {
            (r.step, r.site): None
            for r in readers
            if r.site.op == tensor.site.op and r.step == tensor.step
        }
        return [self._counterpart(key) for key in keys if key in self.theirs.at][:2]

    def _as_it_is(self, tensor: Captured, counterpart: Counterpart) -> Relation | None:
        arrays = list(finite_values(tensor).values())
        if not counterpart.pool.has_all(joined(arrays), tensor.noise):
            return None
        if not tensor.size and not any(a.any() for a in arrays) and counterpart.peaks[0] > 1e-12:
            return None
        found = {counterpart.arrangement(array, tensor.noise) for array in (arrays[0], arrays[-1])}
        return Relation(
            next(m for m in (Match.REORDERED, Match.PIECES, Match.EQUAL) if m in found), counterpart
        )

    def _forms(self, tensor: Captured, values: Values) -> Iterator[tuple[Groups, Array]]:
        return ((groups, joined(totals)) for groups, totals in sums(values, self.ways(tensor)))

    def _reduced(self, tensor: Captured, counterpart: Counterpart) -> Relation | None:
        values = finite_values(tensor)
        for groups, total in self._forms(tensor, values):
            size = len(groups[0])
            forms = {"sum": total, "mean": total / size}
            if tensor.roundoff and tensor.elements <= 4096:
                forms["maximum"] = joined(np.max([values[r] for r in g], axis=0) for g in groups)
            for name, whole in forms.items():
                if whole.any() and counterpart.pool.has_all(whole, tensor.noise * size):
                    return Relation(
                        Match.PARTIAL, counterpart, 1, f"{name} over {group_name(groups)}"
                    )
        return None

    def _over_executions(self, tensor: Captured, counterpart: Counterpart) -> Relation | None:
        if (key := (tensor.step, tensor.site.line)) not in self._totals:
            self._totals[key] = totals_by_term(self.ours.at[key])
        for values, count in self._totals[key].get(tensor, ()):
            if (id(values), counterpart) not in self._of_totals:
                forms = [
                    (1, joined(values.values())),
                    *((len(g[0]), t) for g, t in self._forms(tensor, values)),
                ]
                self._of_totals[id(values), counterpart] = next(
                    (
                        Relation(
                            Match.PARTIAL,
                            counterpart,
                            1,
                            "sum over the micro-batches" + " and replicas" * (size > 1),
                        )
                        for size, total in forms
                        for divisor in {1, size, count, size * count}
                        if total.any() and counterpart.pool.has_all(total / divisor, tensor.noise)
                    ),
                    None,
                )
            if relation := self._of_totals[id(values), counterpart]:
                return relation
        return None

    def _scaled(self, tensor: Captured, counterpart: Counterpart) -> Relation | None:
        values = finite_values(tensor)
        forms = [("", joined(values.values()))]
        forms += [
            (f"mean over {group_name(g)}", t / len(g[0])) for g, t in self._forms(tensor, values)
        ]
        for reduction, whole in forms if tensor.roundoff else ():
            if not (peak := whole[np.abs(whole).argmax()]):
                continue
            factors = np.array(self._factors)
            if is_varied(whole):
                ratios = abs(peak) / counterpart.peaks[counterpart.peaks > 0][-256:]
                factors = np.concatenate([factors, ratios, -ratios])
            few = whole[:: max(1, whole.size // 8)]
            likely = counterpart.pool.has(
                np.append(few, peak) / factors[:, None], tensor.noise
            ).all(axis=1)
            for factor in factors[likely].tolist():
                if counterpart.pool.has_all(whole / factor, tensor.noise / abs(factor)):
                    return Relation(Match.SCALED, counterpart, factor, reduction)
        return None

    def _anywhere(self, tensor: Captured) -> Relation | None:
        """A match with any line, as when the parallel code does the same work elsewhere."""
        values = finite_values(tensor)
        if not is_varied(whole := joined(values.values())):
            return None
        if tensor.step not in self._indices:
            sites = {
                (t.step, t.site.line) for t in self.theirs.capture.tensors if t.step == tensor.step
            }
            places = [self._counterpart(key) for key in sorted(sites & self.theirs.at.keys())]
            flat = [joined(counterpart.own) for counterpart in places]
            order = np.argsort(every := joined(flat))
            owners = np.repeat(np.arange(len(flat), dtype=np.int32), [a.size for a in flat])
            self._indices[tensor.step] = every[order], owners[order], places
        every, owners, places = self._indices[tensor.step]
        forms = [whole, *(t / d for g, t in self._forms(tensor, values) for d in (1, len(g[0])))]
        peaks = np.array([form[np.abs(form).argmax()] for form in forms])
        starts, ends = (every.searchsorted(peaks + side * 1e-6 * np.abs(peaks)) for side in (-1, 1))
        for owner in dict.fromkeys(
            o for a, b in zip(starts, ends, strict=True) for o in owners[a:b][:8].tolist()
        ):
            if relation := self._as_it_is(tensor, places[owner]) or self._reduced(
                tensor, places[owner]
            ):
                return relation
        return None
