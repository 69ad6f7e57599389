"""What may move: the one dependency graph that every pass uses."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import chain

from replicasim._program.program import Block, Step

# What a step reads, and what it writes.
Footprint = tuple[list[Hashable], list[Hashable]]
# No MPI call passes one that is shared with another role, since that could cause a deadlock.
_CALL_ORDER = "call order"


def dependencies(block: Block, known: dict[Step, Footprint] | None = None) -> list[list[int]]:
    """For each step, the positions of earlier ones that it must follow. Some may repeat.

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
        before = [writer[resource] for resource in reads + writes if resource in writer]
        for resource in writes:
            if resource in readers:
                before += readers.pop(resource)
            writer[resource] = position
        for resource in reads:
            readers[resource].append(position)
        graph.append(before)
    return graph


def _footprint(step: Step, known: dict[Step, Footprint]) -> Footprint:
    reads: list[Hashable] = [view.buffer for view in step.inputs]
    writes: list[Hashable] = [view.buffer for view in step.outputs]
    if step.op.effect is not None:
        writes.append(step.op.effect)
    if step.shared:
        writes.append(_CALL_ORDER)
    elif step.grouping:
        reads.append(_CALL_ORDER)
    if not step.blocks:
        return reads, writes
    for nested in chain(*step.blocks):
        footprint = _footprint(nested, known)
        reads += footprint[0]
        writes += footprint[1]
        if nested.blocks:
            known[nested] = footprint
    return list(set(reads)), list(set(writes))
