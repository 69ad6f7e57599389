"""Every way to drop, double or regroup one collective of an Ir, or to swap its sum and mean.

The Ir is changed after autodiff, so forward and backward collectives are mutated one by one.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from replicasim import ops
from replicasim._ir.node import apply
from replicasim.ops.collectives._gather import OwnSlice, ShardSlice
from replicasim.ops.collectives._reduce import AllReduce
from replicasim.ops.collectives._reduction import Reduction

_SWAPPED = {"add": Reduction.MEAN, "mean": Reduction.ADD}


class Mutation(NamedTuple):
    # "drop", "double", "regroup" or "swap".
    kind: str
    graph: object
    node: object
    # Makes the new result from the collective's input.
    rewrite: object
    detail: str = ""

    @property
    def collective(self):
        return self.node.op.traffic.kind

    def __str__(self):
        node = self.node
        what = f"{self.collective} of '{node.inputs[0].name}' over {node.op.over} ({node.source})"
        return f"{self.kind} the {what}{self.detail}"

    def apply(self):
        """Change the Ir. Its other mutations no longer apply."""
        nodes, old = self.graph._nodes, self.node
        count = len(nodes)
        with self.graph:
            result = self.rewrite(old.inputs[0])
            if old.in_place:
                ops.var_updates.copy_var_update_(old.inputs[0], result)
        new = nodes[count:]
        del nodes[count:]
        new[-1].outputs = old.outputs
        for node in new:
            node.source = old.source
        at = nodes.index(old)
        nodes[at : at + 1] = new


def mutations(ir):
    """The mutations in a fixed order. A regrouping takes another grouping that the Ir uses."""
    sites = [(graph, node) for graph, node in _nodes(ir) if node.op.traffic]
    sites = [(graph, node) for graph, node in sites if node.op.over.size > 1]
    used = [node.op.over for _, node in sites]
    groupings = dict.fromkeys([*used, *(grouping.transpose() for grouping in used)])
    return [
        Mutation(kind, graph, node, *rest)
        for graph, node in sites
        for kind, *rest in _rewrites(node.op, node.outputs[0], groupings)
    ]


def _nodes(ir):
    graphs = [ir.main_graph]
    for graph in graphs:
        graphs += [called for called in graph.called_graphs if called not in graphs]
        yield from ((graph, node) for node in graph._nodes)


def _rewrites(op, result, groupings):
    yield "drop", partial(_without_sending, op, result)
    if op.reduces_by:
        first = AllReduce(op.over, op.reduction, spans_ir=False)
        yield "double", lambda x: apply(op, x=apply(first, x=x))
    elif op.keeps_positions:
        yield "double", lambda x: apply(op, x=apply(op, x=x))
    # Only an all-reduce keeps its meaning and its shape in groups of another size.
    fitting = (g for g in groupings if g.size == op.over.size or (op.all_reduces and g.size > 1))
    for grouping in fitting:
        if grouping != op.over:
            moved = replace(op, grouping=grouping)
            yield "regroup", lambda x, moved=moved: apply(moved, x=x), f", to {grouping}"
    if op.reduces_by in _SWAPPED:
        yield "swap", lambda x: apply(replace(op, reduction=_SWAPPED[op.reduces_by]), x=x)


def _without_sending(op, result, x):
    """A result of the right shape, from the member's own data alone."""
    if op.cuts_shard:
        return apply(ShardSlice(op.over), x=x)
    if op.cuts:
        x = apply(OwnSlice(op.over, op.axis), x=x)
    elif result.nelms > x.nelms:
        x = ops.concat([x] * op.over.size, op.axis)
        x = ops.slice(x.flatten(), 0, result.nelms)
    return ops.identity(x if x.shape == result.shape else x.reshape(result.shape))
