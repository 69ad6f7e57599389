"""The order in which a role starts its tasks, and the places at which it waits for collectives.

Compute runs on one stream, and the collectives of each grouping in order on another. Three rules
let them overlap, and keep the memory that this takes within bounds:

- A collective starts as soon as its input is final, and takes along the casts that feed it.
- One that needs more memory than it frees, as a gather does, starts no sooner than the last such
  result is first used. So the next layer's weights arrive while this layer computes.
- Light work on a collective's result is put off, until a product needs it or the next collective
  of that kind starts. So a layer's gradients are summed while the next layer computes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from replicasim._cost.timeline.calls import Calls
from replicasim._cost.timeline.hoisting import hoisted
from replicasim._cost.timeline.tasks import Kind, Task
from replicasim._cost.timeline.waiting import Wait, Waiting
from replicasim._program.program import Step


def ordered(tasks: Sequence[Task], calls: Calls) -> list[Task | Wait]:
    # Nothing crosses into the middle trips of these loops, or out of them.
    sealed = {t.step for t in tasks if t.kind is Kind.MIDDLE and t.is_whole_loop}
    expected = list(_middle_trips(tasks))
    while True:
        order = Waiting(calls, sealed).place(hoisted(tasks, calls, sealed))
        found = _middle_trips(task for task in order if isinstance(task, Task))
        # The trip that stands for many must do the work of exactly one.
        uneven = {ours[0] for ours, theirs in zip(found, expected, strict=True) if ours != theirs}
        if not uneven:
            return order
        assert not uneven <= sealed
        sealed |= uneven


def _middle_trips(tasks: Iterable[Task]) -> Iterator[tuple[Step, Counter[Step]]]:
    """Each loop, and the steps that its middle trip runs."""
    open_loops: list[list[Step]] = [[]]
    for task in tasks:
        if task.kind is Kind.MIDDLE:
            open_loops.append([])
        elif task.kind is Kind.LAST:
            yield task.step, Counter(open_loops.pop())
        else:
            open_loops[-1].append(task.step)
