"""The timings that the host keeps: totals over all runs, and the first and latest runs in full."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from replicasim._ir.grouping import Grouping
from replicasim._ir.op import Activity
from replicasim._program.program import Program, Step, groupings_in, walk
from replicasim._reports.schedule import Json, describe_steps
from replicasim._runtime.execute.recorder import Sink, Timing
from replicasim._support.arrays import Array
from replicasim._support.source import Source
from replicasim._support.words import role_name

# The most events that a trace keeps, over all replicas. One run may have a quarter of them.
EVENT_LIMIT = 200_000


class Place(NamedTuple):
    op: str
    source: Source
    # The op and line of each step that a fused step stands for.
    members: tuple[tuple[str, Source], ...] = ()


def _place(step: Step) -> Place:
    members = () if step.op.over else step.merged
    return Place(step.op.label, step.source, tuple((s.op.label, s.source) for s in members))


class Totals:
    """The summed timings of all runs that have the same number of replicas."""

    def __init__(self, replicas: int) -> None:
        self.runs = 0
        self.groupings: set[Grouping] = set()
        # Each role's name and members.
        self.roles: dict[str, tuple[int, ...]] = {}
        self.places: dict[Place, int] = {}
        # By replica, place and kind; and by place, summed over the replicas.
        self.nanoseconds: Array = np.zeros((replicas, 0, len(Activity)), np.int64)
        self.calls: Array = np.zeros(0, np.int64)

    def admit(self, program: Program) -> Array:
        """Make room for a program, and return the place of each of its steps."""
        self.groupings.update(groupings_in(program.run))
        self.roles.update((role_name(n, r.members), r.members) for n, r in enumerate(program.roles))
        return self.admit_places([_place(step) for step in walk(program.steps)])

    def admit_places(self, places: Sequence[Place]) -> Array:
        indices = [self.places.setdefault(place, len(self.places)) for place in places]
        new = len(self.places) - len(self.calls)
        self.nanoseconds = np.pad(self.nanoseconds, [(0, 0), (0, new), (0, 0)])
        self.calls = np.pad(self.calls, (0, new))
        return np.array(indices, np.intp)

    def add(self, places: Array, timings: Sequence[Timing]) -> None:
        self.runs += 1
        for own, timing in zip(self.nanoseconds, timings, strict=True):
            steps, kinds, begins, spent, visits = timing.totals.T
            np.add.at(own, (places[steps], kinds), spent)
            np.add.at(self.calls, places[steps], visits * begins)


@dataclass(eq=False)
class SessionRecord:
    number: int
    # For each step in `walk` order: its entry in the schedule, its grouping and its place.
    steps: list[Json]
    groupings: list[Grouping | None]
    places: Array
    # The role of each replica, if there are roles.
    roles: dict[int, int]
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Run:
    """One block's run on all replicas."""

    session: SessionRecord
    block: str
    number: int
    timings: Sequence[Timing]
    clock_offsets: Sequence[int]

    @property
    def events(self) -> int:
        return sum(1 + len(timing.marks) for timing in self.timings)


class Recording:
    """The runtime's listener. With a `limit` of 0 it keeps only the totals."""

    def __init__(self, limit: int = EVENT_LIMIT) -> None:
        self.limit = limit
        self.totals: dict[int, Totals] = {}
        self.first: list[Run] = []
        self.latest = deque[Run]()
        self.events_seen = self.events_kept = 0
        # Sessions may run on several threads.
        self.lock = threading.RLock()
        self._first_is_full = False
        self._sessions: dict[int, SessionRecord] = {}
        self._session_count = 0

    def mark_limit(self, program: Program) -> int:
        return max(0, self.limit // 4 // program.replicas - 1)

    def opened(self, program: Program, clock_offsets: Sequence[int]) -> Sink:
        with self.lock:
            # A session that is entered again loads the same program, and keeps its record.
            if id(program) not in self._sessions:
                self._sessions[id(program)] = self._new_session(program)
                weakref.finalize(program, self._sessions.pop, id(program))
            return partial(self._add, self._sessions[id(program)], clock_offsets)

    def add_script(
        self,
        places: Sequence[Place],
        details: Sequence[Json],
        timings: Sequence[Timing],
        clock_offsets: Sequence[int],
    ) -> None:
        """Add one run that has no program. Only steps that communicate have details."""
        self._session_count += 1
        totals = self.totals.setdefault(len(timings), Totals(len(timings)))
        totals.groupings.add(Grouping.strided(len(timings)))
        steps = [
            {"op": op, **source._asdict(), "depth": 0, "outputs": [], "grouping": own, "own": own}
            for (op, source, _), own in zip(places, details, strict=True)
        ]
        indices = totals.admit_places(places)
        session = SessionRecord(self._session_count, steps, [None] * len(steps), indices, {})
        self._add(session, clock_offsets, "run", timings)

    def _new_session(self, program: Program) -> SessionRecord:
        self._session_count += 1
        totals = self.totals.setdefault(program.replicas, Totals(program.replicas))
        return SessionRecord(
            self._session_count,
            list(describe_steps(program.steps, {})) if self.limit else [],
            [step.op.over for step in walk(program.steps)],
            totals.admit(program),
            {r: number for number, role in enumerate(program.roles) for r in role.members},
        )

    def _add(
        self, session: SessionRecord, offsets: Sequence[int], block: str, timings: Sequence[Timing]
    ) -> None:
        with self.lock:
            session.counts[block] += 1
            if block == "run":
                self.totals[len(timings)].add(session.places, timings)
            if self.limit:
                self._keep(Run(session, block, session.counts[block], timings, offsets))

    def _keep(self, run: Run) -> None:
        self._first_is_full |= self.events_kept >= self.limit // 4
        (self.latest if self._first_is_full else self.first).append(run)
        self.events_seen += run.events + sum(timing.dropped for timing in run.timings)
        self.events_kept += run.events
        while self.events_kept > self.limit and self.latest:
            self.events_kept -= self.latest.popleft().events
