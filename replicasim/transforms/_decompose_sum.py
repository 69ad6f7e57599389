"""Sums of many tensors as chains of additions."""

from collections.abc import Iterator
from dataclasses import replace

from replicasim._ir.graph import Graph
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim.ops._math.arithmetic import Add, AddN


def decompose_sum(graph: Graph) -> Graph:
    """Rewrite each sum of many tensors in `graph` as a chain of additions. Returns `graph`."""
    graph._nodes = [link for node in graph._nodes for link in _chain(graph, node)]
    return graph


def _chain(graph: Graph, node: Node) -> Iterator[Node]:
    if not isinstance(node.op, AddN) or len(node.inputs) < 2:
        yield node
        return
    total, *middle, last = node.inputs
    for t in middle:
        spec = Add().infer(total.spec, t.spec)
        partial = Tensor._create(graph, "partial_sum", spec, node.source, node.placement)
        yield replace(node, op=Add(), inputs=[total, t], outputs=[partial])
        total = partial
    yield replace(node, op=Add(), inputs=[total, last])
