"""Drop the steps whose results nothing can observe."""

from collections import defaultdict

from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime


def prune(program: Program) -> Program:
    writers: defaultdict[Buffer, list[Step]] = defaultdict(list)
    steps, pending = list(walk(program.steps)), []
    for step in steps:
        for view in step.outputs:
            writers[view.buffer].append(step)
            if view.buffer.lifetime is not Lifetime.TEMPORARY:
                pending.append(step)
        if _always_runs(step):
            pending.append(step)

    needed = set()
    while pending:
        step = pending.pop()
        if step not in needed:
            needed.add(step)
            for view in step.inputs:
                pending += writers.pop(view.buffer, ())
    if needed.issuperset(steps):
        return program
    return program.with_steps(lambda step: step if step in needed else None)


def _always_runs(step: Step) -> bool:
    # Users come here to see what their collectives cost, so none is hidden from them.
    return bool(step.blocks) or step.op.effect is not None or step.op.traffic is not None
