"""A program prepared for the timeline, and what a run of it takes on an accelerator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from replicasim._analysis.cohorts import Cohort, Cohorts
from replicasim._analysis.rendezvous import Channel, Post, Repeated
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.fusion import charges
from replicasim._cost.prices import compute_seconds, style_of
from replicasim._cost.timeline.calls import Calls, Freedom
from replicasim._cost.timeline.devices import Device, Span
from replicasim._cost.timeline.memory import MemorySplit, peak_memory
from replicasim._cost.timeline.ordering import ordered
from replicasim._cost.timeline.playing import play
from replicasim._cost.timeline.script import Catalogue, Script
from replicasim._cost.timeline.tariff import Pricing, Tariff
from replicasim._cost.timeline.tasks import write_out
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Program, Step, walk
from replicasim._support.garbage import collector_paused

# Whether the collectives of weights and gradients run beside compute, and those of activations.
OVERLAPS = {
    "all": (True, True),
    "data": (True, False),
    "model": (False, True),
    "none": (False, False),
}


def overlap_named(overlap: bool | str) -> str:
    if isinstance(overlap, bool):
        return "all" if overlap else "none"
    if overlap not in OVERLAPS:
        raise ValueError(
            f"overlap must be True, False or one of {', '.join(OVERLAPS)}, not {overlap!r}."
        )
    return overlap


@dataclass(frozen=True)
class RoleTime:
    """A role's seconds in one run. Compute, all that is exposed and the bubble make up the step."""

    members: Sequence[int]
    compute: float
    # For each grouping, the time for which its collectives hold up compute, and all that they take.
    exposed: dict[Grouping, float]
    communication: dict[Grouping, float]
    # Waiting for other roles.
    bubble: float
    # The time of its flops at the device's peak.
    at_peak: float
    sent_bytes: float
    memory: MemorySplit
    spans: Sequence[Span]


@dataclass(frozen=True)
class Outcome:
    step_seconds: float
    roles: Sequence[RoleTime]
    tariff: Tariff

    @property
    def busiest(self) -> RoleTime:
        return min(self.roles, key=lambda role: role.bubble)

    @property
    def utilization(self) -> float:
        """The share of all the devices' peak that the flops take, recomputed ones included."""
        devices = sum(len(role.members) for role in self.roles)
        at_peak = sum(role.at_peak * len(role.members) for role in self.roles)
        return at_peak / (devices * self.step_seconds) if at_peak else 0


class Simulation:
    """It needs no machine until it is run, can be run on many, and can be pickled."""

    def __init__(
        self, program: Program, kernels: str = "eager", overlap: str = "all", prefetch: bool = True
    ) -> None:
        overlap = overlap_named(overlap)
        self._catalogue = Catalogue()
        self._members: list[Sequence[int]] = []
        self.role_memory: list[MemorySplit] = []
        # No more memory than this is saved without `prefetch`.
        self.most_prefetched_bytes = 0
        # For each role, a script for each of its cohorts.
        self._scripts: list[list[list[Post | Repeated]]] = []
        freedom, style = Freedom(*OVERLAPS[overlap], prefetch), style_of(kernels)
        with collector_paused():
            meetings = _Meetings(program)
            for part in program.by_role():
                charged, shared = charges(part, style), meetings.shared(part)
                overlaps = any(OVERLAPS[overlap]) and any(s.grouping for s in walk(part.run))
                tasks, values = write_out(part, charged, peels=overlaps)
                order = ordered(tasks, calls := Calls(tasks, values, freedom, shared))
                self.most_prefetched_bytes = max(
                    self.most_prefetched_bytes, calls.prefetched.total()
                )
                self._members.append(part.members)
                pooled = calls.beside_compute(tasks) if style.pools_by_stream else ()
                self.role_memory.append(peak_memory(order, values, pooled))
                script = Script(order, charged, self._catalogue)
                self._scripts.append(
                    [
                        script.stretches(shared, partial(meetings.channels, cohort))
                        for cohort in meetings.cohorts(part) or [None]
                    ]
                )

    @property
    def memory(self) -> MemorySplit:
        """That of the fullest device."""
        return max(self.role_memory, key=lambda memory: memory.claimed)

    def run(
        self, machine: Accelerator, spans: int = 0, price: Pricing = compute_seconds
    ) -> Outcome:
        """With `spans`, it records what happens, and skips no repeat until it has so many."""
        tariff = Tariff(self._catalogue, machine, price)
        devices = play([script for role in self._scripts for script in role], tariff, spans)
        remaining, roles = iter(devices), []
        for members, memory, scripts in zip(
            self._members, self.role_memory, self._scripts, strict=True
        ):
            busiest = min((next(remaining) for _ in scripts), key=lambda d: d.totals[1])
            roles.append(self._role_time(members, memory, busiest))
        return Outcome(devices[0].now, roles, tariff)

    def _role_time(self, members: Sequence[int], memory: MemorySplit, device: Device) -> RoleTime:
        compute, bubble, at_peak, sent = device.totals
        streams = zip(self._catalogue.streams.entries, device.communication, strict=True)
        used = {grouping: times for grouping, times in streams if times[1]}
        exposed, whole = ({g: times[side] for g, times in used.items()} for side in (0, 1))
        spans = device.spans or ()
        return RoleTime(members, compute, exposed, whole, bubble, at_peak, sent, memory, spans)


class _Meetings:
    """Where the cohorts of a program wait for each other. Without roles, none does."""

    def __init__(self, program: Program) -> None:
        self._cohorts = Cohorts(program) if program.roles else None
        # Channels of our own, which do not hold on to the program.
        self._channels: dict[Channel, Channel] = {}

    def cohorts(self, part: Program) -> list[Cohort | None]:
        return [cohort for cohort in self._cohorts or () if cohort.role is part.role]

    def shared(self, part: Program) -> set[Step]:
        cohorts = self.cohorts(part)
        calls = (s for s in walk(part.run) if s.grouping or (s.blocks and s.op.repeats is None))
        return {s for s in calls if any(any(self.channels(cohort, s)) for cohort in cohorts)}

    def channels(self, cohort: Cohort | None, step: Step) -> Iterator[list[Channel]]:
        """For each round of a call in which the cohort meets others, the channels."""
        if cohort and self._cohorts and self._cohorts.communicates(step):
            for pairs in [None] if step.op.rounds is None else step.op.rounds:
                links = [x for x in self._cohorts.links(step, pairs, cohort) if x.parties > 1]
                if links:
                    yield [self._channels.setdefault(x, Channel(x.parties)) for x in links]
