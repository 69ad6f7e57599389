"""Reorder steps so that collectives which could merge become neighbours.

Testing collectives pair by pair is quadratic, and sets that are each independent can form a cycle
together. List scheduling has neither fault: it runs whatever else is ready first, and lets
collectives go only when nothing else can.
"""

import heapq
from bisect import bisect
from collections.abc import Hashable, Iterator
from itertools import accumulate

from replicasim._analysis.dependencies import Footprint, dependencies
from replicasim._passes.merge import merge_class
from replicasim._program.options import Options
from replicasim._program.program import Block, Program, Step

# The dependencies in each of a program's blocks.
Graphs = list[list[list[int]]]


def graphs_of(program: Program) -> Graphs:
    """They take longest to find, and hold for the same steps in any buckets."""
    known: dict[Step, Footprint] = {}
    return [dependencies(block, known) for block in program.all_blocks()]


def contiguate(program: Program, early: bool, graphs: Graphs) -> Program:
    """With `early`, every step that can runs before the next collectives; else only those needed.

    Either may take less memory: an early step may free its inputs, or its result may have to wait.
    """
    by_block = dict(zip(map(id, program.all_blocks()), graphs, strict=True))

    def reordered(block: Block) -> Iterator[Step]:
        before = by_block[id(block)]
        stages, batches = _stages(block, before, program.options)
        in_batches = {position for batch in batches for position in batch}
        if not early:
            starts = list(accumulate((batch[0] for batch in batches), max))
            needed = [len(batches)] * len(block)
            for at in reversed(range(len(block))):
                if at not in in_batches:
                    stages[at] = min(needed[at], max(stages[at], bisect(starts, at)))
                for earlier in before[at]:
                    needed[earlier] = min(needed[earlier], stages[at])
        turns = [2 * stage + (at in in_batches) for at, stage in enumerate(stages)]
        order = sorted(range(len(block)), key=turns.__getitem__)
        return map(block.__getitem__, order)

    return program.with_blocks(reordered)


def _stages(
    block: Block, before: list[list[int]], options: Options
) -> tuple[list[int], list[list[int]]]:
    """For each step, how many batches of collectives it must follow; and those batches."""
    classes = [merge_class(step, options) for step in block]
    after: list[list[int]] = [[] for _ in block]
    # The longest chain of collectives that starts at each step.
    chain = [0] * len(block)
    for position in reversed(range(len(block))):
        length = chain[position] = chain[position] + (classes[position] is not None)
        for earlier in before[position]:
            after[earlier].append(position)
            if chain[earlier] < length:
                chain[earlier] = length

    ready: list[int] = []
    held: dict[Hashable, list[int]] = {}
    # The held collectives, by bucket, longest chain and place. Those let go are dropped lazily.
    urgent: list[tuple[int, int, int]] = []
    let_go: set[int] = set()

    def release(position: int) -> None:
        step_class = classes[position]
        if step_class is None:
            ready.append(position)
        else:
            held.setdefault(step_class, []).append(position)
            heapq.heappush(urgent, (block[position].bucket, -chain[position], position))

    stages = [0] * len(block)
    batches: list[list[int]] = []
    waiting = [len(earlier) for earlier in before]
    for position, count in enumerate(waiting):
        if count == 0:
            release(position)
    while ready or held:
        stage = len(batches)
        if ready:
            batch = [ready.pop()]
        elif (chosen := heapq.heappop(urgent)[-1]) in let_go:
            continue
        else:
            batches.append(batch := sorted(held.pop(classes[chosen])))
            let_go.update(batch)
        for position in batch:
            stages[position] = stage
            for later in after[position]:
                waiting[later] -= 1
                if waiting[later] == 0:
                    release(later)
    return stages, batches
