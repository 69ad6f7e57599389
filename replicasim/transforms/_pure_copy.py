"""Copies of graphs, for autodiff to change as it needs."""

from collections.abc import Container
from dataclasses import replace

from replicasim._ir.graph import Graph
from replicasim._ir.op import Op
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant
from replicasim.ops._control.graph_ops import Conditional, GraphCall


def pure_copy(graph: Graph, keep: Container[Graph]) -> Graph:
    """A copy of `graph` and its callees, but for those in `keep` and the bodies of loops.

    In-place ops make new tensors instead, where that is sure to mean the same. Changes to a
    graph's inputs then stay in that graph, so no input may be by reference.
    """
    copies: dict[Graph, Graph] = {}
    pending = []

    def copy_of(original: Graph) -> Graph:
        if original not in keep and original not in copies:
            copies[original] = original.ir.create_empty_graph(f"{original.name}_copy")
            pending.append(original)
        return copies.get(original, original)

    def with_copies(op: Op) -> Op:
        if isinstance(op, GraphCall):
            return replace(op, graph=copy_of(op.graph))
        if isinstance(op, Conditional):
            return Conditional(copy_of(op.then_branch), copy_of(op.else_branch))
        return op

    copy_of(graph)
    for original in pending:
        _fill(copies[original], original, [with_copies(node.op) for node in original._nodes])
    return copies[graph]


def _fill(copy: Graph, original: Graph, ops: list[Op]) -> None:
    twins: dict[Tensor, Tensor] = {}
    for t in original._tensors.values():
        twin = twins[t] = type(t)._create(copy, t.name, t.spec, t._source, t._placement)
        if isinstance(t, Constant) and isinstance(twin, Constant):
            twin._data = t._data

    # An in-place result's first name, whose twin is from then on the latest result.
    owners: dict[Tensor, Tensor] = {}

    def current(t: Tensor) -> Tensor:
        return twins[owners.get(t, t)]

    copy._inputs = [twins[t] for t in original._inputs]
    rewrites = _can_rewrite(original)
    for node, op in zip(original._nodes, ops, strict=True):
        inputs, outputs = [*map(current, node.inputs)], [twins[t] for t in node.outputs]
        rewritten = rewrites and node.modifies
        in_place = node.in_place and not rewritten
        copy._append(replace(node, op=op, inputs=inputs, outputs=outputs, in_place=in_place))
        # A constant stays as it was: the op writes to a copy.
        if rewritten and not isinstance(target := node.inputs[0], Constant):
            owner = owners[node.outputs[0]] = owners.get(target, target)
            twins[owner] = outputs[0]
    copy._outputs = [*map(current, original._outputs)]


def _can_rewrite(graph: Graph) -> bool:
    """Whether every in-place op is an ordinary one with a gradient, and no view shows its write."""
    views = (node for node in graph._nodes if node.in_place and not node.modifies)
    viewed = {t for node in views for t in (*node.inputs, *node.outputs)}
    return all(
        type(node.op).grad is not Op.grad
        and node.inputs[0].spec == node.outputs[0].spec
        and viewed.isdisjoint([node.inputs[0], node.outputs[0]])
        for node in graph._nodes
        if node.modifies
    )
