"""One update over variables that lie side by side, in place of one for each.

A merged collective leaves its gradients side by side too, so a model's many small updates, which
cost more to call than to do, often become one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from replicasim._ir.spec import TensorSpec
from replicasim._program.program import Block, Memory, Step
from replicasim._program.storage import Lifetime, View, Window


def with_updates_joined(block: Block, memory: Memory) -> Iterator[Step]:
    run: list[Step] = []
    for step in block:
        if run and not _continues(run[-1], step, memory):
            yield _as_one(run)
            run = []
        run.append(step)
    if run:
        yield _as_one(run)


def _is_update(step: Step) -> bool:
    """Whether it changes one variable elementwise, reading no other. Such steps are independent."""
    op, target = step.op, step.outputs[:1]
    if not (op.elementwise and op.effect is None and target and step.inputs[:1] == step.outputs):
        return False
    (variable,) = target
    return (
        variable.buffer.lifetime is Lifetime.PERSISTENT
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

    return (
        _is_update(before)
        and _is_update(step)
        and (before.op, len(before.inputs)) == (step.op, len(step.inputs))
        and all(map(follows, before.inputs, step.inputs))
    )


def _as_one(run: Sequence[Step]) -> Step:
    first = run[0]
    if len(run) == 1:
        return first
    shape = (sum(step.outputs[0].spec.nelms for step in run),)

    def extended(view: View) -> View:
        """The view, carried on past the end of its buffer into those that follow it."""
        return View(view.buffer, Window.dense(shape), view.name, TensorSpec(shape, view.spec.dtype))

    inputs = tuple(view if _is_factor(view) else extended(view) for view in first.inputs)
    return replace(first, inputs=inputs, outputs=inputs[:1])
