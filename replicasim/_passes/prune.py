"""Drop the steps whose results nothing can observe."""

from collections import defaultdict

from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime


def prune(program: Program) -> Program:
    read: set[Buffer] = set()
    # The steps not yet known to be needed. In a loop, one may prove to feed an earlier step.
    unneeded: set[Step] = set()
    writers: defaultdict[Buffer, list[Step]] = defaultdict(list)
    pending = list(walk(program.steps))
    while pending:
        step = pending.pop()
        if read.isdisjoint([view.buffer for view in step.outputs]) and not _always_runs(step):
            unneeded.add(step)
            for view in step.outputs:
                writers[view.buffer].append(step)
            continue
        unneeded.discard(step)
        for view in step.inputs:
            read.add(view.buffer)
            if view.buffer in writers:
                pending += writers.pop(view.buffer)
    if not unneeded:
        return program
    return program.with_steps(lambda step: None if step in unneeded else step)


def _always_runs(step: Step) -> bool:
    # Users come here to see what their collectives cost, so none is hidden from them.
    if step.blocks or step.op.effect is not None or step.op.traffic is not None:
        return True
    return any(view.buffer.lifetime is not Lifetime.TEMPORARY for view in step.outputs)
