"""From results that differ, back to the first line that does."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from replicasim._compare.capture import Captured, Kind
from replicasim._compare.comparison import Difference
from replicasim._compare.judge.counterparts import Counterpart, Match
from replicasim._compare.judge.graph import reachable
from replicasim._compare.judge.hidden import hidden_by, is_same_function
from replicasim._compare.judge.layouts import regular_layouts
from replicasim._compare.judge.numbers import finite, is_rounding, is_varied, joined, rms, size_of
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.wording import (
    REORDERED,
    How,
    difference_at,
    group_name,
    how_differs,
    named,
    percent,
    scaled,
    sums,
)
from replicasim._support.arrays import Array
from replicasim._support.words import replica_list

_OFF = (Match.REORDERED, Match.SCALED, Match.DIFFERENT)
# How many tensors are searched for the collective that misplaced a piece.
_NEARBY = 32


class Trail:
    """The tensors that do not match, from which some that differ were made."""

    def __init__(self, ends: Sequence[Captured], relations: Relations) -> None:
        self._relations, self._graph = relations, relations.ours
        self._harmful: set[Captured] = set()
        # A variable's new value can look right though its change is wrong.
        states = [end for end in ends if end.kind is Kind.VARIABLE and end.step]
        writers = [parent for state in states for parent in state.parents]
        self._last = (*writers, *ends)[0]
        self.first = self._first(self._graph.in_order(self.behind([*ends, *writers])))

    def behind(self, tensors: Sequence[Captured]) -> set[Captured]:
        return reachable(
            tensors, lambda t: (p for p in t.parents if not self._relations.matches(p))
        )

    def _first(self, trail: Sequence[Captured]) -> Captured:
        # Indices differ by design far more often than values do.
        floats = [tensor for tensor in trail if tensor.roundoff]
        unmatched = (t for t in floats if self._relations[t].match is Match.UNMATCHED)
        for candidates in (filter(self._is_suspect, floats), unmatched):
            if first := next((t for t in candidates if not self._is_harmless(t)), None):
                return first
        return self._last

    def _is_suspect(self, tensor: Captured) -> bool:
        match = self._relations[tensor].match
        if match is Match.UNMATCHED:
            return bool(tensor.over) and all(map(self._relations.matches, tensor.parents))
        return match in _OFF and not self._is_local_mean(tensor)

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

    def _is_harmless(self, tensor: Captured) -> bool:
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
                if not self._relations.matches(child):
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
        return _is_telling(tensor) and not is_received and not hidden_by(tensor, relations)

    def random_cause(self) -> Captured | None:
        """The random op that the difference starts at, if it does."""
        relations, near = self._relations, self.behind([self.first])
        draws = (t for t in self._graph.ancestors([self.first]) if t.seeds is not None)
        for tensor in self._graph.in_order(draws):
            match = relations[tensor].match
            is_first_off = tensor is self.first or match is Match.DIFFERENT
            # What it is given may be wrong already, and then its numbers are not the cause.
            given = {relations[p].match for p in tensor.parents if p.roundoff}
            is_cause = is_first_off and given.isdisjoint([*_OFF, Match.PARTIAL])
            if is_cause or (match is Match.UNMATCHED and tensor in near):
                return tensor
        return None

    def explained(self, hows: Mapping[Captured, How], *more: str) -> Difference:
        """`hows` says how the ends differ."""
        first, relations = self.first, self._relations
        details = list(self._context(first))
        after = [f"After it, {_changed(t)} is {hows[t].text}." for t in list(hows)[:1]]
        if short := self._short_reduction(first):
            return difference_at(
                short,
                "partial",
                f"{named(short)} is still only a part: the reference is the "
                f"{relations[short].reduction}.",
                f"The {first.site.op} at {first.site.source} takes it for the whole.",
                *after,
                *more,
            )
        # The op that writes a variable says no more than the variable's change does.
        end = next((end for end in hows if end is first or first in end.parents), None)
        if end and (end.kind is Kind.VARIABLE or end is first):
            how, subject = hows[end], _changed(end)
        else:
            how, subject = describe(first, relations), named(first)
            details += after
        return difference_at(first, how.code, f"{subject} is {how.text}.", *details, *more)

    def _short_reduction(self, tensor: Captured) -> Captured | None:
        """The collective that left an operand a partial sum, as one over the wrong groups does."""
        relations = self._relations

        def partial_parents(of: Captured) -> Iterator[Captured]:
            if not of.over:
                is_partial = (p for p in of.parents if relations[p].match is Match.PARTIAL)
                yield from (p for p in is_partial if of is tensor or p.elements == of.elements)

        found = [
            t
            for t in reachable([tensor], partial_parents) - {tensor}
            if t.over and {relations[p].match for p in t.parents} == {Match.PARTIAL}
        ]
        return self._graph.in_order(found)[-1] if found else None

    def _misplaced(self, tensor: Captured) -> Iterator[str]:
        """An op that makes a wrong result from right values has been given the wrong pieces."""
        relations, learnt = self._relations, self._graph.learnt
        matches = [relations[parent].match for parent in tensor.parents]
        if tensor.over or tensor.elements == 1 or relations[tensor].match is not Match.DIFFERENT:
            return
        if Match.PIECES not in matches or set(matches) - {Match.PIECES, Match.EQUAL}:
            return
        if not is_same_function(tensor, relations):
            return
        yield "Its operands have the reference's values, so their pieces may not belong together."
        pending = list(tensor.parents)
        for earlier in pending:
            if earlier.over and relations[earlier].match is Match.PIECES:
                yield f"The nearest collective is the {earlier.site.op} at {earlier.site.source}."
                return
            if len(pending) < _NEARBY and relations[earlier].match is not Match.EQUAL:
                pending += (p for p in earlier.parents if p in learnt)

    def _context(self, tensor: Captured) -> Iterator[str]:
        relations = self._relations
        for parent in tensor.parents[:4] if not tensor.over else ():
            if relations[parent].match is Match.PARTIAL:
                yield (
                    f"It reads {named(parent)} at {parent.site.source}, of which each replica has "
                    "only a part: "
                    f"the reference is the {relations[parent].reduction}."
                )
        yield from self._misplaced(tensor)
        behind = self._graph.in_order(t for t in self.behind([tensor]) - {tensor} if t.size)
        unmatched = (t for t in behind if relations[t].match is Match.UNMATCHED and t.roundoff)
        if first := next((t for t in unmatched if not self._is_harmless(t)), None):
            yield (
                f"It comes from {named(first)} at {first.site.source}, which matches nothing in "
                "the reference."
            )
        earlier = self._graph.in_order(t for t in self._graph.ancestors(tensor.parents) if t.over)
        if moved := next(
            (t for t in reversed(earlier) if relations[t].match is Match.REORDERED), None
        ):
            yield f"Before it, {named(moved)} at {moved.site.source} is {REORDERED.text}."


def _is_telling(tensor: Captured) -> bool:
    """Whether it could not match by chance, as a gradient that is always zero does."""
    return not is_rounding(tensor.size, tensor.noise) and is_varied(joined(tensor.values.values()))


def _changed(end: Captured) -> str:
    return f"the change to {named(end)}" if end.kind is Kind.VARIABLE and end.step else named(end)


def shares_masks(tensor: Captured, relations: Relations) -> str | None:
    """What is wrong with a random op's seeds, whatever the reference's are."""
    seeds = tensor.seeds or {}
    operands = [p for p in tensor.parents if p.roundoff and p.values.keys() >= seeds.keys()]
    for a, b in combinations(tensor.values.keys() & seeds.keys(), 2):
        same_result = np.array_equal(tensor.values[a], tensor.values[b])
        if tensor.is_dropout and seeds[a] == seeds[b] and not same_result:
            alike = replica_list(r for r in seeds if seeds[r] == seeds[a])
            return f"{alike} have different data but one seed, so they all draw the same mask"
        same_operands = operands and all(np.array_equal(p.values[a], p.values[b]) for p in operands)
        if (
            same_operands
            and not same_result
            and all(relations[p].match is Match.EQUAL for p in operands)
        ):
            return f"{replica_list([a, b])} have the same data but different seeds, so they part"
    return None


def describe(tensor: Captured, relations: Relations) -> How:
    match, counterpart, factor, reduction = relations[tensor]
    ways = relations.ways(tensor)
    if match is Match.REORDERED:
        return REORDERED
    if match is Match.SCALED:
        how = scaled(factor, ways, tensor.over.size if tensor.over else 0)
        return how._replace(text=f"such that its {reduction} is {how.text}") if reduction else how
    if counterpart is None:
        return How("different", "unlike any tensor of the reference")
    noise = tensor.noise + counterpart.noise
    found = {replica: finite(array) for replica, array in tensor.values.items()}
    closest = {replica: _closest(array, counterpart) for replica, array in found.items()}
    expected = {replica: array for replica, array in closest.items() if array is not None}
    if len(expected) < len(found):
        return How("different", "not made of the reference's values")
    how = how_differs(found, expected, noise, ways)
    if how.text.endswith("away from the reference") or tensor.elements == 1:
        for groups, totals in sums(found, ways):
            if (
                (whole := _closest(totals[0], counterpart)) is not None
                and whole.size == counterpart.own[0].size
                and size_of(whole)
            ):
                total, mean = (
                    percent(rms(totals[0] / d - whole) / size_of(whole))
                    for d in (1, len(groups[0]))
                )
                parts = f"its sum over {group_name(groups)} is {total} away, and its mean {mean}"
                return how._replace(text=f"{how.text}, and is no part of it either: {parts}")
    return how


def _closest(array: Array, counterpart: Counterpart) -> Array | None:
    """Of the reference's tensors and their pieces, the one most like this array."""
    pieces = (
        whole.ravel()[index].reshape(array.shape)
        for whole in counterpart.arrays[:64]
        if whole.size % array.size == 0 and whole.size <= 64 * array.size and whole.size
        for layout in regular_layouts(whole.shape, [array.shape] * (whole.size // array.size))
        for index in layout.indices
    )
    return min(pieces, key=lambda piece: rms(piece - array), default=None)
