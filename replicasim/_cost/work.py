"""What one run of a program does on a replica, whatever the machine."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from replicasim._ir.cost import Cost
from replicasim._ir.grouping import Grouping
from replicasim._ir.messages import MpiCall
from replicasim._program.program import (
    Block,
    Program,
    Step,
    groupings_in,
    kernel_scratch,
    walk,
)
from replicasim._program.storage import Lifetime, Window
from replicasim._runtime.execute.staging import StreamStaging


@dataclass
class Work:
    """A block's steps added up, with its loops multiplied out."""

    cost: Cost = field(default_factory=Cost)
    # The bytes of the steps' operands, which may have left the cache since they were last used.
    lasting_bytes: float = 0
    temporary_bytes: float = 0
    exchanges: Counter[tuple[MpiCall, Grouping]] = field(default_factory=Counter)
    # How often each branch is reached, and its sides. Which is the costlier depends on the machine.
    branches: list[tuple[int, list[Work]]] = field(default_factory=list)


@dataclass(frozen=True)
class Workload:
    replicas: int
    run: Work
    streams: int
    kinds_of_op: int
    # These are all for one replica.
    stream_bytes: int
    lasting_bytes: int
    temporary_bytes: int
    scratch_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.stream_bytes + self.lasting_bytes + self.temporary_bytes + self.scratch_bytes


def workload(program: Program) -> Workload:
    """The work of a program whose memory has been planned."""
    run = Work()
    _add_block(run, program.run, 1)
    slots = program.inputs + program.outputs
    buffers = {view.buffer for step in walk(program.steps) for view in step.inputs}
    constants = sum(b.spec.nbytes for b in buffers if b.lifetime is Lifetime.CONSTANT)
    return Workload(
        program.replicas,
        run,
        streams=len(slots),
        kinds_of_op=len({type(step.op) for step in walk(program.run)}),
        stream_bytes=StreamStaging(slots, program.host_transfers).nbytes,
        lasting_bytes=program.memory.persistent_bytes + constants,
        temporary_bytes=program.memory.temporary_bytes,
        scratch_bytes=program.memory.scratch_bytes + kernel_scratch(program.steps),
    )


def _add_block(work: Work, block: Block, times: int) -> None:
    for step, count in _distinct(block):
        runs = times * count
        for call in step.mpi_calls:
            widest = max(groupings_in([step]), key=lambda grouping: grouping.size)
            work.exchanges[call, widest] += runs
        if step.op.repeats is not None:
            _add_block(work, step.blocks[0], runs * step.op.repeats)
            work.cost.calls += runs * step.op.repeats
        elif step.blocks:
            sides = {inner: Work(Cost(calls=2)) for inner in step.blocks}
            for inner, side in sides.items():
                _add_block(side, inner, 1)
            work.branches.append((runs, list(sides.values())))
        else:
            cost = step_cost(step)
            work.cost += cost * runs
            for view in {*step.inputs, *step.outputs}:
                # A gather, for one, reads only a part of its operand.
                touched = runs * min(view.spec.nbytes, (cost.streamed + cost.packed) / 2)
                if view.buffer.lifetime is Lifetime.TEMPORARY:
                    work.temporary_bytes += touched
                else:
                    work.lasting_bytes += touched


def _distinct(block: Block) -> Iterator[tuple[Step, int]]:
    """One of each set of steps that cost the same, as a model's layers do, and their number."""
    alike: dict[Hashable, list[Step]] = {}
    for step in block:
        key: Hashable = step
        if not (step.blocks or step.merged):
            views = step.operands
            forms = [(v.window, v.spec.dtype, v.buffer.lifetime) for v in views]
            key = step.op, *forms, len(step.kernels), len(set(views))
        alike.setdefault(key, []).append(step)
    return ((steps[0], len(steps)) for steps in alike.values())


def step_cost(step: Step) -> Cost:
    """The cost of a lowered step's kernels, with what their operands' strides add."""
    total = Cost()
    for kernel in step.kernels:
        total += kernel.kernel_cost
        if kernel.op.elementwise or kernel.op.moves_data:
            size = kernel.operands[0].spec.nelms if kernel.operands else 0
            total = sum(
                (_striding(v.window) for v in kernel.operands if v.spec.nelms <= size), total
            )
    return total


def _striding(window: Window) -> Cost:
    """What a pass over these elements costs beyond one over as many in a row."""
    if window.is_dense:
        return Cost()
    size, (length, stride) = math.prod(window.shape), window.runs()[-1]
    return Cost(calls=1, rows=size / max(1, length), elements=size * (stride != 1))
