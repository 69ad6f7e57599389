"""Running forward ops again inside a gradient graph, in place of saving their results."""

from collections.abc import Iterable

from replicasim._ir.graph import Graph
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim._support.traversal import nearest_first
from replicasim.errors import ProgramError
from replicasim.transforms._rewrite import Copier


def savable(forward: Graph, is_branch: bool) -> set[Tensor] | None:
    """The only tensors of `forward` that its gradient graph may be given, or None for any."""
    # Both branches of a conditional must keep the same outputs, so a branch gains none.
    boundary = {*forward._inputs, *forward._outputs}
    if forward._kept is None:
        return boundary if is_branch else None
    # An op's other results are what its gradient reuses, so they are kept with it.
    kept = {
        t
        for node in forward._nodes
        if not forward._kept.isdisjoint(node.outputs) or unrepeatable([node])
        for t in node.outputs
    }
    return (kept & boundary if is_branch else kept) | {*forward._inputs}


def replay(forward: Graph, stand_ins: Copier, known: set[Tensor]) -> Copier:
    """Have a gradient graph read stand-ins only for `known` tensors, and compute the others.

    Each is computed just before it is first read, so that it takes memory for the shortest time.
    """
    graph = stand_ins.graph
    makers = {t: position for position, node in enumerate(forward._nodes) for t in node.outputs}
    again = Copier(graph)
    again.update({t: stand_ins[t] for t in forward.tensors if t in known})
    originals = {stand_in: t for t, stand_in in stand_ins.items()}
    nodes, graph._nodes = graph._nodes, []
    for node in nodes:
        wanted, positions = [originals[t] for t in node.inputs if t in originals], set()
        for t in wanted:
            if t not in again and t in makers and makers[t] not in positions:
                positions.add(makers[t])
                wanted += forward._nodes[makers[t]].inputs
        for maker in (forward._nodes[position] for position in sorted(positions)):
            advice = "Move it out of the conditional."
            check_repeatable([maker], f"the branch '{forward.name}'", advice)
            again.add(maker, op=maker.op.repeated())
        node.inputs = [again[originals[t]] if t in originals else t for t in node.inputs]
        graph._nodes.append(node)
    return again


def unrepeatable(nodes: Iterable[Node]) -> Node | None:
    """The first of these nodes, or of those that they run, that cannot be run a second time."""
    run = nearest_first(nodes, lambda node: (n for graph in node.op.graphs for n in graph._nodes))
    return next((node for node in run if node.op.repeated() is None), None)


def check_repeatable(nodes: Iterable[Node], owner: str, advice: str) -> None:
    if node := unrepeatable(nodes):
        raise ProgramError.at(
            f"the gradient of {owner} would have to run this {node.op.label} again. {advice}",
            node.source,
        )
