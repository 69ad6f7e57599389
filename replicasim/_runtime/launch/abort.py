"""Ending every rank of a job from one of them, with the cause reported once."""

import os
import posix
import signal
import sys
import time
from collections.abc import Sequence
from types import TracebackType
from typing import NoReturn

from replicasim._runtime.launch import environment
from replicasim._support import script_context

INTERRUPTED = 128 + signal.SIGINT


def abort(code: int, message: str = "") -> NoReturn:
    """End the job. This works from any thread, and before MPI has started."""
    try:
        if message:
            print(f"replicasim: {message}", file=sys.stderr)
        for hook in script_context.current().on_abort:
            hook()
        sys.stdout.flush()
        sys.stderr.flush()
        # A launcher stops passing output on as soon as it hears of an abort.
        time.sleep(0.1)
        _tell_launcher(code)
    finally:
        # Not by way of `os`, where the commands that inspect a script catch its own exits.
        posix._exit(code)


def abort_in_turn(code: int, message: str, ranks: Sequence[int]) -> NoReturn:
    """End the job for a fault that all these ranks may find. The first of them reports it."""
    for hook in script_context.current().on_fault:
        hook(message)
    job = environment.launched()
    if job and (turn := ranks.index(job.rank)):
        time.sleep(2 + 2 * turn / len(ranks))
    abort(code, message)


def _tell_launcher(code: int) -> None:
    """A plain exit before MPI_Init would leave the other ranks waiting in theirs for ever."""
    import shutil
    import subprocess

    place, mpi = environment.placement(), sys.modules.get("mpi4py.MPI")
    launcher = place.launcher if place else None
    if launcher == "srun" and shutil.which("scancel"):
        # Slurm's plugins take an abort only once MPI has started, and then do just this.
        step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
        subprocess.run(["scancel", "--signal=KILL", step], timeout=10, check=False)
    elif launcher in ("MPICH", "PMI") and "PMI_FD" in os.environ:
        # MPI_Abort, in the launcher's own protocol.
        os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={code}\n".encode())
        time.sleep(1)
    elif mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(code)


def abort_on_exceptions() -> None:
    """Make an exception that escapes the script on any rank end them all."""
    report, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if os.getpid() != pid:
            # An exception in a forked child does not end the job.
            report(kind, error, frames)
            return
        # Every rank may have raised it. The first report ends the job, so higher ranks wait longer.
        job = environment.launched()
        if job and job.rank:
            delay = 10 if script_context.current().on_abort else 1.5
            time.sleep(delay + 1.5 * job.rank / job.size)
        report(kind, error, frames)
        abort(INTERRUPTED if kind is KeyboardInterrupt else 1)

    sys.excepthook = hook
