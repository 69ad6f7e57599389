"""Play the scripts of all cohorts against each other, each with a clock of its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from replicasim._analysis.rendezvous import Channel, Clocks, Post, Process, Repeated, meetings
from replicasim._cost.timeline.script import COMPUTE, START, WAIT, Stretch
from replicasim._cost.timeline.tariff import Tariff

# Places in a device's tally. Then come each stream's exposed seconds, and each one's in all.
_COMPUTE, _BUBBLE, _AT_PEAK, _SENT, _STREAMS = range(5)
# Two stretches are the same if their times differ by less than this share of their length. Clocks
# that drift apart only slowly would take long to settle, so it doubles after so many meetings.
_TOLERANCE, _PATIENCE = 1e-9, 10_000
_ROUNDING = 1e-13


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

    def __init__(self, script: Sequence[Post | Repeated], tariff: Tariff, records: bool) -> None:
        super().__init__(script)
        self._tariff, streams = tariff, len(tariff.catalogue.streams.entries)
        self.now = 0.0
        # When it is ready for the call that it has come to, and when the others in that call are.
        self.ready = self.met = 0.0
        # For each stream, the start, end and number of each call that has not been seen to end.
        self.streams: list[deque[tuple[float, float, int]]] = [deque() for _ in range(streams)]
        self._queued = 0
        self.tally = [0.0] * (_STREAMS + 2 * streams)
        self.spans: list[Span] | None = [] if records else None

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
            calls = () if stretch.stream is None else self.streams[stretch.stream]
            self.ready = max(self.now, calls[-1][1]) if calls else self.now
            self.met = max(self.met, self.now)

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


class _Reading(NamedTuple):
    now: float
    # Its other times, and the calls that are still running, in any stream.
    marks: tuple[float, float]
    calls: list[list[tuple[float, float, int]]]
    tally: list[float]


def _read(device: Device) -> _Reading:
    now = device.now
    calls = [[call for call in stream if call[1] > now] for stream in device.streams]
    return _Reading(now, (device.ready, max(now, device.met)), calls, device.tally.copy())


class _DeviceClocks(Clocks):
    """A stretch repeats if it left every device as it found it, but later."""

    def __init__(self, devices: Sequence[Device], spans_wanted: int) -> None:
        self._devices, self._spans_wanted = devices, spans_wanted
        self.meetings = 0
        # For each channel, which of all the meetings was its last, and who met.
        self.last_met: dict[Channel, tuple[int, list[Device]]] = {}

    def read(self) -> tuple[int, list[_Reading]]:
        return self.meetings, list(map(_read, self._devices))

    def repeat(self, reading: tuple[int, list[_Reading]], most: int) -> int:
        if sum(len(device.spans or ()) for device in self._devices) < self._spans_wanted:
            return 0
        since, readings = reading
        tolerance = _TOLERANCE * 2 ** min(self.meetings / _PATIENCE, 64)
        before = dict(zip(self._devices, readings, strict=True))
        lengths = {device: device.now - then.now for device, then in before.items()}
        slack = {d: tolerance * length + _ROUNDING * d.now for d, length in lengths.items()}
        for meeting, (first, *others) in self.last_met.values():
            # Devices that meet cannot keep different paces for long.
            if meeting > since and any(abs(lengths[d] - lengths[first]) > slack[d] for d in others):
                return 0
        for device, then in before.items():
            if not (most := _repeats(then, _read(device), slack[device], most)):
                return 0
        for device, then in before.items():
            _skip(device, then, most)
        return most


def _repeats(then: _Reading, now: _Reading, slack: float, most: int) -> int:
    """How often, up to `most`, a device would do again what it did between two readings."""
    length = now.now - then.now
    if list(map(len, then.calls)) != list(map(len, now.calls)):
        return 0
    moved = list(zip(then.marks, now.marks, strict=True))
    for old_calls, new_calls in zip(then.calls, now.calls, strict=True):
        for old, new in zip(old_calls, new_calls, strict=True):
            if old != new:
                moved.append((old[1], new[1]))
            elif length:
                # A long call from before the stretch runs on, and things change at its edges.
                edge = new[0] if new[0] > then.now else new[1]
                most = max(0, min(most, int((edge - now.now) / length)))
    return most * all(abs(new - old - length) <= slack for old, new in moved)


def _skip(device: Device, then: _Reading, times: int) -> None:
    now, shift = device.now, times * (device.now - then.now)
    device.now, device.ready, device.met = now + shift, device.ready + shift, device.met + shift
    for calls, old in zip(device.streams, map(set, then.calls), strict=True):
        for place, (start, end, call) in enumerate(list(calls)):
            if calls[place] not in old:
                calls[place] = start + shift, end + shift, call
    device.tally = [
        new + times * (new - old) for old, new in zip(then.tally, device.tally, strict=True)
    ]
    if device.spans is not None and shift:
        device.spans.append(Span(Doing.REPEAT, now, device.now, times))


def play(scripts: Sequence[Sequence[Post | Repeated]], tariff: Tariff, spans: int) -> list[Device]:
    """The devices at the end of a run. No repeat is skipped until they have recorded `spans`."""
    devices = [Device(script, tariff, records=spans > 0) for script in scripts]
    clocks = _DeviceClocks(devices, spans)
    for channel in meetings(devices, clocks):
        clocks.meetings += 1
        if channel.parties > 1:
            parties = [party for party in channel.waiting if isinstance(party, Device)]
            clocks.last_met[channel] = clocks.meetings, parties
            time = max(party.ready for party in parties)
            for party in parties:
                party.met = max(party.met, time)
    assert not any(device.post for device in devices), "The compiler refuses calls that deadlock."
    end = max(device.now for device in devices)
    for device in devices:
        device.idle_until(end)
    return devices
