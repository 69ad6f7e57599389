"""The gradient rule of `repeat`.

The forward loop stashes what each iteration's gradient reads, and a second loop takes the stashes
in reverse. Nothing is computed twice, so a body may read streams and call collectives.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from replicasim import dtypes, ops
from replicasim._ir.context import context
from replicasim._ir.graph import Graph, graph_input
from replicasim._ir.node import Node, apply_in_place
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant, constant
from replicasim.ops._control.graph_ops import Repeat
from replicasim.ops._indexing.dynamic import DynamicUpdate
from replicasim.ops._indexing.shape import reshaped
from replicasim.transforms._grad_info import ExpectedConnectionType, GradGraphInfo, boundary
from replicasim.transforms._gradients import conformed, summed
from replicasim.transforms._through_graphs import Gradients, through_graph

_COUNTER = TensorSpec((), dtypes.int32)


class Stash(DynamicUpdate):
    """Fills a row in place. Nothing reads the stash as it was, so this can be differentiated."""


def needed_by_loop(
    loop: Node, body: Graph, varying: Set[Tensor], gradients: Gradients
) -> tuple[list[Tensor], list[Tensor]]:
    """The body's outputs that get a gradient in some iteration, and the inputs that need one."""
    carried = list(zip(body._inputs, body._outputs[: len(loop.outputs)], strict=False))
    after: dict[Tensor, list[Tensor]] = {}
    before: dict[Tensor, list[Tensor]] = {}
    links = [(node.inputs, node.outputs) for node in body._nodes]
    for sources, results in links + [([new], [old]) for old, new in carried]:
        for t in sources:
            after.setdefault(t, []).extend(results)
        for t in results:
            before.setdefault(t, []).extend(sources)

    fed = zip(body._inputs, loop.inputs, strict=False)
    required = _reached((t for t, argument in fed if argument in varying), after)
    seeded = zip(body._outputs, gradients, strict=False)
    provided = _reached((t for t, g in seeded if g is not None), before)
    return (
        list(dict.fromkeys(new for _, new in carried if new in provided)),
        [t for t in body._inputs if t in required],
    )


def _reached(starts: Iterable[Tensor], links: Mapping[Tensor, list[Tensor]]) -> set[Tensor]:
    pending = list(starts)
    seen = set(pending)
    for t in pending:
        new = set(links.get(t, ())) - seen
        seen |= new
        pending += new
    return seen


def through_loop(
    forward: Graph,
    loop: Node,
    info: GradGraphInfo,
    gradients: Gradients,
    stand_in: Callable[[Tensor], Tensor],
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
    reached = set(info.outputs)
    seeds = [*gradients, *[None] * len(unchanging)]
    flowing = {
        position: t.spec
        for position, t in enumerate(body._inputs)
        if t in reached or seeds[position] is not None
    }
    with forward.ir.create_empty_graph("repeat_gradient") as step:
        state = {position: _input(spec, "gradient") for position, spec in flowing.items()}
        index = _input(_COUNTER, "iteration") - 1
        values = {t: _input(source.spec, source.name) for t, source in sources.items()}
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
    totals = ops.repeat(step, count, initial, count, map(stand_in, sources.values()))
    by_position = dict(zip(flowing, totals, strict=False))
    return [by_position[p] if t in reached else None for p, t in enumerate(body._inputs)]


def _stash(forward: Graph, loop: Node, body: Graph, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Replace `loop` by one of `body` that also gives each iteration's `tensors`, stacked."""
    assert isinstance(loop.op, Repeat)
    count, carried = loop.op.count, len(loop.outputs)
    specs = [TensorSpec((count, *t.shape), t.dtype) for t in tensors]
    with forward.ir.create_empty_graph("repeat_with_stashes") as step:
        state = [_input(t.spec, t.name) for t in body._inputs[:carried]]
        index = _input(_COUNTER, "iteration")
        stashes = [_input(spec, "stash") for spec in specs]
        arguments = state + [_input(t.spec, t.name) for t in body._inputs[carried:]]
        results = ops.call(body, arguments)
        values = boundary(body, arguments, results)
        step._outputs += [*results[:carried], index + 1]
        for stash, t in zip(stashes, tensors, strict=True):
            with context._changed(_placement=t._placement or loop.placement):
                filled = apply_in_place(Stash((0,), (1,)), stash=stash, index=index, row=values[t])
            step._outputs.append(filled)

    end = len(forward._nodes)
    with context._changed(_graphs=[forward], _execution=loop.execution):
        empty = []
        for spec, t in zip(specs, tensors, strict=True):
            with context._changed(_placement=t._placement or loop.placement):
                empty.append(ops.init(spec.shape, spec.dtype, f"{t.name}_stash"))
        ops.repeat(step, count, loop.inputs[:carried], 0, empty, loop.inputs[carried:])
    added = forward._nodes[end:]
    outputs = added[-1].outputs
    for t in outputs[:carried]:
        del forward._tensors[t.name]
    outputs[:carried] = loop.outputs
    position = forward._nodes.index(loop)
    del forward._nodes[end:]
    forward._nodes[position : position + 1] = added
    loop.op.graph._callers.remove((forward, loop))
    return outputs[carried + 1 :]


def _input(spec: TensorSpec, name: str) -> Tensor:
    return graph_input(spec.shape, spec.dtype, name, meta_shape=spec.meta_shape)
