"""The most memory that a role's tensors take at one time, each in its own dtype."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from replicasim._cost.timeline.contents import Content
from replicasim._cost.timeline.tasks import Task, Values
from replicasim._cost.timeline.waiting import Wait
from replicasim._support.arrays import Array


class MemorySplit(NamedTuple):
    """Bytes at the moment when their sum is largest."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    # What is free then, but lies in another stream's pool of the allocator.
    stranded: int = 0

    @property
    def total(self) -> int:
        """The live tensors."""
        return sum(self) - self.stranded

    @property
    def claimed(self) -> int:
        """What an allocator that wastes nothing within a pool would hold."""
        return sum(self)


def peak_memory(
    order: Sequence[Task | Wait], values: Values, own_pools: Iterable[Task] = ()
) -> MemorySplit:
    """A value is held from its first use to its last. A collective uses its own until the wait.

    The operands of the calls in `own_pools` come from a pool of the allocator's for each pattern.
    """
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, item in enumerate(order):
        for task in item.calls if isinstance(item, Wait) else (item,):
            for value in task.reads + task.writes:
                first.setdefault(value, position)
                last[value] = position
    pools = {v: call.step.op.traffic for call in own_pools for v in call.reads + call.writes}
    # Python's integers, since a program may be far larger than any memory.
    changes: defaultdict[Hashable, Array] = defaultdict(lambda: np.zeros(len(order) + 1, object))
    for value, start in first.items():
        if size := values.sizes[value]:
            pool = changes[(traffic := pools.get(value)) and traffic.pattern]
            pool[start] += size
            pool[last[value] + 1] -= size
    levels = [pool.cumsum() for pool in changes.values()]
    total = sum(levels, np.zeros(1, object))
    peak = int(total.argmax())
    held = values.lasting.copy()
    for value, start in first.items():
        if start <= peak <= last[value]:
            held[values.contents[value]] += values.sizes[value]
    stranded = sum(level.max() for level in levels) - total[peak]
    return MemorySplit._make([*(held[content] for content in Content), stranded])
