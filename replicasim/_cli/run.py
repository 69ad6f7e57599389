"""`replicasim run`."""

import os
import sys
from typing import Any, NoReturn

import click

from replicasim._cli.exits import BadInput
from replicasim._cli.flags import compile_flags, replicas_flag, take_overrides
from replicasim._cli.profiling import Profiler, profiling_flags
from replicasim._cli.script import Script, script_arguments, script_command, show_users_traceback
from replicasim._program.options import Options
from replicasim._runtime.launch import abort, environment, start
from replicasim._support import script_context
from replicasim._support.garbage import collector_paused
from replicasim._support.scripts import flush_each_line
from replicasim._support.words import counted


@script_command
@replicas_flag
@click.option("--spmd", is_flag=True, help="Run the script on every rank, not on one host.")
@click.option(
    "--torch/--no-torch",
    "for_torch",
    default=None,
    help="Run it as torchrun would.  [default: if it uses torch.distributed and not PopXL]",
)
@compile_flags
@click.option(
    "--verify",
    is_flag=True,
    default=None,
    help="After each run, stop if a variable differs between replicas that should agree.",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help=f"Give up on a replica stuck or silent for this long.  [default: {Options.timeout:g}]",
)
@profiling_flags
@script_arguments
def run(
    model: str,
    args: tuple[str, ...],
    spmd: bool,
    for_torch: bool | None,
    trace: str | None,
    profile: bool,
    **flags: Any,
) -> int:
    """Run MODEL.py as Python would, with `popxl` importable.

    Under mpirun, rank 0 runs the script and all ranks are its replicas. Without a launcher, each
    Session starts the ranks that it needs. ARGS go to the script.

    A script for torchrun runs on every rank, with MPI in place of NCCL and CPUs in place of GPUs.
    """
    replicas, job = flags.pop("replicas"), environment.launched()
    script = Script("run", model, args, replicas, take_overrides(flags))
    if job and replicas and replicas > job.size:
        from replicasim._runtime.launch.launcher import relaunch_command

        raise click.ClickException(
            f"-n asks for {replicas} replicas, but the launcher started "
            f"{counted(job.size, 'rank')}. Start it with:\n  {relaunch_command(replicas)}"
        )
    profiler = Profiler(trace, profile, model)
    if script.is_for_torch() if for_torch is None else for_torch:
        from replicasim._cli import torchrun

        torchrun.check_request(script)
        if not job:
            _restart_on_ranks(replicas or 1)
        return torchrun.run_rank(script, profiler)
    if spmd and not job and replicas and replicas > 1:
        script.read()
        _restart_on_ranks(replicas)

    sys.excepthook = show_users_traceback
    # Never left, since the script's threads and exit handlers may open sessions after it returns.
    script_context.enter(**script.settings())
    if job:
        flush_each_line()

    def run_script() -> int:
        # The ranks that only serve the host need neither the compiler nor the checks.
        with collector_paused():
            from replicasim._cli.findings import FaultWarnings

        script_context.enter(
            on_session=[lambda ir, _: script.hint_at_ignored_flags(ir), FaultWarnings()]
        )
        script.hint_at_misplaced_flags()
        code = script.run()
        return code if profiler.finish() else code or BadInput.exit_code

    if job and spmd:
        script.read()
        start.spmd_controller()
        abort.abort_on_exceptions()
    return run_script() if spmd else start.host_job(run_script)


def _restart_on_ranks(ranks: int) -> NoReturn:
    from replicasim._runtime.launch import launcher

    start.check_launchable(ranks)
    command = [*launcher.library().local_command(ranks), sys.executable, *sys.orig_argv[1:]]
    os.execv(command[0], command)
