"""Run neighbouring collectives that match as one MPI call."""

from collections.abc import Hashable, Iterator

from replicasim._analysis.dependencies import Footprint, dependencies
from replicasim._program.options import Options
from replicasim._program.program import Block, Program, Step


def merge_class(step: Step, options: Options) -> Hashable:
    """What collectives must share to merge, or None for a step that is to be left alone."""
    op = step.op
    if step.shared or not (
        op.traffic and step.grouping and op.merge_key and op.traffic.kind in options.merge_kinds
    ):
        return None
    names = (step.inputs[0].name, step.outputs[0].name)
    if options.merge_only is not None and not any(name in options.merge_only for name in names):
        return None
    return op.merge_key, step.inputs[0].spec.dtype, step.bucket


def whole_bytes(step: Step) -> int:
    """What a collective counts for against the merge limit: the size of its whole tensor."""
    return max(step.inputs[0].spec.nbytes, step.outputs[0].spec.nbytes)


def merge(program: Program) -> Program:
    options = program.options
    known: dict[Step, Footprint] = {}

    def merged(block: Block) -> Iterator[Step]:
        run: list[Step] = []
        run_class, run_bytes = None, 0
        before = dependencies(block, known)
        for position, step in enumerate(block):
            step_class = merge_class(step, options)
            if run and (
                step_class != run_class
                or max(before[position], default=-1) >= position - len(run)
                or run_bytes + whole_bytes(step) > options.merge_limit
            ):
                yield _as_one(run)
                run, run_bytes = [], 0
            if step_class is None:
                yield step.with_blocks(merged)
            else:
                run.append(step)
                run_class, run_bytes = step_class, run_bytes + whole_bytes(step)
        if run:
            yield _as_one(run)

    return program.with_blocks(merged)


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
