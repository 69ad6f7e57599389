"""Finding where a wanted gradient stops at an op that has none.

A called graph is differentiated for all of its inputs, so only a walk from the top can tell which
gaps in the rules matter. It follows floats from the required tensors to the provided ones.
"""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from replicasim._ir.graph import Graph
from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim._support.source import Source
from replicasim.ops._control.graph_ops import Conditional, Invocation, Repeat
from replicasim.ops._transfers.remote import RemoteLoad, RemoteStore
from replicasim.transforms._grad_info import ExpectedConnectionType, Gaps, GradGraphInfo


class Loss(NamedTuple):
    source: Source
    text: str


# The losses on the ways from the required tensors to a value, or None if there is no way.
Losses = frozenset[Loss] | None
T = TypeVar("T")
# A part of the walk. It yields each graph to be followed first, so deep calls need no recursion.
Leg = Generator[tuple[Graph, dict[Tensor, Losses]], None, T]


def lost_gradients(
    graph: Graph,
    provided: Iterable[Tensor],
    required: Iterable[Tensor],
    gaps: Gaps,
    given: Mapping[Graph, GradGraphInfo],
) -> list[Loss]:
    """The losses between `required` and `provided`. `given` are the user's own gradient graphs."""
    reached: dict[Tensor, Losses] = {t: frozenset() for t in required if _is_continuous(t)}
    walk = _Walk(gaps, given)
    stack = [walk.follow(graph, reached)]
    while stack:
        if called := next(stack[-1], None):
            stack.append(walk.follow(*called))
        else:
            stack.pop()
    return sorted(_joined(map(reached.get, provided)) or ())


def _is_continuous(t: Tensor) -> bool:
    return t.dtype.is_floating_point or t.dtype.is_complex


def _joined(reached: Iterable[Losses]) -> Losses:
    found = [losses for losses in reached if losses is not None]
    return frozenset().union(*found) if found else None


def _lost(losses: Losses, node: Node, cause: str) -> Losses:
    if losses is None:
        return None
    return losses | {Loss(node.source, f"no gradient passes through {node.op.label}: {cause}")}


class _Walk:
    def __init__(self, gaps: Gaps, given: Mapping[Graph, GradGraphInfo]) -> None:
        self.gaps, self.given = gaps, given
        # By remote buffer and entry, what has been stored so far. A computed entry is None.
        self.stored: dict[int, dict[int | None, Losses]] = {}

    def follow(self, graph: Graph, reached: dict[Tensor, Losses]) -> Leg[None]:
        for node in graph._nodes:
            inputs = [reached.get(t) for t in node.inputs]
            positions, cause = self.gaps.get(node, ((), ""))
            for position in positions:
                inputs[position] = _lost(inputs[position], node, cause)
            results = yield from self._results(node, inputs)
            for t, losses in zip(node.outputs, results, strict=False):
                if _is_continuous(t):
                    reached[t] = _joined([reached.get(t), losses])
                    if node.modifies:
                        reached[node.inputs[0]] = reached[t]

    def _results(self, node: Node, inputs: list[Losses]) -> Leg[list[Losses]]:
        op = node.op
        if isinstance(op, Repeat):
            return (yield from self._loop(node, op, inputs))
        if isinstance(op, Invocation):
            return (yield from self._call(node, op.graph, inputs))
        if isinstance(op, Conditional):
            split = 1 + len(op.then_branch._inputs)
            then = yield from self._call(node, op.then_branch, inputs[1:split])
            otherwise = yield from self._call(node, op.else_branch, inputs[split:])
            return [*map(_joined, zip(then, otherwise, strict=False))]
        if isinstance(op, RemoteStore):
            entries = self.stored.setdefault(op.buffer_id, {})
            kept = entries.get(None) if op.offset is None else None
            entries[op.offset] = _joined([kept, *inputs])
        if isinstance(op, RemoteLoad):
            entries = self.stored.get(op.buffer_id, {})
            read = entries if op.offset is None else (op.offset, None)
            cause = "it reads what a remote_store wrote, and remote buffers carry none."
            return [_lost(_joined(map(entries.get, read)), node, cause)]
        sloped = (losses for i, losses in enumerate(inputs) if i not in op.zero_gradient_inputs)
        return [_joined(sloped)] * len(node.outputs)

    def _call(self, node: Node, graph: Graph, inputs: Sequence[Losses]) -> Leg[list[Losses]]:
        reached = dict(zip(graph._inputs, inputs, strict=False))
        info = self.given.get(graph)
        lacks = "the gradient graph in called_graphs_grad_info"
        if info:
            for t in reached.keys() - set(info.outputs):
                reached[t] = _lost(reached[t], node, f"{lacks} gives none for '{t.id}'.")
        yield graph, reached
        if info:
            for t in set(graph._outputs) - set(info._inputs_of(ExpectedConnectionType.FwdGrad)):
                reached[t] = _lost(reached.get(t), node, f"{lacks} takes none for '{t.id}'.")
        return [reached.get(t) for t in graph._outputs]

    def _loop(self, node: Node, op: Repeat, inputs: list[Losses]) -> Leg[list[Losses]]:
        carried, seen = len(node.outputs), None
        for _ in range(op.count):
            state = list(inputs), {buffer: dict(e) for buffer, e in self.stored.items()}
            if state == seen:
                break
            seen = state
            results = yield from self._call(node, op.graph, inputs)
            inputs[:carried] = map(_joined, zip(inputs, results[:carried], strict=False))
        return inputs[:carried]
