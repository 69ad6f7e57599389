"""The seconds that each step of a program takes on an accelerator."""

import math
from copy import copy
from typing import Self

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.fusion import STYLES, Charge, Style, charges
from replicasim._cost.network import collective_seconds, transfer_seconds
from replicasim._ir.logical_work import KernelKind, Product
from replicasim._program.program import Program, Step

KERNELS = tuple(STYLES)

# A multiprocessor makes a result tile of this side. Its rows and columns come in runs of _GRAIN.
_TILE, _GRAIN = 128, 64
# Libraries split longer sums among multiprocessors that would otherwise idle.
_LONGEST_SUM = 4096


def _style(kernels: str) -> Style:
    if kernels not in STYLES:
        raise ValueError(f"kernels must be one of {', '.join(KERNELS)}, not {kernels!r}.")
    return STYLES[kernels]


def describe_kernels(kernels: str) -> str:
    return _style(kernels).description


class Prices:
    """Prices for the steps of one program that hold no blocks."""

    def __init__(self, program: Program, machine: Accelerator, kernels: str = "eager") -> None:
        self.machine = machine
        self._charges = charges(program, _style(kernels))
        self._seconds: dict[Charge, float] = {}

    def on(self, machine: Accelerator) -> Self:
        """The same kernels, priced on another machine."""
        other = copy(self)
        other.machine, other._seconds = machine, {}
        return other

    def charges(self, step: Step) -> list[Charge]:
        """What a step computes, whatever the machine."""
        return [] if step.grouping else [self._charges[s] for s in step.merged or (step,)]

    def seconds(self, step: Step) -> float:
        if step.grouping:
            return communication_seconds(step, self.machine)
        total = 0.0
        for charge in self.charges(step):
            if (seconds := self._seconds.get(charge)) is None:
                seconds = self._seconds[charge] = compute_seconds(charge, self.machine)
            total += seconds
        return total

    def flops(self, step: Step) -> float:
        return sum(charge.work.flops for charge in self.charges(step))

    def peak_seconds(self, step: Step) -> float:
        """The time of its flops at their dtype's peak."""
        works = (charge.work for charge in self.charges(step))
        return sum(w.flops / self.machine.peak_flops(w.dtype) for w in works if w.dtype)

    def bytes_sent(self, step: Step) -> float:
        if not (step.grouping and step.op.traffic):
            return 0
        return _message_bytes(step) * step.op.traffic.pattern.share_sent(step.grouping.size)


def _message_bytes(step: Step) -> int:
    return max(sum(view.spec.nbytes for view in views) for views in (step.inputs, step.outputs))


def communication_seconds(step: Step, machine: Accelerator) -> float:
    grouping, traffic, nbytes = step.grouping, step.op.traffic, _message_bytes(step)
    assert grouping and traffic
    if (rounds := step.op.rounds) is not None:
        return sum(transfer_seconds(machine, nbytes, grouping, pairs) for pairs in rounds)
    return collective_seconds(machine, traffic.pattern, nbytes, grouping)


def compute_seconds(charge: Charge, machine: Accelerator) -> float:
    work, nbytes, launches = charge
    if work.kind is KernelKind.HOST_TRANSFER:
        return launches * machine.launch_seconds + nbytes / machine.host_bytes_per_s
    reduces = work.kind is KernelKind.REDUCTION
    share = machine.reduction_efficiency if reduces else machine.pointwise_efficiency
    memory, arithmetic = nbytes / (machine.memory_bytes_per_s * share), 0.0
    if work.flops and work.dtype:
        attends = work.kind is KernelKind.ATTENTION
        share = machine.attention_efficiency if attends else machine.matmul_efficiency
        share *= _shape_efficiency(work.product, machine) if work.product else 1
        arithmetic = work.flops / (machine.best_flops(work.dtype) * share)
    # A roofline with a rounded corner: loads hide behind arithmetic, but not wholly.
    return launches * machine.launch_seconds + math.hypot(arithmetic, memory)


def _shape_efficiency(product: Product, machine: Accelerator) -> float:
    """What is left after padding, each tile's start and end, and the last, half-empty wave."""
    batch, rows, inner, columns = product
    padded = math.prod(_GRAIN * math.ceil(extent / _GRAIN) for extent in (rows, columns))
    terms = batch * padded * (inner + machine.tile_overhead_terms)
    idle = (machine.multiprocessors - 1) / 2 * _TILE**2 * min(inner, _LONGEST_SUM)
    return batch * rows * columns * inner / (terms + idle)
