"""`run --trace` and `run --profile`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from replicasim._cli.exits import BadInput
from replicasim._cli.flags import stacked
from replicasim._runtime.launch import abort, environment
from replicasim._support import script_context

# Every rank imports this module, so the reports are imported only where they are made.
if TYPE_CHECKING:
    from replicasim._reports.recording import Recording

profiling_flags = stacked(
    click.option(
        "--trace",
        metavar="FILE",
        help="Write a timeline of every replica's steps, to open in Perfetto.",
    ),
    click.option(
        "--profile",
        is_flag=True,
        help="Afterwards, print the time by op and by source line, and the slowest replica.",
    ),
)


class Profiler:
    """Records every later session, if a flag asks for it. In a job, only rank 0 records."""

    def __init__(self, trace: str | None, profile: bool, script: str) -> None:
        self._trace, self._profile = trace, profile
        self.recording: Recording | None = None
        self._process = os.getpid()
        if trace is None and not profile:
            return
        script_context.enter(on_abort=[self.finish])
        job = environment.launched()
        if job and job.rank:
            return
        from replicasim._cli.output import OutputFile
        from replicasim._reports.recording import EVENT_LIMIT, Recording

        if trace is not None:
            try:
                self._file = OutputFile(trace, inputs=[script])
            except BadInput as refusal:
                if job:
                    # Rank 0 alone finds this, and the others would wait for it.
                    abort.abort(refusal.exit_code, refusal.message)
                raise
        self.recording = Recording(0 if trace is None else EVENT_LIMIT)
        script_context.enter(listener=self.recording)

    @property
    def wanted(self) -> bool:
        return self._profile or self._trace is not None

    def finish(self) -> bool:
        """Print and write, once. Returns False if the trace could not be written."""
        recording = self.recording
        # A child that the script forked also calls this, and must not write.
        if recording is None or os.getpid() != self._process:
            return True
        from replicasim._reports.profile import profile_lines

        with recording.lock:
            if self.recording is None:
                return True
            self.recording = None
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            ran = [totals for totals in recording.totals.values() if totals.runs]
            if not ran:
                unwritten = f", and {self._trace} was not written" if self._trace else ""
                click.echo(f"No run was completed, so nothing was timed{unwritten}.", err=True)
                return True
            for totals in ran if self._profile else ():
                click.echo("\n".join(["", *profile_lines(totals)]), err=True)
            return self._trace is None or self._write(recording)

    def _write(self, recording: Recording) -> bool:
        from replicasim._reports.trace import shortfall, trace_text

        try:
            self._file.write_trace(trace_text(recording), shortfall(recording))
        except BadInput as refusal:
            refusal.show()
            return False
        return True
