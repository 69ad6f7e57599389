"""The passes that follow once the order of the steps is settled."""

from replicasim._analysis.lifetimes import Timeline
from replicasim._passes.fuse_updates import fuse_updates
from replicasim._passes.lower import lower
from replicasim._passes.memory import plan_memory
from replicasim._program.program import Program


def finish(program: Program, timeline: Timeline | None = None) -> Program:
    return lower(fuse_updates(plan_memory(program, timeline)))
