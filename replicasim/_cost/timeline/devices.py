"""One cohort's clock and streams, as it follows its script."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from replicasim._analysis.rendezvous import Channel, Post, Process, Repeated
from replicasim._cost.timeline.script import COMPUTE, START, WAIT, Stretch
from replicasim._cost.timeline.tariff import Tariff

# Places in a device's tally. Then come each stream's exposed seconds, and each one's in all.
_COMPUTE, _BUBBLE, _AT_PEAK, _SENT, _STREAMS = range(5)


class Doing(Enum):
    COMPUTE = "compute"
    BRANCH = "branch"
    CALL = "collective"
    # Compute has stopped: for a collective that is running, or for another role.
    EXPOSED = "exposed"
    BUBBLE = "bubble"
    # More of what came just before, which was not recorded.
    REPEAT = "repeat"


class Span(NamedTuple):
    doing: Doing
    start: float
    end: float
    # Its number in the catalogue: a segment's, a branch's or a call's. Or the number of repeats.
    number: int = 0


class Device(Process):
    """One cohort. `now` is the time that its compute has reached."""

    def __init__(self, script: Sequence[Post | Repeated], tariff: Tariff, spans: int) -> None:
        super().__init__(script)
        self._tariff, streams = tariff, len(tariff.catalogue.streams.entries)
        self.now = 0.0
        # When it is ready for the call that it has come to, and when the others in that call are.
        self.ready = self.met = 0.0
        # For each stream, the start, end and number of each call that has not been seen to end.
        self.streams: list[deque[tuple[float, float, int]]] = [deque() for _ in range(streams)]
        self._queued = 0
        self._totals = _STREAMS + 2 * streams
        # Its totals, and then the totals and time at the start of each trip to be multiplied.
        self.tally = [0.0] * self._totals
        self._spans_wanted = spans
        self.spans: list[Span] | None = [] if spans else None

    @property
    def totals(self) -> tuple[float, float, float, float]:
        """Compute, bubble, the time of its flops at the peak, and the bytes sent."""
        tally = self.tally
        return tally[_COMPUTE], tally[_BUBBLE], tally[_AT_PEAK], tally[_SENT]

    @property
    def communication(self) -> list[tuple[float, float]]:
        """For each stream, the seconds for which it held up compute, and those that it ran."""
        return list(zip(self.tally[_STREAMS::2], self.tally[_STREAMS + 1 :: 2], strict=True))

    def advance(self) -> Iterator[Channel]:
        yield from super().advance()
        if isinstance(stretch := self.post, Stretch):
            for code, number, stream in stretch.instructions:
                if code == COMPUTE:
                    self._compute(number)
                elif code == START:
                    self._start(number, stream)
                elif code == WAIT:
                    self._wait(number, stream)
                else:
                    self._branch(number)
            if stretch.closes:
                self._end_trip()
            if stretch.opens or (stretch.closes and self.frames[-1].left):
                self.tally += [*self.tally[: self._totals], self.now]
            calls = () if stretch.stream is None else self.streams[stretch.stream]
            self.ready = max(self.now, calls[-1][1]) if calls else self.now
            self.met = max(self.met, self.now)

    def _end_trip(self) -> None:
        """The loop's other trips take what this one took."""
        *before, start = self.tally[-self._totals - 1 :]
        del self.tally[-self._totals - 1 :]
        if len(self.spans or ()) >= self._spans_wanted or self.now == start:
            times, self.frames[-1].left = self.frames[-1].left, 0
            for place, old in enumerate(before):
                self.tally[place] += times * (self.tally[place] - old)
            self._spend(Doing.REPEAT, self.now + times * (self.now - start), times)

    def _compute(self, segment: int) -> None:
        seconds, at_peak = self._tariff.segments[segment]
        now = self.now
        if self._queued:
            until, beside = now + seconds, 0.0
            for calls in self.streams:
                while calls and calls[0][1] <= now:
                    calls.popleft()
                    self._queued -= 1
                for start, end, _ in calls:
                    if start >= until:
                        break
                    beside += min(end, until) - max(start, now)
            seconds += self._tariff.slowdown * min(beside, seconds)
        self.tally[_COMPUTE] += seconds
        self.tally[_AT_PEAK] += at_peak
        self._spend(Doing.COMPUTE, now + seconds, segment)

    def _start(self, call: int, stream: int) -> None:
        seconds, sent = self._tariff.calls[call]
        calls = self.streams[stream]
        start = max(self.now, self.met, calls[-1][1] if calls else 0)
        calls.append((start, start + seconds, call))
        self._queued += 1
        self.met = 0
        self.tally[_STREAMS + 2 * stream + 1] += seconds
        self.tally[_SENT] += sent
        if self.spans is not None:
            self.spans.append(Span(Doing.CALL, start, start + seconds, call))

    def _wait(self, later: int, stream: int) -> None:
        calls = self.streams[stream]
        while len(calls) > later:
            start, end, call = calls.popleft()
            self._queued -= 1
            if end > self.now:
                self.idle_until(start)
                self.tally[_STREAMS + 2 * stream] += end - self.now
                self._spend(Doing.EXPOSED, end, call)

    def _branch(self, branch: int) -> None:
        self.idle_until(self.met)
        price, tally = self._tariff.branches[branch], self.tally
        tally[_COMPUTE] += price.compute
        tally[_AT_PEAK] += price.at_peak
        tally[_SENT] += price.sent
        for place in range(2 * len(price.communication)):
            tally[_STREAMS + place] += price.communication[place // 2]
        self._spend(Doing.BRANCH, self.now + price.seconds, branch)

    def idle_until(self, time: float) -> None:
        if time > self.now:
            self.tally[_BUBBLE] += time - self.now
            self._spend(Doing.BUBBLE, time)

    def _spend(self, doing: Doing, until: float, number: int = 0) -> None:
        if self.spans is not None and until > self.now:
            self.spans.append(Span(doing, self.now, until, number))
        self.now = until
