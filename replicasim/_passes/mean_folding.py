"""Leave a mean's division to the update that scales it anyway, which saves a pass over memory.

Only for groups whose size is a power of two, where that changes no bit.
"""

from collections import Counter, defaultdict
from dataclasses import replace

from replicasim import dtypes
from replicasim._ir.op import Op
from replicasim._program.program import Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime
from replicasim.ops.collectives._reduce import AllReduce
from replicasim.ops.collectives._reduction import Reduction


def fold_means(program: Program) -> Program:
    readers: defaultdict[Buffer, list[tuple[Step, int]]] = defaultdict(list)
    writes: Counter[Buffer] = Counter()
    for step in walk(program.steps):
        for index, view in enumerate(step.inputs):
            readers[view.buffer].append((step, index))
        writes.update(view.buffer for view in step.outputs)

    changed: dict[Step, Op] = {}
    for step in walk(program.steps):
        if not (isinstance(op := step.op, AllReduce) and op.reduction is Reduction.MEAN):
            continue
        mean, members = step.outputs[0].buffer, op.grouping.size
        exact = members.bit_count() == 1 and mean.spec.dtype in (dtypes.float32, dtypes.float64)
        private = mean.lifetime is Lifetime.TEMPORARY and writes[mean] == len(readers[mean]) == 1
        if exact and private and members > 1:
            ((reader, index),) = readers[mean]
            if scaled := changed.get(reader, reader.op).with_input_scaled(index, 1 / members):
                changed[step], changed[reader] = replace(op, divides=False), scaled
    if not changed:
        return program
    return program.with_steps(lambda s: replace(s, op=changed[s]) if s in changed else s)
