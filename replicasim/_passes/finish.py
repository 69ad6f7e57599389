"""The passes that follow once the order of the steps is settled."""

from replicasim._analysis.lifetimes import Timeline
from replicasim._passes.fuse_updates import fuse_updates
from replicasim._passes.lower import lower, scratch_bytes
from replicasim._passes.memory import peak_bytes, plan_memory
from replicasim._program.program import Program


def finish(program: Program, timeline: Timeline | None = None) -> Program:
    return lower(fuse_updates(plan_memory(program, timeline)))


def finished_peak(program: Program, timeline: Timeline | None = None) -> int:
    """`peak_bytes` of the finished program, for one that is only to be measured."""
    planned = fuse_updates(plan_memory(program, timeline))
    return peak_bytes(planned) + scratch_bytes(planned)
