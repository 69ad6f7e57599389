"""Leave a mean's division to the update that scales it anyway, which saves a pass over memory.

Only for groups whose size is a power of two, where that changes no bit.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from replicasim._ir.op import Op
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime


def fold_means(program: Program) -> Program:
    means = {step.outputs[0].buffer: step for step in walk(program.steps) if step.grouping}
    readers: defaultdict[Buffer, list[tuple[Step, int]]] = defaultdict(list)
    writes: Counter[Buffer] = Counter()
    for step in walk(program.steps):
        for index, view in enumerate(step.inputs):
            if view.buffer in means:
                readers[view.buffer].append((step, index))
        for view in step.outputs:
            writes[view.buffer] += 1

    changed: dict[Step, Op] = {}
    for mean, step in means.items():
        private = mean.lifetime is Lifetime.TEMPORARY and writes[mean] == len(readers[mean]) == 1
        if private and not step.shared and (unscaled := step.op.without_scaling(mean.spec.dtype)):
            ((reader, index),) = readers[mean]
            if scaled := changed.get(reader, reader.op).with_input_scaled(index, unscaled[1]):
                changed[step], changed[reader] = unscaled[0], scaled
    if not changed:
        return program
    return program.with_steps(lambda s: replace(s, op=changed[s]) if s in changed else s)
