"""Remove each copy that no write can expose, so that its readers use the original."""

from bisect import bisect_right
from dataclasses import replace

from replicasim._analysis.lifetimes import Timeline
from replicasim._ir.op import Copy, ViewOp
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime, View

# When, on the timeline, each buffer is written.
_Writes = dict[Buffer, list[int]]


def remove_copies(program: Program) -> Program:
    steps = list(walk(program.steps))
    copies = [step for step in steps if type(step.op) is Copy]
    if not copies:
        return program
    timeline = Timeline(program.steps)
    # By path, since of two ways to the same elements only one may work on a strided original.
    views: dict[Buffer, dict[tuple[ViewOp, ...], View]] = {c.outputs[0].buffer: {} for c in copies}
    writes: _Writes = {view.buffer: [] for step in copies for view in step.operands}
    # Only steps that use a copy can change.
    affected = set()
    for step in steps:
        for view in step.inputs + step.outputs:
            if view.buffer in views:
                affected.add(step)
                if view.path:
                    views[view.buffer][view.path] = view
        for view in step.outputs:
            if view.buffer in writes:
                writes[view.buffer].append(timeline.position[step])
    # Where the elements of each removed copy are to be found.
    homes: dict[Buffer, View] = {}

    def moved(view: View) -> View:
        if (home := homes.get(view.buffer)) is None:
            return view
        result = view.moved_to(home)
        assert result is not None
        return result

    def rewrite(step: Step) -> Step | None:
        if step not in affected:
            return step
        inputs = tuple(map(moved, step.inputs))
        if type(step.op) is Copy:
            (original,), (copy,) = inputs, step.outputs
            if _can_share(timeline, writes, original, copy, step) and all(
                view.moved_to(original) for view in views[copy.buffer].values()
            ):
                homes[copy.buffer] = original
                last = timeline.last
                last[original.buffer] = max(last[original.buffer], last[copy.buffer])
                writes[original.buffer] += writes[copy.buffer][1:]
                return None
        if not any(view.buffer in homes for view in step.operands):
            return step
        return replace(step, inputs=inputs, outputs=tuple(map(moved, step.outputs)))

    return program.with_steps(rewrite)


def _can_share(timeline: Timeline, writes: _Writes, original: View, view: View, step: Step) -> bool:
    source, copy, now = original.buffer, view.buffer, timeline.position[step]
    if copy.lifetime is not Lifetime.TEMPORARY or timeline.first[copy] != now:
        return False
    if copy.placement != source.placement:
        return False
    if len(writes[copy]) > 1:
        # The copy is changed later, so it can only take the place of an original that is done with.
        return source.lifetime is Lifetime.TEMPORARY and timeline.last[source] == now
    following = bisect_right(writes[source], now)
    return following == len(writes[source]) or writes[source][following] > timeline.last[copy]
