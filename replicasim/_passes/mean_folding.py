"""Leave a mean's division to the update that scales it anyway, which saves a pass over memory.

Only for groups whose size is a power of two, where that changes no bit.
"""

from collections import defaultdict
from dataclasses import replace

from replicasim._ir.op import Op
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime


def fold_means(program: Program) -> Program:
    steps = list(walk(program.steps))
    means = {step.outputs[0].buffer: step for step in steps if step.grouping}
    users: defaultdict[Buffer, list[Step]] = defaultdict(list)
    for step in steps if means else ():
        for view in step.inputs + step.outputs:
            if view.buffer in means:
                users[view.buffer].append(step)

    changed: dict[Step, Op] = {}
    for mean, step in means.items():
        reader = users[mean][-1] if users[mean][0] is step else users[mean][0]
        read = [view.buffer for view in reader.inputs]
        private = mean.lifetime is Lifetime.TEMPORARY and len(users[mean]) == 2 and mean in read
        if private and not step.shared and (unscaled := step.op.without_scaling(mean.spec.dtype)):
            index = read.index(mean)
            if scaled := changed.get(reader, reader.op).with_input_scaled(index, unscaled[1]):
                changed[step], changed[reader] = unscaled[0], scaled
    if not changed:
        return program
    return program.with_steps(lambda s: replace(s, op=changed[s]) if s in changed else s)
