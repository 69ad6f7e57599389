"""Start each collective as early as its inputs and its memory allow."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence, Set

from replicasim._cost.timeline.calls import Calls
from replicasim._cost.timeline.tasks import FIXED, MARKS, Kind, Task
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Step


def hoisted(tasks: Sequence[Task], calls: Calls, sealed: Set[Step]) -> list[Task]:
    """The tasks, with each collective and its feeders as early as the rules allow."""
    written = {task: position for position, task in enumerate(tasks)}
    # A task with place `p` goes after the one written at `p`, and after others moved there before.
    places = dict(written)
    floor = -1
    marks: dict[Step, int] = {}
    # The place of the last call that must be followed: of each grouping, and among other roles.
    latest: dict[Hashable, int] = {}
    gathers: dict[Grouping | None, Task] = {}
    writers: dict[int, Task] = {}
    readers: defaultdict[int, list[Task]] = defaultdict(list)
    follows: dict[Task, list[Task]] = {}

    def first_use(call: Task, before: int) -> int:
        """The place just ahead of the first task that waits for a call."""
        for users in (calls.users[value] for value in call.writes):
            following = bisect_right(users, written[call], key=written.__getitem__)
            if following < len(users):
                before = min(before, written[users[following]])
        return before - 1

    for position, task in enumerate(tasks):
        if task.kind in MARKS:
            is_barrier = task.step in sealed and task.kind in (Kind.MIDDLE, Kind.LAST)
            if is_barrier or task.kind is not Kind.FIRST:
                floor = max(floor, position if is_barrier else marks[task.step])
            marks[task.step] = position
            continue
        if task.kind in FIXED:
            floor = position
        before = follows[task] = [writers[v] for v in task.uses if v in writers]
        for value in task.writes:
            before += readers.pop(value, ())
            writers[value] = task
        for value in task.reads:
            readers[value].append(task)
        if task.kind is not Kind.CALL:
            continue

        grouping = task.step.grouping
        queues: list[Hashable] = [grouping, *["shared"] * (task.step in calls.shared)]
        if calls.moves_work(task):
            job = {task, *(t for t in calls.feeders(task) if written[t] > floor)}
            earliest = [floor, *(latest.get(q, -1) for q in queues[calls.moves_weights(task) :])]
            for other in {other for member in job for other in follows[member]} - job:
                is_call = other.kind is Kind.CALL
                earliest.append(first_use(other, position) + 1 if is_call else places[other])
            if (growth := calls.growth(job)) > 0:
                if not calls.freedom.prefetch:
                    earliest.append(position)
                elif grouping in gathers:
                    earliest.append(first_use(gathers[grouping], position))
                gathers[grouping] = task
                if max(earliest) < position - 1:
                    taken = sum(calls.growth({member}) for member in job if member is not task)
                    calls.prefetched[grouping] = max(
                        calls.prefetched[grouping], growth + max(taken, 0)
                    )
            for member in job:
                places[member] = min(places[member], max(earliest))
        for queue in queues:
            latest[queue] = max(latest.get(queue, -1), places[task])
    return sorted(tasks, key=places.__getitem__)
