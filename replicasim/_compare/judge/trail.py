"""From results that differ, back to the first tensor that does."""

from collections.abc import Sequence

from replicasim._compare.capture import Captured, Kind
from replicasim._compare.judge.counterparts import OFF, Match
from replicasim._compare.judge.hidden import hidden_by
from replicasim._compare.judge.numbers import is_rounding, is_varied, joined
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.wording import (
    sums,
)


class Trail:
    """The tensors that do not match, from which some that differ were made."""

    def __init__(self, ends: Sequence[Captured], relations: Relations) -> None:
        self._relations, self._graph = relations, relations.ours
        self.ends = ends
        self._harmful: set[Captured] = set()
        # A variable's new value can look right though its change is wrong.
        states = [end for end in ends if end.kind is Kind.VARIABLE and end.step]
        writers = [parent for state in states for parent in state.parents]
        self._last = (*writers, *ends)[0]
        self.first = self._first(self._graph.in_order(relations.behind([*ends, *writers])))

    def _first(self, trail: Sequence[Captured]) -> Captured:
        # Indices differ by design far more often than values do.
        subtotals = self._subtotals(trail)
        floats = [tensor for tensor in trail if tensor.roundoff and tensor not in subtotals]
        unmatched = (t for t in floats if self._relations[t].match is Match.UNMATCHED)
        for candidates in (filter(self._is_suspect, floats), unmatched):
            if first := next((t for t in candidates if not self.is_harmless(t)), None):
                return first
        return self._last

    def _subtotals(self, trail: Sequence[Captured]) -> set[Captured]:
        """Numbers made from only some of the reference's terms, as a stage's share of a norm is."""
        relations, found = self._relations, set[Captured]()
        for tensor in (t for t in trail if t.elements == 1 and not t.over):
            others = [parent for parent in tensor.parents if parent not in found]
            twins = (twin for place in relations.places.same(tensor) for twin in place.tensors)
            has_fewer = len(others) < max(len(twin.parents) for twin in (tensor, *twins))
            if has_fewer and all(p.elements == 1 and relations.matches(p) for p in others):
                found.add(tensor)
        # They are judged where they meet, so they must be on their way to a reduction.
        ahead = (t for t in reversed(trail) if t in found)
        for tensor in ahead:
            if not any(c.over or c in found for c in self._graph.children[tensor]):
                found.remove(tensor)
        return found

    def _is_suspect(self, tensor: Captured) -> bool:
        match = self._relations[tensor].match
        if match is Match.UNMATCHED:
            return bool(tensor.over) and all(map(self._relations.matches, tensor.parents))
        return match in OFF and not self._is_local_mean(tensor)

    def _is_local_mean(self, tensor: Captured) -> bool:
        """A mean over a replica's own samples makes their gradients as many times too large."""
        relation = self._relations[tensor]
        if relation.match is not Match.SCALED or relation.reduction or tensor.over:
            return False
        ways = (groups for groups, _ in sums(tensor.values, self._relations.ways(tensor)))
        is_piece = relation.counterpart and tensor.elements < relation.counterpart.own[0].size
        is_last = not self._graph.updates.isdisjoint([tensor, *self._graph.children[tensor]])
        return (
            bool(is_piece)
            and not is_last
            and any(len(groups[0]) == round(relation.factor, 3) for groups in ways)
        )

    def is_harmless(self, tensor: Captured) -> bool:
        """Whether something that was made from it matches, so that it differs by design."""
        pending, seen = [tensor], {tensor}
        for current in pending:
            for child in self._graph.children[current]:
                # An update is small beside its variable, so what follows one proves nothing.
                is_evidence = (
                    child.step == tensor.step and child.values and child not in self._graph.updates
                )
                if child in seen or child in self._harmful or not is_evidence:
                    continue
                seen.add(child)
                # A wrong tensor often passes for a partial sum, so only a whole is evidence.
                if not self._relations.is_whole(child):
                    pending.append(child)
                elif self._puts_right(child):
                    return True
        self._harmful.update(pending)
        return False

    def _puts_right(self, tensor: Captured) -> bool:
        """Whether it matches because it has made up for the operands that do not."""
        relations = self._relations
        # One call may send a wrong tensor and receive a right one.
        is_received = tensor.over and any(map(relations.matches, tensor.parents))
        if is_received or not _is_telling(tensor) or hidden_by(tensor, relations):
            return False
        place, values = relations[tensor].counterpart, joined(tensor.values.values())
        return not (place and place.pool.has_by_chance(values, tensor.noise))


def _is_telling(tensor: Captured) -> bool:
    """Whether it could not match by chance, as a gradient that is always zero does."""
    return not is_rounding(tensor.size, tensor.noise) and is_varied(joined(tensor.values.values()))
