"""Timing a replica's steps, by calls instrumented in between its bound ones.

A timing rides on the reply to its run. So the host has every run that ended, whatever then
becomes of the script or the ranks.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import Protocol

import numpy as np

from replicasim._program.program import Program, walk
from replicasim._runtime.execute.executor import BoundBlock
from replicasim._support.arrays import Array

# A span is a step's neighbouring calls of one kind. Its row holds the step's position in
# `walk(program.steps)`, the kind, and whether the step begins with it.
Span = tuple[int, int, bool]


@dataclass(frozen=True)
class Timing:
    """One run of a block on one replica, in nanoseconds on that replica's clock."""

    start: int
    end: int
    # A row for each span that ran: the span, its time in all, and how often it ran.
    totals: Array
    # A row for each time that a span began: the span, and when. It lasts until the next begins.
    marks: Array
    # How many marks are left out, from the middle of those above.
    dropped: int
    failure: str | None


# Takes a block's name and each replica's timing of it.
Sink = Callable[[str, Sequence[Timing]], None]


class Listener(Protocol):
    def mark_limit(self, program: Program) -> int:
        """The most marks that one replica is to keep of one run."""

    def opened(self, program: Program, clock_offsets: Sequence[int]) -> Sink:
        """Replicas now hold this program. Their clocks are ahead of this process's by so much."""


class Stopwatch:
    """Charges the time from each mark to the next to that mark's span."""

    def __init__(self, mark_limit: int) -> None:
        self._spans: list[Span] = []
        self._half = mark_limit // 2
        self.start()

    def add_span(self, span: Span) -> int:
        self._spans.append(span)
        return len(self._spans) - 1

    def start(self) -> None:
        self._spent, self._visits = defaultdict[int, int](int), defaultdict[int, int](int)
        self._first: list[tuple[int, int]] = []
        self._latest = deque[tuple[int, int]](maxlen=self._half)
        self._span = -1
        self._start = self._since = perf_counter_ns()

    def finish(self, failure: str | None) -> Timing:
        end, spans = perf_counter_ns(), self._spans
        self._spent[self._span] += end - self._since
        totals = [(*spans[p], self._spent[p], visits) for p, visits in self._visits.items()]
        marks = [(*spans[p], time) for p, time in (*self._first, *self._latest)]
        return Timing(
            self._start,
            end,
            np.array(totals, np.int64).reshape(-1, 5),
            np.array(marks, np.int64).reshape(-1, 4),
            sum(self._visits.values()) - len(marks),
            failure,
        )

    def mark(self, span: int) -> None:
        now = perf_counter_ns()
        self._spent[self._span] += now - self._since
        self._visits[span] += 1
        self._span, self._since = span, now
        (self._first if len(self._first) < self._half else self._latest).append((span, now))


class Recorder(Stopwatch):
    def __init__(self, program: Program, mark_limit: int) -> None:
        self._positions = {step: position for position, step in enumerate(walk(program.steps))}
        super().__init__(mark_limit)

    def instrumented(self, block: BoundBlock) -> BoundBlock:
        """The block with a mark before each span. A failure skips marks, as it does kernels."""
        instrumented, previous = BoundBlock(), None
        calls = zip(block.steps, block.calls, block.collectives, block.activities, strict=True)
        for step, call, collective, kind in calls:
            if (step, kind) != previous:
                begins = previous is None or previous[0] is not step
                span = self.add_span((self._positions[step], kind, begins))
                instrumented.add(step, partial(self.mark, span), kind)
            instrumented.add(step, collective or call, kind)
            previous = step, kind
        return instrumented


def clock_offset(read_clock: Callable[[], int], rounds: int = 5) -> int:
    """How far another process's clock is ahead of this one's, to within half a round trip."""
    bounds = []
    for _ in range(rounds):
        asked, theirs, answered = perf_counter_ns(), read_clock(), perf_counter_ns()
        bounds.append((theirs - answered, theirs - asked))
    least, most = max(low for low, _ in bounds), min(high for _, high in bounds)
    # Processes on one machine share their clock, and an estimate could only be worse.
    return 0 if least <= 0 <= most else (least + most) // 2
