"""Wait for each collective as late as the work on its result, and its memory, allow."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from replicasim._cost.timeline.calls import Calls
from replicasim._cost.timeline.tasks import FIXED, MARKS, Kind, Task
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Step

# Each product looks through the tasks that were put off, so there must not be many.
_MOST_PUT_OFF = 256
_MOST_QUEUED = 1024
_COMPUTE = (Kind.LIGHT, Kind.PRODUCT)


class Wait(NamedTuple):
    """Compute stops until these calls have ended, and only `later` ones on their stream may run."""

    grouping: Grouping
    calls: Sequence[Task]
    later: int


class Waiting:
    """Starts tasks in turn, puts off those that need not wait yet, and places the waits."""

    def __init__(self, calls: Calls, sealed: Set[Step]) -> None:
        self._calls, self._sealed = calls, sealed
        self._order: list[Task | Wait] = []
        self._streams: defaultdict[Grouping, deque[Task]] = defaultdict(deque)
        # The calls that may still be running, each with the number of products before its start.
        self._running: dict[Task, int] = {}
        self._products = 0
        self._last_trip: dict[Step, Task] = {}
        self._in_use = _Hazards()
        self._put_off: dict[Task, int] = {}
        self._reserved = _Hazards()
        self._marks, self._has_waited = 0, False

    def place(self, tasks: Iterable[Task]) -> list[Task | Wait]:
        in_use, reserved = self._in_use.values, self._reserved.values
        for task in tasks:
            if (
                task.kind in _COMPUTE
                and in_use.isdisjoint(task.uses)
                and reserved.isdisjoint(task.uses)
            ):
                self._order.append(task)
                self._products += task.kind is Kind.PRODUCT
                continue
            if task.kind in MARKS or task.kind in FIXED:
                self._pass_mark(task)
            elif self._can_be_put_off(task):
                self._put_off[task] = self._marks
                self._reserved.add(task)
            else:
                if task.kind is Kind.CALL:
                    self._make_room(task)
                self._catch_up(self._reserved.against(task))
                if self._has_waited:
                    self._release()
                self._start(task)
        self._finish_all()
        return self._order

    def _release(self) -> None:
        """Start what was put off for calls that have ended since."""
        self._has_waited, blocked = False, _Hazards()
        for task in list(self._put_off):
            if task not in self._put_off:
                continue
            if blocked.against(task) or self._in_use.against(task):
                blocked.add(task)
                continue
            if task.kind is Kind.CALL:
                self._make_room(task)
            if task in self._put_off:
                self._resume(task)

    def _pass_mark(self, mark: Task) -> None:
        is_edge = mark.step in self._sealed and mark.kind in (Kind.MIDDLE, Kind.LAST)
        if is_edge or mark.kind in FIXED:
            self._finish_all()
        else:
            # Work is put off by one trip at most.
            self._catch_up([t for t, marks in self._put_off.items() if marks < self._marks])
        self._marks += 1
        self._order.append(mark)

    def _finish_all(self) -> None:
        self._catch_up(list(self._put_off))
        self._wait_for(list(self._running))

    def _can_be_put_off(self, task: Task) -> bool:
        if task.kind is Kind.PRODUCT or task.step in self._calls.shared:
            return False
        if len(self._put_off) >= _MOST_PUT_OFF:
            self._catch_up(list(self._put_off))
        if task.kind is Kind.CALL and not self._calls.overlaps(task):
            return False
        awaited = self._in_use.against(task)
        is_blocked = awaited or self._reserved.against(task)
        return bool(is_blocked) and all(map(self._calls.moves_work, awaited))

    def _make_room(self, call: Task) -> None:
        """End the earlier calls of this kind that hold memory, if they have had time to run."""
        kind = call.step.op.traffic
        assert call.step.grouping
        earlier = [
            other
            for other in self._streams[call.step.grouping]
            if self._running[other] < self._products and other.step.op.traffic == kind
        ]
        if followers := {task for other in earlier for task in self._reserved.against(other)}:
            self._catch_up(_with_dependents(self._put_off, followers))
        self._wait_for(list(filter(self._calls.holds_input, earlier)))

    def _catch_up(self, tasks: Iterable[Task]) -> None:
        """Start these tasks that were put off, after those on which they depend."""
        if wanted := set(tasks):
            for task in _with_dependents(reversed(self._put_off), wanted)[::-1]:
                self._resume(task)

    def _resume(self, task: Task) -> None:
        del self._put_off[task]
        self._reserved.remove(task)
        self._start(task)

    def _start(self, task: Task) -> None:
        if self._running:
            self._wait_for(self._in_use.against(task))
        if grouping := task.kind is Kind.CALL and task.step.grouping:
            # A loop cannot run ahead of its own collectives, and a stream holds only so many.
            stream = self._streams[grouping]
            self._wait_for([self._last_trip.get(task.step, task)])
            self._wait_for([stream[0]] if len(stream) >= _MOST_QUEUED else [])
            self._last_trip[task.step] = task
        self._order.append(task)
        self._products += task.kind is Kind.PRODUCT
        if grouping:
            self._streams[grouping].append(task)
            self._running[task] = self._products
            self._in_use.add(task)
            if not self._calls.overlaps(task):
                self._wait_for([task])

    def _wait_for(self, calls: Sequence[Task]) -> None:
        for call in reversed(calls):
            if call in self._running:
                assert call.step.grouping
                stream, ended = self._streams[call.step.grouping], []
                while call in self._running:
                    ended.append(first := stream.popleft())
                    del self._running[first]
                    self._in_use.remove(first)
                self._order.append(Wait(call.step.grouping, ended, len(stream)))
                self._has_waited = True


def _with_dependents(tasks: Iterable[Task], wanted: Set[Task]) -> list[Task]:
    """Those that are wanted, and those after them that must keep their order with one."""
    found, seen = [], _Hazards()
    for task in tasks:
        if task in wanted or seen.against(task):
            seen.add(task)
            found.append(task)
    return found


class _Hazards:
    """A set of tasks, which can tell those that must keep their order with another."""

    def __init__(self) -> None:
        # For each value, the tasks that use it, and whether each writes it.
        self._users: dict[int, dict[Task, bool]] = {}
        self.values = self._users.keys()

    def add(self, task: Task) -> None:
        for value in task.uses:
            self._users.setdefault(value, {})[task] = value in task.writes

    def remove(self, task: Task) -> None:
        for value in task.uses:
            del (users := self._users[value])[task]
            if not users:
                del self._users[value]

    def against(self, task: Task) -> list[Task]:
        found: list[Task] = []
        for value in task.uses:
            if users := self._users.get(value):
                found += users if value in task.writes else filter(users.get, users)
        return found
