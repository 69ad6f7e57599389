"""Play the scripts of all cohorts against each other, and skip what only repeats."""

from collections.abc import Sequence
from typing import NamedTuple

from replicasim._analysis.rendezvous import Channel, Clocks, Post, Repeated, meetings
from replicasim._cost.timeline.devices import Device, Doing, Span
from replicasim._cost.timeline.tariff import Tariff

# Two stretches are the same if their times differ by less than this share of their length. Clocks
# that drift apart only slowly would take long to settle, so it doubles after so many meetings.
_TOLERANCE, _PATIENCE = 1e-9, 10_000
_ROUNDING = 1e-13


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
    devices = [Device(script, tariff, -(-spans // len(scripts))) for script in scripts]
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
