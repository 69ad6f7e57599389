"""Differences that an op hides, as clipping hides a gradient that is too large.

A tensor may differ from the reference's on purpose, as a sum does before it is divided. Then what
puts it right differs between the runs too. If the very same function makes the difference vanish,
nothing has put it right, and other data may show it.
"""

from collections.abc import Iterator

from replicasim._compare.capture import Captured, Kind
from replicasim._compare.judge.counterparts import WHOLE, Match
from replicasim._compare.judge.numbers import Pool, close, finite, is_varied, joined
from replicasim._compare.judge.relations import Relations
from replicasim._support.traversal import reached

_OFF = (Match.SCALED, Match.DIFFERENT)


def hidden_by(tensor: Captured, relations: Relations) -> Captured | None:
    """The operand that differs, if this tensor matches only because its op is blind to that."""
    if tensor.over or relations[tensor].match not in WHOLE:
        return None
    learnt = relations.ours.learnt

    def unmatched(of: Captured) -> list[Captured]:
        return [p for p in of.parents if p in learnt and not relations.matches(p)]

    operands = unmatched(tensor)
    if not operands or any(relations[operand].match not in _OFF for operand in operands):
        return None
    largest = max(operands, key=lambda operand: operand.elements)
    # Such as the norm that a gradient is divided by.
    statistics = reached(
        [tensor],
        lambda t: (p for p in unmatched(t) if p.elements < largest.elements and p.elements <= 1),
    )
    others = [operand for operand in operands if operand is not largest]
    if not all(is_same_function(t, relations) for t in statistics | set(others)):
        return None
    return largest


def is_same_function(tensor: Captured, relations: Relations) -> bool:
    """Whether the reference has this op there, with the same attributes, counts and constants."""
    if tensor.over:
        # It may add up the parts of a norm, which puts no factor right.
        return all(relations[parent].match is not Match.EQUAL for parent in tensor.parents)
    given = [
        finite(joined(p.values.values())) for p in tensor.parents if p not in relations.ours.learnt
    ]
    for counterpart in relations.places.same(tensor)[:1]:
        for twin in counterpart.tensors[:64]:
            theirs = [
                a
                for p in twin.parents
                if p not in relations.theirs.learnt
                for a in p.values.values()
            ]
            if twin.settings == tensor.settings and all(map(Pool(theirs).has_all, given)):
                return True
    return False


def hidden_differences(relations: Relations) -> Iterator[tuple[Captured, Captured]]:
    """The gradients and statistics that differ on the way to an update, with what hides each."""
    graph = relations.ours
    states = [tensor for tensor in graph.capture.tensors if tensor.kind is Kind.VARIABLE]

    def elementwise_operands(tensor: Captured) -> Iterator[Captured]:
        for parent in tensor.parents:
            is_alike = (
                tensor.kind is Kind.VARIABLE
                or not (tensor.elements and parent.elements)
                or parent.elements == tensor.elements
            )
            if is_alike and not (tensor.over or tensor.site.backward):
                yield parent

    updates = reached(states, elementwise_operands)
    for tensor in graph.in_order(graph.ancestors(states) & graph.learnt):
        if tensor.kind is not Kind.INTERMEDIATE or tensor.site.backward or not tensor.roundoff:
            continue
        is_gradient = tensor in updates and tensor.elements > 1
        if (is_gradient or tensor.elements == 1) and (operand := hidden_by(tensor, relations)):
            if operand.elements != tensor.elements or not operand.roundoff:
                continue
            if (
                _is_wrong_gradient(operand, tensor, relations)
                if is_gradient
                else _is_wrong_statistic(tensor, relations)
            ):
                yield operand, tensor


def _is_wrong_gradient(operand: Captured, hider: Captured, relations: Relations) -> bool:
    # A mask may rightly drop what differs, such as padding.
    is_masked = any(p.elements > 1 and p not in relations.ours.learnt for p in hider.parents)
    return is_varied(joined(operand.values.values())) and not is_masked


def _is_wrong_statistic(hider: Captured, relations: Relations) -> bool:
    """One number matches by chance among many, so it must match the one made at the same turn."""
    own = [
        t
        for t in relations.ours.at[hider.step, hider.site]
        if t.values.keys() == hider.values.keys()
    ]
    theirs = relations.places.same(hider)[0].tensors
    if len(own) != len(theirs) or not hider.size:
        return False
    twin = theirs[own.index(hider)]
    wanted = next(iter(twin.values.values()))
    return all(close(array, wanted, hider.noise + twin.noise) for array in hider.values.values())
