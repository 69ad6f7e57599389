"""`run --trace` and `run --profile`."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import click

from replicasim import _launch
from replicasim._cli.flags import stacked
from replicasim._cli.script import BadInput
from replicasim._reports.profile import profile_lines
from replicasim._reports.recording import EVENT_LIMIT, Recording
from replicasim._reports.trace import shortfall, trace_text
from replicasim._runtime import ending, recorder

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
    """Records the sessions from now on, if a flag asks for it. Of a job's ranks, only rank 0."""

    def __init__(self, trace: str | None, profile: bool, script: str) -> None:
        self._trace, self._profile = trace, profile
        self._recording: Recording | None = None
        self._process = os.getpid()
        if trace is None and not profile:
            return
        ending.last_words.append(self.finish)
        job = _launch.launched()
        if job and job.rank:
            return
        if trace is not None:
            # The script may change the working directory.
            self._path = Path(trace).absolute()
            if obstacle := _obstacle(self._path, script):
                message = f"Cannot write the trace to {trace!r}: {obstacle}."
                if job:
                    # Rank 0 alone finds this, and the others would wait for it.
                    ending.abort(BadInput.exit_code, message)
                raise BadInput(message)
        recorder.listener = self._recording = Recording(0 if trace is None else EVENT_LIMIT)

    def finish(self) -> bool:
        """Print and write, once. Returns False if the trace could not be written."""
        recording = self._recording
        # A child that the script forked comes this way too.
        if recording is None or os.getpid() != self._process:
            return True
        with recording.lock:
            if self._recording is None:
                return True
            self._recording = None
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
        try:
            _replace(self._path, trace_text(recording))
        except OSError as error:
            message = f"Error: Cannot write the trace to {self._trace!r}: {error.strerror}."
            click.echo(message, err=True)
            return False
        done = f"Wrote the trace to {self._trace}. Open it at https://ui.perfetto.dev"
        click.echo("\n".join(filter(None, [done, shortfall(recording)])), err=True)
        return True


def _obstacle(path: Path, script: str) -> str | None:
    """Why the file could not be written, found without touching it."""
    try:
        if path.is_dir():
            return "it is a directory"
        if path.exists() and os.path.exists(script) and path.samefile(script):
            return "it is the script"
        if path.exists() and not os.access(path, os.W_OK):
            return "it is read-only"
        if not _is_device(path):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        return error.strerror
    return None


def _is_device(path: Path) -> bool:
    """Such as a pipe or /dev/stdout, which is written to and never replaced."""
    return path.exists() and not path.is_file()


def _replace(path: Path, pieces: Iterable[str]) -> None:
    """Write a file whole or not at all."""
    if _is_device(path):
        with path.open("w") as device:
            device.writelines(pieces)
        return
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".trace-") as folder:
        draft = Path(folder, target.name)
        with draft.open("w") as file:
            file.writelines(pieces)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
