"""A PyTorch script's recorded step, as the commands read it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from replicasim._analysis.findings.finding import Finding
from replicasim._ir.about import About
from replicasim._passes.buckets import merge_within_memory
from replicasim._passes.merge_roles import merge_in_roles
from replicasim._passes.pipeline import Compiled
from replicasim._program.bundle import Bundle
from replicasim._program.inlined import Inlined
from replicasim._program.options import Options
from replicasim._program.program import Program
from replicasim._reports.compilation import Compilation
from replicasim._support.garbage import collector_paused
from replicasim._torch.record import job
from replicasim._torch.record.findings import recorded_findings
from replicasim._torch.record.program import program_of
from replicasim._torch.record.replication import Replication

# The first step makes the optimiser's state, and in the second DDP lays out its buckets anew.
STEPS = 3
_TRACER = "replicasim._torch.record.tracer:Tracer"


class Recorded(Compilation):
    """It has no Ir, and so no tiles. `step` is the number of the step that was recorded."""

    _is_recorded = True

    def __init__(
        self, compiled: Compiled, step: int, about: About, check: Callable[[], list[Finding]] | None
    ) -> None:
        self._compiled, self._program, self.step = compiled, compiled.program, step
        self._described, self.check = about, check

    @property
    def _is_checked(self) -> bool:
        return self.check is not None

    def findings(self, equal_streams: Iterable[Any] = ()) -> list[Finding]:
        return self.check() if self.check else []


def on_ranks(path: str, args: Sequence[str], ranks: int, options: Options) -> Recorded:
    """Record real ranks, with the values that `check` needs."""
    traces = job.record(job.Request(path, args, ranks, STEPS, _TRACER, (True,)))
    with collector_paused():
        replication = Replication(traces)
        compiled = _compiled(program := program_of(traces, ranks, options, replication), program)
    check = partial(recorded_findings, compiled, traces, replication)
    return Recorded(compiled, traces[0].number, About(), check)


def at_scale(path: str, args: Sequence[str], ranks: int, options: Options) -> Recorded:
    """Record one rank of each role, with fake tensors and a fake process group."""
    traces = job.record_roles(job.Request(path, args, ranks, STEPS, _TRACER, (False,)))
    with collector_paused():
        written = program_of(traces, ranks, options, None)
        merged = merge_in_roles(written, partial(merge_within_memory, measured={}))
    about = About(kernels="compiled") if traces[0].is_compiled else About()
    return Recorded(_compiled(written, merged), traces[0].number, about, None)


def _compiled(written: Program, program: Program) -> Compiled:
    return Compiled(Inlined(written, {}), written, program, Bundle())
