"""The one way in which transforms copy graphs and change them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.locations import Placement
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant
from replicasim._support.source import Source


class Copier(dict[Tensor, Tensor]):
    """Copies other graphs' nodes into `graph`. It maps their tensors to those that stand for them.

    A tensor that has no entry yet gets a twin. With `constants`, a constant's twin has its data.
    """

    def __init__(self, graph: Graph, constants: bool = True) -> None:
        self.graph, self.constants = graph, constants

    def __missing__(self, t: Tensor) -> Tensor:
        kind = type(t) if self.constants else Tensor
        twin = self[t] = kind._create(self.graph, t.name, t.spec, t._source, t._placement)
        if isinstance(t, Constant) and isinstance(twin, Constant):
            twin._data = t._data
        return twin

    def add(self, node: Node, **changes: Any) -> None:
        """Append a copy of `node`, with some of its fields changed, and new outputs."""
        inputs, outputs = [self[t] for t in node.inputs], [*map(self.__missing__, node.outputs)]
        self.graph._append(replace(node, inputs=inputs, outputs=outputs, **changes))


def rewrite(original: Graph, copy: Graph, rule: Callable[[Copier, Node], None]) -> Copier:
    """Fill the empty graph `copy` by calling `rule` on each node of `original`.

    A rule copies the node with `Copier.add`, or calls ops and maps its outputs to their results.
    """
    twins, copy._depth = Copier(copy), original._depth
    with context._changed(_graphs=[copy], _scopes=()):
        copy._inputs = [twins[t] for t in original._inputs]
        copy._by_ref_inputs = {twins[t] for t in original._by_ref_inputs}
        for node in original._nodes:
            with credited_to(node.source, node.placement):
                rule(twins, node)
        copy._outputs = [twins[t] for t in original._outputs]
    if original._kept is not None:
        copy._kept, copy._inlined = {twins[t] for t in original._kept}, original._inlined
    return twins


def credited_to(source: Source, placement: Placement | None) -> AbstractContextManager[None]:
    return context._changed(_derived_from=source, _placement=placement or Placement())


def prune(graph: Graph) -> set[Tensor]:
    """Drop the nodes that no output needs. Returns the tensors that are still read."""
    live, kept = set(graph._outputs), []
    for node in reversed(graph._nodes):
        if not live.isdisjoint(node.outputs) or (node.modifies and node.inputs[0] in live):
            live.update(node.inputs)
            kept.append(node)
    keep_nodes(graph, kept[::-1])
    return live


def keep_nodes(graph: Graph, nodes: list[Node]) -> None:
    dropped = set(graph._nodes).difference(nodes)
    for callee in graph.called_graphs:
        callee._callers = [site for site in callee._callers if site[1] not in dropped]
    graph._nodes = nodes


def discard(graph: Graph) -> None:
    keep_nodes(graph, [])
    del graph.ir._graphs[graph.name]
