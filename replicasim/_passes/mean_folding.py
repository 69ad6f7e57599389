"""Leave a mean's division to the update that scales it anyway, which saves a pass over memory.

Only for groups whose size is a power of two, where that changes no bit.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from replicasim._ir.op import Op
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime


def fold_means(program: Program) -> Program:
    readers: defaultdict[Buffer, list[tuple[Step, int]]] = defaultdict(list)
    writes: Counter[Buffer] = Counter()
    for step in walk(program.steps):
        for index, view in enumerate(step.inputs):
            readers[view.buffer].append((step, index))
        writes.update(view.buffer for view in step.outputs)

    changed: dict[Step, Op] = {}
    for step in walk(program.steps):
        if not step.grouping or step.shared:
            continue
        mean = step.outputs[0].buffer
        private = mean.lifetime is Lifetime.TEMPORARY and writes[mean] == len(readers[mean]) == 1
        if private and (unscaled := step.op.without_scaling(mean.spec.dtype)):
            ((reader, index),) = readers[mean]
            if scaled := changed.get(reader, reader.op).with_input_scaled(index, unscaled[1]):
                changed[step], changed[reader] = unscaled[0], scaled
    if not changed:
        return program
    return program.with_steps(lambda s: replace(s, op=changed[s]) if s in changed else s)
