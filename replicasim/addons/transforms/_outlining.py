"""Moving nodes out of a graph, into a new one that it can call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from replicasim._ir.graph import Graph
from replicasim._ir.locations import ExecutionContext
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant
from replicasim.addons._building import new_graph
from replicasim.addons.graph import BoundGraph
from replicasim.transforms._rewrite import Copier, keep_nodes

_OUTSIDE_RUN = (ExecutionContext.WeightsFromHostFragment, ExecutionContext.WeightsToHostFragment)


def is_in_run(node: Node) -> bool:
    """Whether it belongs to neither a push nor a fetch of the weights."""
    return node.execution not in _OUTSIDE_RUN


def outlined(
    name: str, nodes: Sequence[Node], substitutes: Mapping[Tensor, Tensor] | None = None
) -> BoundGraph:
    """A graph with copies of the nodes, which takes by reference what they read from outside.

    They read each key of `substitutes` as its value.
    """
    with new_graph(name) as graph:
        twins, args = Copier(graph), {}
        for node in nodes:
            inputs = [(substitutes or {}).get(t, t) for t in node.inputs]
            for t in inputs:
                if t not in twins and not isinstance(t, Constant):
                    twins[t] = Copier(graph, constants=False)[t]
                    args[twins[t]] = t
            twins.add(replace(node, inputs=inputs))
            graph._depth = max([graph._depth, *(callee._depth + 1 for callee in node.op.graphs)])
    graph._inputs, graph._by_ref_inputs = list(args), set(args)
    return BoundGraph(graph, args)


def withdraw(graph: Graph, nodes: Iterable[Node], home: Graph) -> None:
    """Remove nodes that were copied to `home`, so that no later op can read their results."""
    gone = set(nodes)
    keep_nodes(graph, [node for node in graph._nodes if node not in gone])
    for t in (t for node in gone for t in node.outputs):
        del graph._tensors[t.name]
        t._graph = home
