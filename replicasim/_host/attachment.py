"""A session's program while replicas hold it."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from replicasim import _launch
from replicasim._arrays import Array
from replicasim._compiler.program import Program
from replicasim._host.streams import HostStreams, Post
from replicasim._host.variables import HostVariables
from replicasim._ir.ir import Ir
from replicasim._ir.streams import Stream
from replicasim._ir.variables import Variable
from replicasim._runtime.replica import BlockName
from replicasim._runtime.report import Report, raise_failure
from replicasim._runtime.start import crew_for
from replicasim.errors import ProgramError


class Attachment:
    def __init__(
        self, ir: Ir, program: Program, streams: HostStreams, variables: HostVariables
    ) -> None:
        self._ir, self._program, self._variables = ir, program, variables
        self._crew = crew_for(program)
        self._post = Post(streams, program)
        self._loaded = self._crew.load(program)
        self._command = partial(self._crew.command, self._loaded)
        self._runs = 0
        # Whether a run has changed the replicas' variables since they were last fetched.
        self.stale = False

    @property
    def is_lost(self) -> bool:
        """Whether the replicas are gone, and the session has been told."""
        return self._crew.lost is not None

    def push(self) -> None:
        """Copy every variable to the replicas."""
        self._write(None)
        self._mark(stale=False)

    def push_only(self, variables: Iterable[Variable]) -> None:
        """Copy some variables to the replicas, and leave the others as they are there."""
        self._run_block("fetch")
        self._write(list(variables))

    def fetch(self) -> None:
        if (variable := self._variables.read_only) is not None:
            raise ProgramError(
                f"The weights cannot be fetched: '{variable.name}' is a read-only memory map."
            )
        self._run_block("fetch")
        self._variables.fetch(self._command)
        self._mark(stale=False)

    def run(self, inputs: Mapping[Stream, Array], outputs: Mapping[Stream, Array]) -> None:
        post = self._post
        post.pack(inputs)
        reports = self._crew.run(self._loaded, post.inboxes, post.outboxes, post.check_promises)
        self._runs += 1
        self._mark(stale=True)
        if any(reports):
            self._relay(reports)
        instance = self._ir._instance
        post.unpack(outputs, [reports[instance.rank]] if instance else reports)
        if self._program.options.verify and self._program.replicas > 1:
            self._variables.verify(self._command("checksums"), self._runs)

    def close(self, cause: BaseException | None) -> None:
        self._crew.close(self._loaded, cause)

    def _write(self, variables: Sequence[Variable] | None) -> None:
        self._variables.push(self._command, variables)
        if self._crew.in_lockstep and self._variables.read_only is None:
            # Rank 0's data was written, so the other ranks' host copies must become that too.
            self._variables.fetch(self._command, variables)
        self._run_block("push")

    def _run_block(self, name: BlockName) -> None:
        if getattr(self._program, name):
            self._relay(self._command("run", [[name]] * self._program.replicas))

    def _relay(self, reports: Sequence[Report | None]) -> None:
        """Print what the replicas printed, and raise what they raised."""
        lines = [
            f"[replica {replica}] {text}\n" if len(reports) > 1 else f"{text}\n"
            for replica, report in enumerate(reports)
            for text in (report.printed if report else ())
        ]
        if lines and _launch.speaks():
            # PopXL writes to the descriptor, wherever sys.stderr has been pointed.
            sys.stderr.flush()
            with open(2, "w", encoding="utf-8", closefd=False) as stderr:
                stderr.writelines(lines)
        raise_failure(reports)

    def _mark(self, stale: bool) -> None:
        self.stale, self._ir._in_sync = stale, not stale
