"""Running a PyTorch script at two counts of ranks, and having the runs judged."""

from collections.abc import Mapping, Sequence

from replicasim._compare.capture import Kind, NotComparable
from replicasim._compare.comparison import Comparison
from replicasim._compare.judge.layouts import Declared, check_names
from replicasim._compare.judge.verdict import judge
from replicasim._compare.pytorch.advice import advised
from replicasim._compare.pytorch.merge import capture
from replicasim._compare.pytorch.trace import Trace
from replicasim._support.words import counted
from replicasim._torch.record import job

_TRACER = "replicasim._compare.pytorch.tracer:Tracer"


def compare_ranks(
    path: str,
    args: Sequence[str],
    counts: tuple[int, int],
    steps: int,
    declared: Mapping[str, Declared],
) -> Comparison:
    """The first count is the reference's."""
    return compare_traces([traces_of(path, args, count, steps) for count in counts], declared)


def compare_traces(runs: Sequence[Sequence[Trace]], declared: Mapping[str, Declared]) -> Comparison:
    counts = list(map(len, runs))
    made = [min(trace.steps for trace in traces) for traces in runs]
    reference, subject = (capture(traces, min(made)) for traces in runs)
    named = (
        t for run in (reference, subject) for t in run.tensors if t.kind is not Kind.INTERMEDIATE
    )
    check_names(declared, {tensor.name for tensor in named})
    found = judge(reference, subject, declared)
    if found and made[0] != made[1]:
        raise NotComparable(
            f"The script makes {counted(made[0], 'step')} on {counted(counts[0], 'rank')} and "
            f"{made[1]} on {counts[1]}. To compare only the first, pass --steps {min(made)}."
        )
    return advised(found, subject, runs[1])


def traces_of(path: str, args: Sequence[str], ranks: int, steps: int) -> list[Trace]:
    try:
        return job.record(job.Request(path, args, ranks, steps, _TRACER, (steps,)))
    except (job.NotRecorded, job.CallFault) as reason:
        raise NotComparable(f"The run on {counted(ranks, 'rank')} failed.\n{reason}") from None
