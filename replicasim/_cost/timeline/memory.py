"""The most memory that a role's tensors take at one time, each in its own dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replicasim._cost.timeline.contents import Content
from replicasim._cost.timeline.tasks import Task, Values
from replicasim._cost.timeline.waiting import Wait


class MemorySplit(NamedTuple):
    """Bytes at the moment when their sum is largest."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


def peak_memory(order: Sequence[Task | Wait], values: Values) -> MemorySplit:
    """A value is held from its first use to its last. A collective uses its own until the wait."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, item in enumerate(order):
        for task in item.calls if isinstance(item, Wait) else (item,):
            for value in task.reads + task.writes:
                first.setdefault(value, position)
                last[value] = position
    # Python's integers, since a program may be far larger than any memory.
    changes = np.zeros(len(order) + 1, object)
    for value, start in first.items():
        if size := values.sizes[value]:
            changes[start] += size
            changes[last[value] + 1] -= size
    peak = int(changes.cumsum().argmax())
    held = values.lasting.copy()
    for value, start in first.items():
        if start <= peak <= last[value]:
            held[values.contents[value]] += values.sizes[value]
    return MemorySplit(*(held[content] for content in Content))
