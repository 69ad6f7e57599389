"""Turning a graph's ops into the body of a loop."""

from replicasim import ops
from replicasim._ir.graph import Graph
from replicasim._ir.locations import ExecutionContext
from replicasim._ir.tensor import Tensor
from replicasim.addons._building import inside
from replicasim.addons.transforms._outlining import is_in_run, outlined, withdraw
from replicasim.transforms._rewrite import credited_to

__all__ = ["repeat_graph"]


def repeat_graph(graph: Graph, repeat_count: int) -> Graph:
    """Change `graph` so that its present ops run this many times. Returns the graph that has them.

    The ops of a push or a fetch of the weights stay outside the loop.
    """
    if repeat_count <= 1:
        return graph
    others = [node for node in graph._nodes if not is_in_run(node)]
    made = {t for node in graph._nodes if is_in_run(node) for t in node.outputs}
    # What is read after the loop has the value of the last pass.
    escaping = [t for t in (*graph._outputs, *(t for n in others for t in n.inputs)) if t in made]
    with inside(graph):
        kept = {t: _holder(t) for t in dict.fromkeys(escaping)}
        for t, holder in kept.items():
            with credited_to(t._source, t._placement):
                ops.var_updates.copy_var_update_(holder, t)
        holders = set(kept.values())
        nodes = [n for n in graph._nodes if is_in_run(n) and holders.isdisjoint(n.outputs)]
        body = outlined("repeat", nodes)
        withdraw(graph, nodes, body.graph)
        ops.repeat(body.graph, repeat_count, inputs_dict=body.args)
    graph._outputs = [kept.get(t, t) for t in graph._outputs]
    for node in others:
        node.inputs = [kept.get(t, t) for t in node.inputs]
    # A fetch may read the holders, so it must be written after them.
    graph._nodes.sort(key=lambda node: node.execution is ExecutionContext.WeightsToHostFragment)
    return body.graph


def _holder(t: Tensor) -> Tensor:
    with credited_to(t._source, t._placement):
        return ops.init(t.shape, t.dtype, t.name, meta_shape=t.meta_shape)
