"""The gradient rules of calls and conditionals, which call their callees' gradient graphs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from replicasim import ops
from replicasim._ir.graph import Graph, graph_output
from replicasim._ir.tensor import Tensor
from replicasim._ir.tracing import input_like
from replicasim.transforms._grad_info import ExpectedConnectionType, GradGraphInfo, boundary
from replicasim.transforms._gradients import conformed, summed

Gradients = Sequence[Tensor | None]


def through_call(
    info: GradGraphInfo, gradients: Gradients, results: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Gradients:
    """The gradients of a call's inputs, from those of its results."""
    return through_graph(info, gradients, boundary(info.forward_graph, inputs, results))


def through_graph(
    info: GradGraphInfo, gradients: Gradients, saved: Mapping[Tensor, Tensor]
) -> Gradients:
    """As `through_call`, given a value for each forward tensor that the gradient graph reads."""
    callee = info.forward_graph
    parts: dict[Tensor, list[Tensor]] = defaultdict(list)
    for t, g in zip(callee._outputs, gradients, strict=False):
        if g is not None:
            parts[t].append(conformed(g, t.spec))
    if parts.keys().isdisjoint(info._inputs_of(ExpectedConnectionType.FwdGrad)):
        return [None] * len(callee._inputs)

    arguments = []
    for connection in info.expected_inputs:
        t = connection.fwd_tensor
        if connection.connection_type is ExpectedConnectionType.Fwd:
            arguments.append(conformed(saved[t], t.spec))
        else:
            # Taken out, so that a tensor that is provided twice counts once.
            arguments.append(summed(parts.pop(t, []), t.spec))
    found = dict(zip(info.outputs, ops.call(info.graph, arguments), strict=False))
    return [found.get(t) for t in callee._inputs]


def through_conditional(
    infos: Sequence[GradGraphInfo],
    gradients: Gradients,
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
) -> Gradients:
    """The gradients of a conditional's inputs: the taken branch's, and zeros for the other's."""
    split = 1 + len(infos[0].forward_graph._inputs)
    branches = []
    for info, positions in zip(infos, (range(1, split), range(split, len(inputs))), strict=True):
        branch = info.graph.ir.create_empty_graph("branch_gradient")
        with branch:
            passed: dict[Tensor, Tensor] = {}
            found = through_call(
                info,
                [g if g is None else _pass_in(g, passed) for g in gradients],
                [_pass_in(t, passed) for t in results],
                [_pass_in(inputs[position], passed) for position in positions],
            )
        reached = {p: g for p, g in zip(positions, found, strict=True) if g is not None}
        branches.append((branch, passed, reached))

    (then_branch, then_passed, then_reached), (else_branch, else_passed, else_reached) = branches
    either = [*then_reached, *else_reached]
    for branch, _, reached in branches:
        _finish_branch(branch, reached, {position: inputs[position] for position in either})
    outputs = ops.conditional(
        inputs[0],
        then_branch,
        else_branch,
        [then_passed[t] for t in then_branch._inputs],
        [else_passed[t] for t in else_branch._inputs],
    )
    by_position = dict(zip(either, outputs, strict=True))
    return [by_position.get(position) for position in range(len(inputs))]


def _pass_in(t: Tensor, passed: dict[Tensor, Tensor]) -> Tensor:
    passed[parameter := input_like(t, t.name)] = t
    return parameter


def _finish_branch(
    branch: Graph, reached: Mapping[int, Tensor], wanted: Mapping[int, Tensor]
) -> None:
    """Give a gradient for each wanted input, and drop unread inputs so that they are not saved."""
    with branch:
        for position, t in wanted.items():
            graph_output(reached[position] if position in reached else summed([], t.spec))
    read = {t for node in branch._nodes for t in node.inputs}
    for t in branch._inputs:
        if t not in read:
            del branch._tensors[t.name]
    branch._inputs = [t for t in branch._inputs if t in read]
