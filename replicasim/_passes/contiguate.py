"""Reorder steps so that collectives which could merge become neighbours.

Testing collectives pair by pair is quadratic, and sets that are each independent can form a cycle
together. List scheduling has neither fault: it runs whatever else is ready first, and lets
collectives go only when nothing else can.
"""

import heapq
from collections.abc import Hashable, Iterator

from replicasim._analysis.dependencies import Footprint, dependencies
from replicasim._passes.merge import merge_class
from replicasim._program.options import Options
from replicasim._program.program import Block, Program, Step


def contiguate(program: Program) -> Program:
    known: dict[Step, Footprint] = {}

    def reordered(block: Block) -> Iterator[Step]:
        order = _order(block, dependencies(block, known), program.options)
        return (block[position].with_blocks(reordered) for position in order)

    return program.with_blocks(reordered)


def _order(block: Block, before: list[set[int]], options: Options) -> Iterator[int]:
    classes = [merge_class(step, options) for step in block]
    after: list[list[int]] = [[] for _ in block]
    # The longest chain of collectives that starts at each step.
    chain = [0] * len(block)
    for position in reversed(range(len(block))):
        ahead = max((chain[later] for later in after[position]), default=0)
        chain[position] = ahead + (classes[position] is not None)
        for earlier in before[position]:
            after[earlier].append(position)

    ready: list[int] = []
    held: dict[Hashable, list[int]] = {}
    # The held collectives, longest chain first, then earliest. Those let go are dropped lazily.
    urgent: list[tuple[int, int]] = []
    let_go: set[int] = set()

    def release(position: int) -> None:
        step_class = classes[position]
        if step_class is None:
            heapq.heappush(ready, position)
        else:
            held.setdefault(step_class, []).append(position)
            heapq.heappush(urgent, (-chain[position], position))

    waiting = [len(earlier) for earlier in before]
    for position, count in enumerate(waiting):
        if count == 0:
            release(position)
    while ready or held:
        if ready:
            batch = [heapq.heappop(ready)]
        else:
            _, chosen = heapq.heappop(urgent)
            batch = [] if chosen in let_go else sorted(held.pop(classes[chosen]))
            let_go.update(batch)
        for position in batch:
            yield position
            for later in after[position]:
                waiting[later] -= 1
                if waiting[later] == 0:
                    release(later)
