"""What one run of a program does on a replica, whatever the machine."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from replicasim import dtypes
from replicasim._ir.cost import Cost, copy
from replicasim._ir.grouping import Grouping
from replicasim._ir.spec import TensorSpec
from replicasim._program.program import Block, Loop, Program, Step, groupings_in, walk
from replicasim._program.storage import Lifetime, View, Window
from replicasim._runtime.execute.staging import StreamStaging
from replicasim.ops.collectives._exchange import Exchange, MpiCall, Placed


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
    scratch = _add_block(run, program, program.run, 1)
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
        scratch_bytes=int(scratch),
    )


def _add_block(work: Work, program: Program, block: Block, times: int) -> float:
    """Add a block that runs `times` times. Returns the most scratch that one step needs."""
    scratch = 0.0
    for step, count in _distinct(program, block):
        runs = times * count
        for call in program.mpi_calls(step):
            widest = max(groupings_in([step]), key=lambda grouping: grouping.size)
            work.exchanges[call, widest] += runs
        if isinstance(step.op, Loop):
            needed = _add_block(work, program, step.blocks[0], runs * step.op.count)
            work.cost.calls += runs * step.op.count
        elif step.blocks:
            sides = {inner: Work(Cost(calls=2)) for inner in step.blocks}
            needed = max(_add_block(side, program, inner, 1) for inner, side in sides.items())
            work.branches.append((runs, list(sides.values())))
        else:
            cost = step_cost(program, step)
            work.cost, needed = work.cost + cost * runs, cost.scratch
            for view in {*step.inputs, *step.outputs}:
                # A gather, for one, reads only a part of its operand.
                touched = runs * min(view.spec.nbytes, (cost.streamed + cost.packed) / 2)
                if view.buffer.lifetime is Lifetime.TEMPORARY:
                    work.temporary_bytes += touched
                else:
                    work.lasting_bytes += touched
        scratch = max(scratch, needed)
    return scratch


def _distinct(program: Program, block: Block) -> Iterator[tuple[Step, int]]:
    """One of each set of steps that cost the same, as a model's layers do, and their number."""
    alike: dict[Hashable, list[Step]] = {}
    for step in block:
        key: Hashable = step
        if not (step.blocks or step.merged):
            views = step.outputs + step.inputs
            forms = [(v.window, v.spec.dtype, v.buffer.lifetime) for v in views]
            staged = [_is_staged(program, step, view) for view in views if step.staging]
            key = step.op, *forms, *staged, len(set(views))
        alike.setdefault(key, []).append(step)
    return ((steps[0], len(steps)) for steps in alike.values())


def step_cost(program: Program, step: Step) -> Cost:
    """The op's own cost, and that of the copies which the runtime puts around its kernel."""
    op, operands = step.op, step.outputs + step.inputs
    widens = op.widens_half and not op.moves_data
    specs, around = [], Cost()
    for view in operands:
        spec = view.spec
        if widens and spec.dtype._is_half:
            spec = TensorSpec(spec.shape, dtypes.float32)
        specs.append(spec)
        dense = view.window.is_dense
        if spec is not view.spec or not (op.strided or dense):
            around += copy(spec, view.spec) + _striding(view.window) + Cost(scratch=spec.nbytes)
        elif not dense and (op.elementwise or op.moves_data) and spec.nelms <= specs[0].nelms:
            around += _striding(view.window)
    if not isinstance(op, Exchange):
        return op.cost(*specs) + around
    placed = [Placed(view.spec, _is_staged(program, step, view)) for view in operands]
    outputs, inputs = placed[: len(step.outputs)], placed[len(step.outputs) :]
    first, reproducible = op.members[0], program.options.reproducible
    return first.cost_together(op.members, outputs, inputs, reproducible) + around


def _striding(window: Window) -> Cost:
    """What a pass over these elements costs beyond one over as many in a row."""
    if window.is_dense:
        return Cost()
    size, (length, stride) = math.prod(window.shape), window.runs()[-1]
    return Cost(calls=1, rows=size / max(1, length), elements=size * (stride != 1))


def _is_staged(program: Program, step: Step, view: View) -> bool:
    """Whether an operand already lies in the MPI buffer."""
    if step.staging is None:
        return step.inputs == step.outputs and len(step.inputs) == 1
    if view.buffer.lifetime is not Lifetime.TEMPORARY:
        return False
    offsets = program.memory.offsets
    return 0 <= offsets[view.buffer] - offsets[step.staging.buffer] < step.staging.spec.nbytes
