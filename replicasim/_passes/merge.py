"""Run neighbouring collectives that match as one MPI call."""

from collections.abc import Hashable, Iterator
from itertools import groupby

from replicasim._analysis.dependencies import dependencies
from replicasim._program.options import Options
from replicasim._program.program import Block, Program, Step


def merge_class(step: Step, options: Options) -> Hashable:
    """What collectives must share to merge, or None for a step that is to be left alone."""
    traffic = step.op.traffic
    if not traffic or traffic.kind not in options.merge_kinds or step.shared or not step.grouping:
        return None
    names = (step.inputs[0].name, step.outputs[0].name)
    if options.merge_only is not None and not any(name in options.merge_only for name in names):
        return None
    return (key, step.inputs[0].spec.dtype, step.bucket) if (key := step.op.merge_key) else None


def whole_bytes(step: Step) -> int:
    """What a collective counts for against the merge limit: the size of its whole tensor."""
    return max(step.inputs[0].spec.nbytes, step.outputs[0].spec.nbytes)


def merge(program: Program) -> Program:
    options = program.options

    def merged(block: Block) -> Iterator[Step]:
        for matching, steps in groupby(block, lambda step: merge_class(step, options)):
            if matching is None:
                yield from steps
            else:
                yield from map(_as_one, _runs(tuple(steps), options.merge_limit))

    return program.with_blocks(merged)


def _runs(neighbours: Block, limit: int) -> Iterator[list[Step]]:
    """Cut before each collective that depends on one in its run, or would pass the limit."""
    run: list[Step] = []
    nbytes = 0
    for position, (step, before) in enumerate(
        zip(neighbours, dependencies(neighbours), strict=True)
    ):
        nbytes += whole_bytes(step)
        if run and (max(before, default=-1) >= position - len(run) or nbytes > limit):
            yield run
            run, nbytes = [], whole_bytes(step)
        run.append(step)
    yield run


def _as_one(run: list[Step]) -> Step:
    if len(run) == 1:
        return run[0]
    return Step(
        run[0].op.merged([step.op for step in run]),
        tuple(step.inputs[0] for step in run),
        tuple(step.outputs[0] for step in run),
        run[0].source,
        merged=tuple(run),
        bucket=run[0].bucket,
    )
