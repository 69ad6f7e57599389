"""The passes that make a program keep its tensors, and compute them in float64."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from replicasim import dtypes
from replicasim._compare.capture import NotComparable, nudged
from replicasim._ir.op import Copy, Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._passes.copies import remove_copies
from replicasim._passes.inline.emitter import temporary
from replicasim._passes.prune import prune
from replicasim._program.program import Block, Program, Step, executions
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim._support.arrays import Array, Call, as_float64

# Over all steps and replicas. Past this, the largest intermediate tensors are left out.
MOST_VALUES = 2**26
MOST_EXECUTIONS = 10**6

_NOTHING = np.zeros(0)


class Keep(Op):
    """Hands its input, if it has one, to the host."""

    number: int
    strided = moves_data = True

    def bind(self, replica: Replica, x: Array = _NOTHING) -> Iterable[Call]:
        yield partial(replica.keep, self.number, x)


class Nudge(Op):
    """A copy in float64, which is moved by one rounding if `moves` is not zero."""

    strided = moves_data = True

    def compute(self, x: Array, moves: Array) -> Array:
        return nudged(x) if moves else as_float64(x)


class Tap(NamedTuple):
    """One thing that is kept each time that a step runs."""

    step: Step
    view: View
    # If not, it only shows that the step ran.
    has_values: bool
    is_seed: bool = False


def is_float(dtype: dtypes.dtype) -> bool:
    return dtype.is_floating_point and not dtype._is_float8


class Tapped:
    """A program as it was written, with nothing merged or fused, that keeps what it computes."""

    def __init__(self, written: Program, steps: int, dropout: bool) -> None:
        program = written.in_each_role(lambda part: remove_copies(prune(part)))
        if not dropout:
            program = program.with_steps(lambda step: replace(step, op=step.op.without_dropout()))
        self.plain = program
        self.taps: list[Tap] = []
        # The most elements in an intermediate tensor that is kept, or None if all are.
        self.largest = _largest_kept(program, steps)
        self.program = program.with_blocks(self._tapped)

    def _tapped(self, block: Block) -> Iterator[Step]:
        for step in block:
            if step.op.draws:
                for seed in (view for view in step.inputs if view.spec.dtype is dtypes.uint32):
                    yield self._keep(Tap(step, seed, has_values=True, is_seed=True))
            yield step
            for view in _results(step):
                fits = self.largest is None or view.spec.nelms <= self.largest
                streams = bool(step.op.stream_read or step.op.stream_written)
                yield self._keep(Tap(step, view, streams or (fits and _computes(step))))

    def _keep(self, tap: Tap) -> Step:
        self.taps.append(tap)
        return Step(Keep(len(self.taps) - 1), (tap.view,) * tap.has_values, (), tap.step.source)


def _results(step: Step) -> tuple[View, ...]:
    return step.inputs if step.op.stream_written else step.outputs


def _computes(step: Step) -> bool:
    """A copy, or an update of part of a larger tensor, makes no value that is not kept already."""
    op, in_place = step.op, not set(step.outputs).isdisjoint(step.inputs)
    return not (type(op) is Copy or (op.moves_data and op.over is None and in_place))


def _largest_kept(program: Program, steps: int) -> int | None:
    values: Counter[int] = Counter()
    total = 0
    for part in program.by_role():
        for step, count in executions(part.run, steps):
            total += count
            for view in _results(step) if _computes(step) else ():
                values[view.spec.nelms] += view.spec.nelms * count * len(part.members)
    if total > MOST_EXECUTIONS:
        raise NotComparable(
            f"These steps run {total:,} ops, and the limit is {MOST_EXECUTIONS:,}. "
            "Compare fewer steps, or a smaller model."
        )
    room, largest = MOST_VALUES, 0
    for size in sorted(values):
        if (room := room - values[size]) < 0:
            return largest
        largest = size
    return None


class Widened:
    """A program in float64. By name, its constants for the exact run and for the nudged one."""

    def __init__(self, program: Program, nudge: Callable[[Array], Array]) -> None:
        """`nudge` gives each float constant's values in the nudged run."""
        self._nudge = nudge
        self._buffers: dict[Buffer, Buffer] = {}
        self.exact: dict[str, Array] = {}
        self.nudged: dict[str, Array] = {}
        slots = (replace(slot, view=self._view(slot.view)) for slot in program.variables)
        self.program = replace(program.with_blocks(self._block), variables=tuple(slots))

    def _constant(self, like: Buffer, exact: Array, nudged: Array) -> Buffer:
        name = f"widened constant {len(self.exact)}"
        self.exact[name], self.nudged[name] = exact, nudged
        spec = TensorSpec(exact.shape, dtypes.float64)
        return Buffer(name, spec, Lifetime.CONSTANT, like.placement, exact.copy())

    def _view(self, view: View) -> View:
        buffer = view.buffer
        if not is_float(buffer.spec.dtype):
            return view
        if buffer not in self._buffers:
            wide, data = buffer, buffer.data
            if data is not None:
                wide = self._constant(buffer, as_float64(data), self._nudge(data))
            self._buffers[buffer] = replace(wide, spec=_wide(buffer.spec))
        return View(self._buffers[buffer], view.window, view.name, _wide(view.spec), view.path)

    def _block(self, block: Block) -> Iterator[Step]:
        for step in block:
            inputs = tuple(map(self._view, step.inputs))
            outputs = tuple(map(self._view, step.outputs))
            is_draw = step.op.draws and inputs == step.inputs
            # Streams keep their dtypes, and so do draws, whose numbers depend on theirs.
            if step.op.stream_written:
                narrow = _like(step.inputs[0])
                yield Step(Copy(), inputs, (narrow,), step.source)
                yield replace(step, inputs=(narrow,))
            elif outputs != step.outputs and (step.op.stream_read or is_draw):
                narrow = _like(step.outputs[0])
                yield replace(step, outputs=(narrow,))
                moves = self._constant(narrow.buffer, np.zeros(()), np.ones(())).whole()
                yield Step(Nudge(), (narrow, moves), outputs, step.source)
            else:
                yield replace(step, inputs=inputs, outputs=outputs)


def _wide(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.shape, dtypes.float64, spec.meta_shape)


def _like(view: View) -> View:
    return temporary(view.name, view.spec, view.buffer.placement)
