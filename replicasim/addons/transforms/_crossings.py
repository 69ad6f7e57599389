"""Finding the tensors that one stage of a pipeline makes and another reads."""

from collections.abc import Sequence
from typing import NamedTuple

from replicasim._ir.node import Node
from replicasim._ir.tensor import Tensor
from replicasim.ops._control.graph_ops import Conditional, Invocation


class Crossing(NamedTuple):
    tensor: Tensor
    # The last stage before `to_stage` that has the tensor, and so may have changed it in place.
    from_stage: int
    to_stage: int


def crossings(stages: Sequence[Sequence[Node]]) -> list[Crossing]:
    """In rising order of the stage that reads. Raises `RuntimeError` if a copy would not do."""
    made = {t: s for s, nodes in enumerate(stages) for node in nodes for t in node.outputs}
    last, found = dict(made), []
    for stage, nodes in enumerate(stages):
        for node in nodes:
            for t in node.inputs:
                if made.get(t, stage) > stage:
                    raise RuntimeError(
                        f"{node.source}: stage {stage} reads '{t.name}', which only the later "
                        f"stage {made[t]} makes."
                    )
                if last.get(t, stage) < stage:
                    found.append(Crossing(t, last[t], stage))
                    last[t] = stage
    _check_writes(stages, made, found)
    return found


def _check_writes(
    stages: Sequence[Sequence[Node]], made: dict[Tensor, int], found: list[Crossing]
) -> None:
    """A stage gets a copy, so its writes would not reach other tensors of the same storage."""
    shared: dict[Tensor, set[Tensor]] = {}

    def storage(t: Tensor) -> set[Tensor]:
        return shared.get(t, {t})

    for node in (node for nodes in stages for node in nodes if node.in_place):
        sources = node.inputs if node.op.aliases else node.inputs[:1]
        shared[node.outputs[0]] = set().union(*map(storage, sources))

    for stage, nodes in enumerate(stages):
        # What the stage's tensors are views of, going no further back than its own copies.
        copies: dict[Tensor, set[Tensor]] = {
            c.tensor: {c.tensor} for c in found if c.to_stage == stage
        }
        earlier = {c.tensor for c in found if c.to_stage >= stage and made[c.tensor] < stage}
        for node in nodes:
            if node.in_place:
                sources = node.inputs if node.op.aliases else node.inputs[:1]
                copies[node.outputs[0]] = set().union(*(copies.get(t, ()) for t in sources))
            for t in (t for target in _written(node) for t in copies.get(target, ())):
                is_outside = any(owner not in made for owner in storage(t))
                if is_outside or any(storage(t) & storage(other) for other in earlier - {t}):
                    raise RuntimeError(
                        f"{node.source}: stage {stage} changes '{t.name}' in place, but has only a "
                        f"copy of it from stage {made[t]}, where it shares its storage with "
                        "another tensor. Make the view in this stage, or make a new tensor."
                    )


def _written(node: Node) -> list[Tensor]:
    if isinstance(node.op, Invocation | Conditional):
        return [node.inputs[position] for position in node.op.by_ref]
    return node.inputs[:1] if node.modifies else []
