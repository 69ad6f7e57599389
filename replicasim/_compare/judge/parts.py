"""What one replica's part of an output means by itself."""

from collections.abc import Iterator

from replicasim._compare.capture import Captured, Kind
from replicasim._compare.judge.counterparts import Match
from replicasim._compare.judge.graph import Graph, reachable
from replicasim._compare.judge.numbers import close, joined
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.sent import Form, Sent

_WHOLE = (Match.EQUAL, Match.PIECES)


def is_fragment(sent: Sent, form: Form, graph: Graph) -> bool:
    """Whether it is a term of a tensor that split weights make, which means nothing alone."""
    terms = sum(bool(joined(own).any()) for own in sent.slices.values())
    if form.reduction != "sum" or sent.first[0].size == 1 or terms <= len(form.groups):
        return False
    sources = graph.ancestors(sent.tensors)
    variables = graph.capture.variables
    return any(len(set(v.pieces.values())) > 1 and v.states[0] in sources for v in variables)


def is_estimate(sent: Sent, form: Form, relations: Relations) -> bool:
    """Whether it is the right figure for the replica's own samples, as its own mean loss is.

    Parts that a wrong collective has made can average to the whole too.
    """

    def unfinished(tensor: Captured) -> Iterator[Captured]:
        own = (p for p in tensor.parents if p.step == tensor.step and p.roundoff)
        return (p for p in own if relations[p].match not in _WHOLE)

    return form.reduction not in ("", "sum") and not any(
        _is_misreduced(tensor, relations) for tensor in reachable(sent.tensors, unfinished)
    )


def is_local(sent: Sent, relations: Relations) -> bool:
    """Whether it is a statistic of each replica's own share, such as a mean of its tokens."""
    if sent.first[0].size > 1 or len(sent.forms(0, ["sum"])) == 1:
        return False
    graph = relations.ours
    if not any(t.kind is Kind.INPUT or t in graph.learnt for t in graph.ancestors(sent.tensors)):
        return True
    trail = relations.behind(sent.tensors)
    return len(trail) > len(sent.tensors) and all(t.elements == 1 and not t.over for t in trail)


def _is_misreduced(tensor: Captured, relations: Relations) -> bool:
    if tensor.over:
        return relations[tensor].match is Match.DIFFERENT or adds_copies(tensor)
    # Right pieces, combined element by element, give a piece. If they give only a term of a sum,
    # the collective that brought one of them mixed it with other samples.
    operands = tensor.parents
    return (
        relations[tensor].match is Match.PARTIAL
        and len(operands) > 1
        and any(p.over for p in operands)
        and all(p.elements == tensor.elements > 1 for p in operands)
        and all(relations[p].match in _WHOLE for p in operands)
    )


def adds_copies(total: Captured) -> bool:
    """Whether a collective's result is its own operand times the size of its group."""
    count = total.over.size if total.over else 1
    return count > 1 and any(
        term.values.keys() == total.values.keys()
        and all(close(total.values[r], array * count) for r, array in term.values.items())
        for term in total.parents
        if term.size
    )
