"""The collective behind the first tensor that differs, where its own result seemed to match.

A wrong reduction often leaves what could be a partial sum, and a wrong exchange leaves right values
in wrong places. Neither shows until a later op uses it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from replicasim._compare.capture import Captured
from replicasim._compare.judge.counterparts import WHOLE, Match
from replicasim._compare.judge.hidden import is_same_function
from replicasim._compare.judge.numbers import Pool, close, finite, joined
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.trail import Trail
from replicasim._compare.judge.wording import How, scaled
from replicasim._support.traversal import reached

# How many tensors are searched for the collective that misplaced a piece.
_NEARBY = 32


class Culprit(NamedTuple):
    tensor: Captured
    how: How


def culprit(trail: Trail, relations: Relations) -> Culprit | None:
    first, graph = trail.first, relations.ours
    # A clean factor tells more than a first difference, which may be one by design.
    collectives = graph.in_order(t for t in unfinished([first, *trail.ends], relations) if t.over)
    found = _counts_copies(collectives, relations) or _brings_factor(collectives, relations)
    if found and not trail.is_harmless(found.tensor):
        return found
    return (
        _mixes_samples(graph.in_order(unfinished([first], relations)), relations)
        or _leaves_part(first, relations)
        or _misplaces(first, relations)
    )


def unfinished(tensors: list[Captured], relations: Relations) -> set[Captured]:
    """These, and what their step made them from, back to the reference's tensors or pieces."""

    def parents(tensor: Captured) -> Iterator[Captured]:
        own = (p for p in tensor.parents if p.step == tensor.step and p.roundoff)
        return (p for p in own if not relations.is_whole(p))

    return reached(tensors, parents)


def is_misreduced(behind: list[Captured], relations: Relations) -> bool:
    """Whether a reduction behind these unfinished tensors is wrong, whatever they are meant as."""
    return (
        any(t.over and relations[t].match is Match.DIFFERENT for t in behind)
        or any(map(_adds_copies, behind))
        or _mixes_samples(behind, relations) is not None
    )


def _counts_copies(collectives: list[Captured], relations: Relations) -> Culprit | None:
    """A sum of right values that were equal already, and had not been divided for it."""
    for tensor in filter(_adds_copies, collectives):
        if tensor.over and all(map(relations.matches, unfinished([tensor], relations) - {tensor})):
            text = f"{tensor.over.size} times its operand, which was equal in this group already"
            return Culprit(tensor, _as_multiple(tensor, relations) or How("scaled", text))
    return None


def _adds_copies(total: Captured) -> bool:
    if not (total.over and total.over.size > 1 and total.values):
        return False
    size, group = total.over.size, total.over.groups[total.over.group_of(min(total.values))]
    return any(
        all(close(term.values[r], term.values[group[0]]) for r in group)
        and Pool([term.values[group[0]] * size]).has_all(finite(total.values[group[0]]))
        for term in total.parents
        if term.values.keys() >= set(group) and group[0] in total.values
        if total.values[group[0]].any()
    )


def _brings_factor(collectives: list[Captured], relations: Relations) -> Culprit | None:
    """A collective that is a multiple of the reference, if nothing that it comes from is."""
    for tensor in collectives:
        if how := _as_multiple(tensor, relations):
            earlier = unfinished([tensor], relations) - {tensor}
            return None if any(map(relations.multiple, earlier)) else Culprit(tensor, how)
    return None


def _as_multiple(tensor: Captured, relations: Relations) -> How | None:
    assert tensor.over
    relation = relations.multiple(tensor)
    return relation and scaled(relation.factor, relations.ways(tensor), tensor.over.size)


def _mixes_samples(behind: list[Captured], relations: Relations) -> Culprit | None:
    """Right pieces, combined element by element, give a piece.

    If they give only a term of a sum, the collective that brought one of them mixed it with others.
    """
    for tensor in behind:
        operands = tensor.parents
        if (
            len(operands) > 1
            and (brought := next((p for p in operands if p.over), None))
            and all(p.elements == tensor.elements > 1 and relations.is_whole(p) for p in operands)
            and relations[tensor].match is Match.PARTIAL
        ):
            return Culprit(brought, _MISPLACED)
    return None


def partial_sums_behind(reader: Captured, relations: Relations) -> list[Captured]:
    """The partial sums that it reads, and their forms since they were made or last reduced."""

    def operands(of: Captured) -> Iterator[Captured]:
        for parent in of.parents if not of.over else ():
            relation = relations[parent]
            is_part = relation.reduction or relation.match is Match.UNKNOWN
            is_alike = of is reader or not (of.values and parent.values)
            if parent.step == of.step and is_part and (is_alike or parent.elements == of.elements):
                yield parent

    found = reached([reader], operands) - {reader}
    return relations.ours.in_order(t for t in found if relations[t].reduction)


def _leaves_part(first: Captured, relations: Relations) -> Culprit | None:
    """The last reduction of an operand, if it is still a partial sum, as after the wrong groups."""
    for tensor in reversed(partial_sums_behind(first, relations)):
        if tensor.over and {relations[p].match for p in tensor.parents} == {Match.PARTIAL}:
            own = tensor if relations[tensor].match is Match.PARTIAL else None
            whole = relations[own or tensor.parents[0]].reduction
            text = f"the reference is {'the' if own else 'its input, as a'} {whole}"
            return Culprit(tensor, How("partial", f"still only a part: {text}"))
    return None


_MISPLACED = How("misplaced", "made of the reference's values, but not those that are needed there")


def misplacing(tensor: Captured, relations: Relations) -> bool:
    """Whether the reference's op makes a wrong result from right values, so from wrong pieces."""
    if tensor.over or tensor.elements == 1 or relations[tensor].match is not Match.DIFFERENT:
        return False
    matches = {relations[parent].match for parent in tensor.parents}
    return matches <= set(WHOLE) and (tensor.site.backward or is_same_function(tensor, relations))


def _misplaces(first: Captured, relations: Relations) -> Culprit | None:
    """The nearest exchange of those pieces, if no reduction lies between."""
    learnt = relations.ours.learnt
    pending = list(first.parents) if misplacing(first, relations) else []
    for tensor in pending:
        if relations[tensor].match is Match.EQUAL or (tensor.over and _is_slice(tensor, relations)):
            continue
        if tensor.over and _only_moves(tensor):
            return Culprit(tensor, _MISPLACED)
        if len(pending) < _NEARBY and not tensor.over:
            pending += (p for p in tensor.parents if p in learnt and p.step == tensor.step)
    return None


def _is_slice(tensor: Captured, relations: Relations) -> bool:
    """Whether each replica has some of the reference's samples, whole and in order."""
    counterpart = relations[tensor].counterpart
    return counterpart is not None and all(
        any(
            close(array.ravel(), part, tensor.noise + counterpart.noise)
            for whole in counterpart.own
            if array.size and whole.size % array.size == 0
            for part in whole.reshape(-1, array.size)
        )
        for array in tensor.values.values()
    )


def _only_moves(collective: Captured) -> bool:
    given = Pool([array for parent in collective.parents for array in parent.values.values()])
    return bool(collective.size) and given.has_all(finite(joined(collective.values.values())))
