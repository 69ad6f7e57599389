"""Play processes' blocking calls against each other, to see which meet and whether all end.

The outcome does not depend on who goes first. When the processes come back to where they were,
only further on in their loops, that stretch is skipped as often as the loops allow. So the time
taken does not grow with the loop counts.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Channel:
    """Calls on a channel meet in order: the first of each party, then the second, and so on."""

    parties: int
    waiting: dict[Process, Post] = field(default_factory=dict)


@dataclass(eq=False)
class Post:
    """A call that waits on all its channels at once, and ends when each has met."""

    channels: Sequence[Channel]


@dataclass(eq=False)
class Repeated:
    """A loop, with a count above zero and a body that is not empty."""

    count: int
    body: Sequence[Post | Repeated]


@dataclass(eq=False)
class _Frame:
    """One pass through a loop."""

    body: Sequence[Post | Repeated]
    # The iterations after this one.
    left: int
    next: int = 0


class Process:
    def __init__(self, calls: Sequence[Post | Repeated]) -> None:
        self.frames = [_Frame(calls, 0)]
        # The call that it is in, or None at its end, and the channels that have yet to meet.
        self.post: Post | None = None
        self.pending: tuple[Channel, ...] = ()

    def advance(self) -> Iterator[Channel]:
        """Go on to the next call. Yields the channels on which all parties now wait."""
        self.post = None
        while self.frames and not self.post:
            frame = self.frames[-1]
            if frame.next < len(frame.body):
                item, frame.next = frame.body[frame.next], frame.next + 1
                if isinstance(item, Repeated):
                    self.frames.append(_Frame(item.body, item.count - 1))
                else:
                    self.post, self.pending = item, tuple(item.channels)
            elif frame.left:
                frame.left, frame.next = frame.left - 1, 0
            else:
                self.frames.pop()
        for channel in self.pending:
            assert self.post
            channel.waiting[self] = self.post
            if len(channel.waiting) == channel.parties:
                yield channel


class Clocks:
    """What else must repeat, besides the processes' places, for a stretch to be skipped."""

    def read(self) -> Any:
        return None

    def repeat(self, reading: Any, most: int) -> int:
        """Go through what happened since `reading` again, up to `most` times. Gives how often."""
        return most


def meetings(processes: Sequence[Process], clocks: Clocks | None = None) -> Iterator[Channel]:
    """Each channel as its `waiting` calls meet, less some repeats of earlier meetings.

    Afterwards, a process that still has a `post` would wait for ever.
    """
    ready = [channel for process in processes for channel in process.advance()]
    skipper = _Skipper(processes, clocks or Clocks())
    work = 0
    while ready:
        met, ready = ready, []
        for channel in met:
            yield channel
            parties, channel.waiting = channel.waiting, {}
            for process in parties:
                process.pending = tuple(c for c in process.pending if c is not channel)
                if not process.pending:
                    ready += process.advance()
        # A look at all the processes waits until as much work has been done.
        if (work := work + len(met)) >= len(processes):
            work = 0
            skipper.skip_repeats()


class _Snapshot:
    """A state that is compared with later ones, for twice as long as the last (Brent's method)."""

    def __init__(
        self, processes: Sequence[Process], places: Hashable, reading: Any, patience: int
    ) -> None:
        self.places, self.reading, self.patience, self.age = places, reading, patience, 0
        self.frames = [[(frame, frame.left) for frame in p.frames] for p in processes]

    def progress(self, processes: Sequence[Process]) -> dict[_Frame, int]:
        """The iterations that loops have made since; none if that stretch cannot be repeated."""
        made = {}
        for process, before in zip(processes, self.frames, strict=True):
            for frame, (earlier, left) in zip(process.frames, before, strict=True):
                if frame.left != left:
                    if frame is not earlier or frame.left < left - frame.left:
                        return {}
                    made[frame] = left - frame.left
        return made


class _Skipper:
    """Level 0 finds repeats in the meetings, and each further level in the skips of the last."""

    def __init__(self, processes: Sequence[Process], clocks: Clocks) -> None:
        self._processes, self._clocks = processes, clocks
        self._levels: dict[int, _Snapshot] = {}

    def skip_repeats(self, level: int = 0) -> None:
        processes, snapshot = self._processes, self._levels.get(level)
        places = tuple((process.post, process.pending) for process in processes)
        made = snapshot.progress(processes) if snapshot and snapshot.places == places else {}
        most = min((frame.left // count for frame, count in made.items()), default=0)
        if snapshot and most and (times := self._clocks.repeat(snapshot.reading, most)):
            for frame, count in made.items():
                frame.left -= times * count
            del self._levels[level]
            self.skip_repeats(level + 1)
        elif snapshot and snapshot.age < snapshot.patience:
            snapshot.age += 1
        else:
            patience = 2 * snapshot.patience if snapshot else 1
            self._levels[level] = _Snapshot(processes, places, self._clocks.read(), patience)
