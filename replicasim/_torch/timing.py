"""Timing a rank for `--trace` and `--profile`: its waits for calls, and its work between them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replicasim._ir.op import Activity
from replicasim._reports.recording import EVENT_LIMIT, Place, Recording
from replicasim._runtime.comm.calls import Call
from replicasim._runtime.execute.recorder import Stopwatch, Timing
from replicasim._support.source import Source
from replicasim._support.words import number_list


class _Step(NamedTuple):
    place: Place
    # These are empty for the work between calls.
    members: tuple[int, ...] = ()
    nbytes: int = 0


class RankTiming(NamedTuple):
    steps: list[_Step]
    timing: Timing
    # How far the clock of the timing is ahead of the time of day.
    clock_offset: int


class Timer:
    """An observer of a rank. The whole script, from its first call on, counts as one run."""

    def __init__(self, ranks: int) -> None:
        self._watch = Stopwatch(EVENT_LIMIT // 4 // ranks - 1)
        self._spans: dict[_Step, int] = {}

    def issued(self, call: Call, results: object) -> None:
        if not self._spans:
            self._watch.start()
            self._compute_after(call.source)

    def waiting(self, call: Call) -> None:
        step = _Step(Place(call.kind, call.source), call.members, call.nbytes)
        self._watch.mark(self._span(step, Activity.COMMUNICATION))

    def resumed(self, call: Call) -> None:
        self._compute_after(call.source)

    def finish(self) -> RankTiming:
        offset = time.perf_counter_ns() - time.time_ns()
        return RankTiming(list(self._spans), self._watch.finish(None), offset)

    def _compute_after(self, source: Source) -> None:
        self._watch.mark(self._span(_Step(Place("compute", source)), Activity.COMPUTE))

    def _span(self, step: _Step, kind: Activity) -> int:
        if step not in self._spans:
            self._spans[step] = self._watch.add_span((len(self._spans), kind, True))
        return self._spans[step]


def record(recording: Recording, ranks: Sequence[RankTiming]) -> None:
    """Give the recording all ranks' timings, with their steps numbered alike."""
    steps: dict[_Step, int] = {}
    timings = []
    for own, timing, _ in ranks:
        numbers = np.array([steps.setdefault(step, len(steps)) for step in own], np.int64)
        totals, marks = timing.totals.copy(), timing.marks.copy()
        totals[:, 0], marks[:, 0] = numbers[totals[:, 0]], numbers[marks[:, 0]]
        timings.append(replace(timing, totals=totals, marks=marks))
    if steps:
        details = [
            {"replicas": number_list(s.members), "bytes": s.nbytes} if s.members else {}
            for s in steps
        ]
        offsets = [rank.clock_offset for rank in ranks]
        recording.add_script([step.place for step in steps], details, timings, offsets)
