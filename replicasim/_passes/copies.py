"""Remove each copy that no write can expose, so that its readers use the original."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace

from replicasim._analysis.lifetimes import Timeline
from replicasim._ir.op import Copy, ViewOp
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime, View


def remove_copies(program: Program) -> Program:
    timeline = Timeline(program.steps)
    # By path, since of two ways to the same elements only one may work on a strided original.
    views: defaultdict[Buffer, dict[tuple[ViewOp, ...], View]] = defaultdict(dict)
    for step in walk(program.steps):
        for view in step.inputs + step.outputs:
            if view.path:
                views[view.buffer][view.path] = view
    # Where the elements of each removed copy are to be found.
    homes: dict[Buffer, View] = {}

    def moved(view: View) -> View:
        if (home := homes.get(view.buffer)) is None:
            return view
        result = view.moved_to(home)
        assert result is not None
        return result

    def rewrite(step: Step) -> Step | None:
        inputs = tuple(map(moved, step.inputs))
        if type(step.op) is Copy:
            (original,), (copy,) = inputs, step.outputs
            if _can_share(timeline, original, copy, timeline.position[step]) and all(
                view.moved_to(original) for view in views[copy.buffer].values()
            ):
                homes[copy.buffer] = original
                _join(timeline, original.buffer, copy.buffer)
                return None
        outputs = tuple(map(moved, step.outputs))
        if inputs == step.inputs and outputs == step.outputs:
            return step
        return replace(step, inputs=inputs, outputs=outputs)

    return program.with_steps(rewrite)


def _can_share(timeline: Timeline, original: View, view: View, now: int) -> bool:
    source, copy = original.buffer, view.buffer
    if copy.lifetime is not Lifetime.TEMPORARY or timeline.first[copy] != now:
        return False
    if copy.placement != source.placement:
        return False
    if len(timeline.writes[copy]) > 1:
        # The copy is changed later, so it can only take the place of an original that is done with.
        return source.lifetime is Lifetime.TEMPORARY and timeline.last[source] == now
    writes = timeline.writes[source]
    following = bisect_right(writes, now)
    return following == len(writes) or writes[following] > timeline.last[copy]


def _join(timeline: Timeline, source: Buffer, copy: Buffer) -> None:
    timeline.last[source] = max(timeline.last[source], timeline.last[copy])
    timeline.writes[source] += timeline.writes[copy][1:]
