"""Passing a tensor down to a graph that is already called."""

import weakref
from dataclasses import replace

from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim._ir.tracing import input_like
from replicasim.addons._building import inside
from replicasim.ops._control.graph_ops import Invocation
from replicasim.transforms._backward import callees_deepest_first

__all__ = ["is_subgraph", "route_tensor_into_graph"]

# For each input that routing has added, the tensor that it stands for.
_origins: weakref.WeakKeyDictionary[Tensor, weakref.ref[Tensor]] = weakref.WeakKeyDictionary()


def is_subgraph(parent: Graph, subgraph: Graph) -> bool:
    """Whether `subgraph` is `parent`, or is reached from it through calls, loops and branches."""
    return subgraph is parent or subgraph in callees_deepest_first(parent, (), with_loops=True)


def route_tensor_into_graph(
    tensor: Tensor, graph: Graph | None = None, modified: bool = False
) -> Tensor:
    """An input of `graph`, by default the current one, for a tensor of a graph that calls it.

    Each graph on the way gains an input, once. With `modified` those are by reference.
    """
    graph, source = graph or context.graph, tensor._graph
    if graph is source:
        return tensor
    on_the_way: list[Graph] = []
    for callee in callees_deepest_first(source, (), with_loops=True):
        if callee is graph or any(called in on_the_way for called in callee.called_graphs):
            on_the_way.append(callee)
    if not on_the_way:
        raise ValueError(f"{tensor} cannot reach {graph}, which its own graph does not call.")
    _check_made_in_time(tensor, on_the_way)

    routed = {source: tensor}
    for callee in reversed(on_the_way):
        t = routed[callee] = _input_for(tensor, callee)
        if modified:
            callee._by_ref_inputs.add(t)
    for caller, t in routed.items():
        for node in caller._nodes:
            _feed(node, t, routed)
    return routed[graph]


def _check_made_in_time(tensor: Tensor, on_the_way: list[Graph]) -> None:
    called = False
    for node in tensor._graph._nodes:
        called = called or any(graph in on_the_way for graph in node.op.graphs)
        if called and tensor in node.outputs:
            raise ValueError(f"{tensor} is made only after the call that would have to pass it.")


def _input_for(tensor: Tensor, graph: Graph) -> Tensor:
    for t in graph._inputs:
        if t in _origins and _origins[t]() is tensor:
            return t
    with inside(graph):
        t = input_like(tensor, tensor.name)
    t._placement, _origins[t] = tensor._placement, weakref.ref(tensor)
    return t


def _feed(node: Node, argument: Tensor, routed: dict[Graph, Tensor]) -> None:
    """Have a node pass `argument` to those of its graphs that have gained an input."""
    # A conditional's first input is its condition.
    start = 0 if isinstance(node.op, Invocation) else 1
    lacking = start + sum(len(graph._inputs) for graph in node.op.graphs) > len(node.inputs)
    for graph in node.op.graphs:
        if graph in routed:
            position = start + graph._inputs.index(routed[graph])
            if lacking and node.inputs[position : position + 1] != [argument]:
                node.inputs.insert(position, argument)
            if isinstance(node.op, Invocation) and routed[graph] in graph._by_ref_inputs:
                node.op = replace(node.op, by_ref=node.op.by_ref | {position})
        start += len(graph._inputs)
