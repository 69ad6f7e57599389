"""The seconds that each entry of a catalogue takes on one machine."""

from collections.abc import Callable
from typing import NamedTuple

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.fusion import Charge
from replicasim._cost.prices import bytes_sent, communication_seconds, peak_seconds
from replicasim._cost.timeline.script import Catalogue, Side

# The seconds of a kernel.
Pricing = Callable[[Charge, Accelerator], float]


class Price(NamedTuple):
    """What a branch's side costs, with nothing overlapping."""

    compute: float
    # The time of its flops at the device's peak.
    at_peak: float
    sent: float
    # For each stream.
    communication: list[float]

    @property
    def seconds(self) -> float:
        return self.compute + sum(self.communication)


class Tariff:
    def __init__(self, catalogue: Catalogue, machine: Accelerator, price: Pricing) -> None:
        self.catalogue, self.slowdown = catalogue, machine.overlap_slowdown
        charges, kernels = catalogue.charges.entries, catalogue.kernels.entries
        seconds = [price(charge, machine) for charge in charges]
        at_peak = [peak_seconds(charge, machine) for charge in charges]
        self.kernels = [seconds[kernel.charge] for kernel in kernels]
        self._at_peak = [at_peak[kernel.charge] for kernel in kernels]
        self.segments = [
            (sum(map(self.kernels.__getitem__, each)), sum(map(self._at_peak.__getitem__, each)))
            for each in catalogue.segments.entries
        ]
        self.calls = [
            (communication_seconds(step, machine), bytes_sent(step))
            for step in catalogue.calls.entries
        ]
        self.branches: list[Price] = []
        for _, sides in catalogue.branches:
            self.branches.append(max(map(self._price, sides), key=lambda side: side.seconds))

    def _price(self, side: Side) -> Price:
        catalogue = self.catalogue
        compute = sum(self.kernels[kernel] * times for kernel, times in side.kernels.items())
        at_peak = sum(self._at_peak[kernel] * times for kernel, times in side.kernels.items())
        sent, streams = 0.0, [0.0] * len(catalogue.streams.entries)
        for call, times in side.calls.items():
            grouping = catalogue.calls.entries[call].grouping
            assert grouping
            streams[catalogue.streams.number(grouping)] += times * self.calls[call][0]
            sent += times * self.calls[call][1]
        for branch, times in side.branches.items():
            inner = self.branches[branch]
            compute, at_peak = compute + times * inner.compute, at_peak + times * inner.at_peak
            streams = [a + times * b for a, b in zip(streams, inner.communication, strict=True)]
            sent += times * inner.sent
        return Price(compute, at_peak, sent, streams)
