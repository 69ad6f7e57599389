"""`replicasim run` for a script that was written for `torchrun`."""

import atexit
import os
import shlex
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import TracebackType
from typing import NoReturn

import click

from replicasim._cli.exits import BadInput
from replicasim._cli.profiling import Profiler
from replicasim._cli.script import Script, show_users_traceback
from replicasim._runtime.launch import abort, environment
from replicasim._support.scripts import flush_each_line
from replicasim._support.words import counted
from replicasim._torch.environment import join_peers


def check_request(script: Script) -> None:
    """Refuse what cannot be done, before any rank imports PyTorch."""
    script.read()
    job = environment.launched()
    if unusable := sorted(script.overrides.keys() - {"verify", "timeout"}):
        _refuse(
            f"{script.path} is a PyTorch script, which replicasim does not compile, so it cannot "
            f"take flags for these options: {', '.join(unusable)}."
        )
    if job and script.replicas not in (None, job.size):
        _refuse(
            f"A PyTorch script runs on every rank, but -n is {script.replicas} and the launcher "
            f"started {counted(job.size, 'rank')}."
        )
    require_torch(script, _refuse)


def require_torch(script: Script, refuse: Callable[[str], NoReturn] | None = None) -> None:
    if not find_spec("torch"):
        message = (
            f"{script.path} needs PyTorch. Install it with:\n"
            f"  {shlex.quote(sys.executable)} -m pip install 'replicasim[torch]'"
        )
        raise refuse(message) if refuse else BadInput(message)


def _refuse(message: str) -> NoReturn:
    if job := environment.launched():
        abort.abort_in_turn(BadInput.exit_code, message, range(job.size))
    raise BadInput(message)


def run_rank(script: Script, profiler: Profiler) -> int:
    """Run the script as one rank of the job."""
    flush_each_line()
    peers = join_peers(script.overrides.get("timeout"))
    from replicasim._torch import distributed, gpus, timing
    from replicasim._torch.rank import Rank
    from replicasim._torch.verify import Verifier

    timer = timing.Timer(peers.size) if profiler.wanted else None
    distributed.install(Rank(peers, [timer] if timer else []))
    notice = "replicasim: CPUs stand in for the GPUs that this script asks for."
    gpus.install(lambda: script.say_once(notice))
    verifier = Verifier(peers) if script.overrides.get("verify") else None

    def show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        gpus.explain(error)
        click.echo(f"replicasim: rank {peers.rank} failed.", err=True)
        show_users_traceback(kind, error, frames)

    def leave(process: int) -> None:
        if os.getpid() != process:
            return
        timed = timer.finish() if timer else None
        peers.leave()
        if verifier and peers.rank == 0:
            verifier.report()
        if timed and (timings := peers.gather(timed)) and profiler.recording:
            timing.record(profiler.recording, timings)
        if not profiler.finish():
            abort.abort(BadInput.exit_code)

    sys.excepthook = show
    abort.abort_on_exceptions()
    # Registered first, so that it runs after the script's threads and its own exit handlers.
    atexit.register(leave, process := os.getpid())
    script.hint_at_misplaced_flags()
    if (code := script.run()) and os.getpid() == process:
        abort.abort_in_turn(code, f"rank {peers.rank} exited with code {code}.", range(peers.size))
    return code
