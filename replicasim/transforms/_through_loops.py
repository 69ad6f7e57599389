"""The gradient rule of `repeat`.

The forward loop stashes what each iteration's gradient reads, and a second loop takes the stashes
in reverse. Nothing is computed twice, so a body may read streams and call collectives.
"""

from collections import defaultdict
from collections.abc import Container, Sequence, Set
from dataclasses import replace
from functools import partial

from replicasim import dtypes, ops
from replicasim._ir.context import context
from replicasim._ir.graph import Graph
from replicasim._ir.node import Node, apply_in_place
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.tracing import input_like
from replicasim._ir.variables import Constant, constant
from replicasim._support.traversal import reached
from replicasim.ops._control.graph_ops import Conditional, GraphCall, Repeat
from replicasim.ops._indexing.dynamic import DynamicUpdate
from replicasim.ops._indexing.shape import reshaped
from replicasim.transforms._grad_info import ExpectedConnectionType, GradGraphInfo, boundary
from replicasim.transforms._gradients import conformed, summed
from replicasim.transforms._rewrite import Copier, keep_nodes, rewrite
from replicasim.transforms._through_graphs import Gradients, through_graph

_COUNTER = TensorSpec((), dtypes.int32)


class Stash(DynamicUpdate):
    """Fills a row in place. Nothing reads the stash as it was, so this can be differentiated."""


def pure_copy(graph: Graph, keep: Container[Graph]) -> Graph:
    """A copy of `graph` and its callees, but for those in `keep` and the bodies of loops.

    In-place ops make new tensors instead, where that is sure to mean the same. Changes to a
    graph's inputs then stay in that graph, so no input may be by reference.
    """
    copies: dict[Graph, Graph] = {}
    pending = []
    # An in-place result's first name, whose twin is from then on the latest result.
    owners: dict[Tensor, Tensor] = {}

    def copy_of(original: Graph) -> Graph:
        if original not in keep and original not in copies:
            copies[original] = original.ir.create_empty_graph(f"{original.name}_copy")
            pending.append(original)
        return copies.get(original, original)

    def rule(can_be_pure: bool, twins: Copier, node: Node) -> None:
        op, rewritten = node.op, can_be_pure and node.modifies
        if isinstance(op, GraphCall):
            op = replace(op, graph=copy_of(op.graph))
        elif isinstance(op, Conditional):
            op = Conditional(*map(copy_of, op.graphs))
        node = replace(node, op=op, inputs=[owners.get(t, t) for t in node.inputs])
        twins.add(node, in_place=node.in_place and not rewritten)
        # A constant stays as it was: the op writes to a copy.
        if rewritten and not isinstance(owner := node.inputs[0], Constant):
            owners[node.outputs[0]], twins[owner] = owner, twins[node.outputs[0]]

    copy_of(graph)
    for original in pending:
        twins = rewrite(original, copies[original], partial(rule, _can_be_pure(original)))
        copies[original]._outputs = [twins[owners.get(t, t)] for t in original._outputs]
    return copies[graph]


def _can_be_pure(graph: Graph) -> bool:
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


def needed_by_loop(
    loop: Node, body: Graph, varying: Set[Tensor], gradients: Gradients
) -> tuple[list[Tensor], list[Tensor]]:
    """The body's outputs that get a gradient in some iteration, and the inputs that need one."""
    carried = list(zip(body._inputs, body._outputs[: len(loop.outputs)], strict=False))
    after: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    before: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    links = [(node.inputs, node.outputs) for node in body._nodes]
    for sources, results in links + [([new], [old]) for old, new in carried]:
        for t in sources:
            after[t] += results
        for t in results:
            before[t] += sources

    fed = zip(body._inputs, loop.inputs, strict=False)
    required = reached((t for t, argument in fed if argument in varying), after.__getitem__)
    seeded = zip(body._outputs, gradients, strict=False)
    provided = reached((t for t, g in seeded if g is not None), before.__getitem__)
    return (
        list(dict.fromkeys(new for _, new in carried if new in provided)),
        [t for t in body._inputs if t in required],
    )


def through_loop(
    forward: Graph,
    loop: Node,
    info: GradGraphInfo,
    gradients: Gradients,
    stand_ins: Copier,
) -> Gradients:
    """The gradients of the inputs of a loop in `forward`, given `info` for one iteration."""
    assert isinstance(loop.op, Repeat)
    body, count, carried = info.forward_graph, loop.op.count, len(loop.outputs)
    saved = info._inputs_of(ExpectedConnectionType.Fwd)
    unchanging = dict(zip(body._inputs[carried:], loop.inputs[carried:], strict=True))
    stashed = [t for t in saved if t not in unchanging and not isinstance(t, Constant)]
    stashes = dict(zip(stashed, _stash(forward, loop, body, stashed), strict=True))
    sources = stashes | {t: unchanging[t] for t in saved if t in unchanging}

    # A carried input's gradient goes on to the iteration before. The others' add up.
    wanted = set(info.outputs)
    seeds = [*gradients, *[None] * len(unchanging)]
    flowing = {
        position: t.spec
        for position, t in enumerate(body._inputs)
        if t in wanted or seeds[position] is not None
    }
    with forward.ir.create_empty_graph("repeat_gradient") as step:
        state = {position: input_like(spec, "gradient") for position, spec in flowing.items()}
        index = input_like(_COUNTER, "iteration") - 1
        values = {t: input_like(source.spec, source.name) for t, source in sources.items()}
        for t in saved:
            if t in stashes:
                row = ops.dynamic_slice(values[t], index, [0], [1], no_overlap=True)
                values[t] = reshaped(row, t.shape)
            elif isinstance(t, Constant):
                values[t] = constant(t._data, t.dtype, t.name)
        found = through_graph(info, [state.get(position) for position in range(carried)], values)
        for position, spec in flowing.items():
            parts = [found[position], state[position] if position >= carried else None]
            step._outputs.append(summed([g for g in parts if g is not None], spec))
        step._outputs.append(index)

    initial = [
        summed([], spec) if (g := seeds[position]) is None else conformed(g, spec)
        for position, spec in flowing.items()
    ]
    totals = ops.repeat(step, count, initial, count, [stand_ins[t] for t in sources.values()])
    by_position = dict(zip(flowing, totals, strict=False))
    return [by_position[p] if t in wanted else None for p, t in enumerate(body._inputs)]


def _stash(forward: Graph, loop: Node, body: Graph, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Replace `loop` by one of `body` that also gives each iteration's `tensors`, stacked."""
    assert isinstance(loop.op, Repeat)
    count, carried = loop.op.count, len(loop.outputs)
    specs = [TensorSpec((count, *t.shape), t.dtype) for t in tensors]
    with forward.ir.create_empty_graph("repeat_with_stashes") as step:
        state = [input_like(t.spec, t.name) for t in body._inputs[:carried]]
        index = input_like(_COUNTER, "iteration")
        stashes = [input_like(spec, "stash") for spec in specs]
        arguments = state + [input_like(t.spec, t.name) for t in body._inputs[carried:]]
        results = ops.call(body, arguments)
        values = boundary(body, arguments, results)
        step._outputs += [*results[:carried], index + 1]
        for stash, t in zip(stashes, tensors, strict=True):
            with context._changed(_placement=t._placement or loop.placement):
                filled = apply_in_place(Stash((0,), (1,)), stash=stash, index=index, row=values[t])
            step._outputs.append(filled)

    before, position = list(forward._nodes), forward._nodes.index(loop)
    with context._changed(_graphs=[forward], _execution=loop.execution):
        empty = []
        for spec, t in zip(specs, tensors, strict=True):
            with context._changed(_placement=t._placement or loop.placement):
                empty.append(ops.init(spec.shape, spec.dtype, f"{t.name}_stash"))
        outputs = ops.repeat(step, count, loop.inputs[:carried], 0, empty, loop.inputs[carried:])
    added = forward._nodes[len(before) :]
    for t in outputs[:carried]:
        del forward._tensors[t.name]
    added[-1].outputs[:carried] = loop.outputs
    keep_nodes(forward, [*before[:position], *added, *before[position + 1 :]])
    return outputs[carried + 1 :]
