"""Fuse identical optimizer updates on contiguous variables into one call.

A merged collective leaves its gradients contiguous too, so a model's many small updates, which
cost more to call than to do, often become one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from replicasim._ir.op import Op
from replicasim._program.program import Block, Memory, Program, Step
from replicasim._program.storage import Lifetime, View, Window

# An update of 16-bit floats works on float32 copies, which should stay in the cache.
_MOST_WIDENED_ELEMENTS = 2**15


class Fused(Op):
    """Stands for its step's members. The step's one part does their work."""

    each: Op

    @property
    def label(self) -> str:
        return f"fused_{self.each.label}"


def fuse_updates(program: Program) -> Program:
    """It needs the memory plan, which tells what is contiguous."""

    def fused(block: Block) -> Iterator[Step]:
        run: list[Step] = []
        elements = 0
        for step in block:
            updates = _is_update(step)
            size = step.outputs[0].spec.nelms if updates else 0
            if run and not (
                updates
                and _continues(run[-1], step, program.memory)
                and (elements + size <= _MOST_WIDENED_ELEMENTS or not _widens(step))
            ):
                yield _as_one(run)
                run, elements = [], 0
            if updates:
                run.append(step)
                elements += size
            else:
                yield step
        if run:
            yield _as_one(run)

    return program.with_blocks(fused)


def _widens(step: Step) -> bool:
    return any(step.op.kernel_dtype(v.spec.dtype) is not v.spec.dtype for v in step.inputs)


def _is_update(step: Step) -> bool:
    """Whether it changes one variable elementwise, reading no other. Such steps are independent."""
    if not (
        step.inputs and len(step.outputs) == 1 and step.inputs[0].buffer is step.outputs[0].buffer
    ):
        return False
    variable = step.outputs[0]
    return (
        variable.buffer.lifetime is Lifetime.PERSISTENT
        and step.op.elementwise
        and step.op.effect is None
        and variable == step.inputs[0]
        and variable.is_whole
        and variable.spec.rank > 0
        and all(_is_change(view, variable) for view in step.inputs[1:] if not _is_factor(view))
        and all(view.buffer.lifetime is not Lifetime.PERSISTENT for view in step.inputs[1:])
    )


def _is_change(view: View, variable: View) -> bool:
    temporary = view.buffer.lifetime is Lifetime.TEMPORARY
    return temporary and view.is_whole and view.spec.shape == variable.spec.shape


def _is_factor(view: View) -> bool:
    return view.spec.rank == 0


def _continues(before: Step, step: Step, memory: Memory) -> bool:
    def follows(a: View, b: View) -> bool:
        if _is_factor(a) or _is_factor(b):
            return a == b
        end = memory.offsets[a.buffer] + a.spec.nbytes
        return a.spec.dtype is b.spec.dtype and memory.offsets[b.buffer] == end

    return (before.op, len(before.inputs)) == (step.op, len(step.inputs)) and all(
        map(follows, before.inputs, step.inputs)
    )


def _as_one(run: Sequence[Step]) -> Step:
    first = run[0]
    if len(run) == 1:
        return first
    shape = (sum(step.outputs[0].spec.nelms for step in run),)

    def extended(view: View) -> View:
        """The view, carried on past the end of its buffer into those that follow it."""
        return view.buffer.part(Window.dense(shape), view.name)

    inputs = tuple(view if _is_factor(view) else extended(view) for view in first.inputs)
    return Step(
        Fused(first.op),
        tuple(dict.fromkeys(view for step in run for view in step.inputs)),
        tuple(step.outputs[0] for step in run),
        first.source,
        merged=tuple(run),
        parts=(replace(first, inputs=inputs, outputs=inputs[:1]),),
    )
