"""What may move: the one dependency graph that every pass uses."""

from collections import defaultdict
from collections.abc import Hashable

from replicasim._program.program import Block, Step

# What a step reads, and what it writes.
Footprint = tuple[set[Hashable], set[Hashable]]
# No MPI call passes one that is shared with another role, since that could cause a deadlock.
_CALL_ORDER = "call order"


def dependencies(block: Block, known: dict[Step, Footprint] | None = None) -> list[set[int]]:
    """For each step, the positions of earlier ones that it must follow.

    A step follows the last writer of each buffer that it uses, and a writer also follows the
    readers since then. An effect counts as a write. A loop or branch does all that its blocks do.
    A pass keeps `known` from block to block, so that nested steps are visited once at any depth.
    """
    known = {} if known is None else known
    writer: dict[Hashable, int] = {}
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    graph = []
    for position, step in enumerate(block):
        reads, writes = known.pop(step) if step in known else _footprint(step, known)
        before = {writer[resource] for resource in reads | writes if resource in writer}
        for resource in writes:
            before.update(readers.pop(resource, ()))
            writer[resource] = position
        for resource in reads - writes:
            readers[resource].append(position)
        graph.append(before)
    return graph


def _footprint(step: Step, known: dict[Step, Footprint]) -> Footprint:
    reads: set[Hashable] = {view.buffer for view in step.inputs}
    writes: set[Hashable] = {view.buffer for view in step.outputs}
    if step.op.effect is not None:
        writes.add(step.op.effect)
    if step.shared:
        writes.add(_CALL_ORDER)
    elif step.grouping:
        reads.add(_CALL_ORDER)
    for block in step.blocks:
        for nested in block:
            footprint = _footprint(nested, known)
            reads |= footprint[0]
            writes |= footprint[1]
            if nested.blocks:
                known[nested] = footprint
    return reads, writes
