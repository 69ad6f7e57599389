"""What one replica's part of an output means by itself."""

from replicasim._compare.capture import Kind
from replicasim._compare.judge.culprits import is_misreduced, unfinished
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.numbers import joined
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.sent import Form, Sent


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
    if form.reduction == "sum":
        return False
    return not is_misreduced([*unfinished([*sent.tensors], relations)], relations)


def is_local(sent: Sent, relations: Relations) -> bool:
    """Whether it is a statistic of each replica's own share, such as a mean of its tokens."""
    if sent.first[0].size > 1 or len(sent.forms(0, ["sum"])) == 1:
        return False
    graph = relations.ours
    if not any(t.kind is Kind.INPUT or t in graph.learnt for t in graph.ancestors(sent.tensors)):
        return True
    trail = relations.behind(sent.tensors)
    return len(trail) > len(sent.tensors) and all(t.elements == 1 and not t.over for t in trail)
