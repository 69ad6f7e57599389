"""The seconds that each step of a program takes on an accelerator."""

import math

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.fusion import STYLES, Charge, Style
from replicasim._cost.network import collective_seconds, transfer_seconds
from replicasim._ir.logical_work import KernelKind, Product
from replicasim._program.program import Step
from replicasim._support.choices import check_choice

KERNELS = tuple(STYLES)

# A multiprocessor makes a result tile of this side. Its rows and columns come in runs of _GRAIN.
_TILE, _GRAIN = 128, 64
# Libraries split longer sums among multiprocessors that would otherwise idle.
_LONGEST_SUM = 4096


def style_of(kernels: str) -> Style:
    check_choice("kernels", kernels, STYLES)
    return STYLES[kernels]


def peak_seconds(charge: Charge, machine: Accelerator) -> float:
    """The time of its flops at their dtype's peak."""
    work = charge.work
    return work.flops / machine.peak_flops(work.dtype) if work.dtype else 0


def bytes_sent(step: Step) -> float:
    """By one member of a collective."""
    assert step.grouping and step.op.traffic
    return message_bytes(step) * step.op.traffic.pattern.share_sent(step.grouping.size)


def message_bytes(step: Step) -> int:
    return max(sum(view.spec.nbytes for view in views) for views in (step.inputs, step.outputs))


def communication_seconds(step: Step, machine: Accelerator) -> float:
    grouping, traffic, nbytes = step.grouping, step.op.traffic, message_bytes(step)
    assert grouping and traffic
    if (rounds := step.op.rounds) is not None:
        return sum(transfer_seconds(machine, nbytes, grouping, pairs) for pairs in rounds)
    return collective_seconds(machine, traffic.pattern, nbytes, grouping)


def compute_seconds(charge: Charge, machine: Accelerator) -> float:
    work, nbytes, launches, _ = charge
    if work.kind is KernelKind.HOST_TRANSFER:
        return launches * machine.launch_seconds + nbytes / machine.host_bytes_per_s
    memory, arithmetic = nbytes / (machine.memory_bytes_per_s * machine.memory_efficiency), 0.0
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
