"""The `replicasim` command."""

import shlex
from importlib import import_module
from typing import Any

import click

import replicasim
from replicasim._cli.exits import BadInput, reporting_failures
from replicasim._runtime.launch.limits import few_blas_threads
from replicasim._support.garbage import kept_until_exit
from replicasim.errors import LaunchError

# In the order that the help lists them.
_SUMMARIES = {
    "run": "Run a script, with an MPI rank for each replica.",
    "check": "Find misused collectives and shards, without running.",
    "compare": "Find the first line where N replicas differ from one.",
    "schedule": "Show the compiled steps and MPI calls.",
    "tiles": "Show memory per tile, and how shards are ordered.",
    "estimate": "Predict time, traffic and memory at any replica count.",
    "plan": "Rank the plans that fit a cluster, or a script's settings.",
    "report": "Put the findings, schedule, memory and estimate on a web page.",
    "calibrate": "Measure this machine, for estimates.",
    "groups": "Draw a grouping of replicas.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name.endswith(".py"):
            ctx.fail(f"A command goes before the script: replicasim run {shlex.quote(cmd_name)}")
        # Each rank of `run` comes through here, and needs no other command. For a misspelt name,
        # Click looks for a similar one among those added.
        for name in [cmd_name] if cmd_name in _SUMMARIES else _SUMMARIES:
            self.add_command(command := getattr(import_module(f"{__name__}.{name}"), name))
            command.short_help = _SUMMARIES[name]
        return super().get_command(ctx, cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with reporting_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with reporting_failures():
            try:
                ctx.exit(super().invoke(ctx) or 0)
            except LaunchError as error:
                # `run` ends as Python does when the script's own Session raises this.
                kind = click.ClickException if ctx.invoked_subcommand == "run" else BadInput
                raise kind(str(error)) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(replicasim.__version__, prog_name="replicasim")
def cli() -> None:
    """Run and inspect PopXL programs on CPUs, with an MPI rank for each replica.

    \b
      replicasim run -n 4 model.py
      mpirun -n 4 python -m replicasim run model.py
      replicasim check -n 1024 model.py

    Options go before the script; what follows it goes to the script. Each command has --help.
    """


def main() -> None:
    # Every command needs most of what `run` imports, and under mpirun every rank comes here.
    with kept_until_exit(), few_blas_threads():
        import_module(f"{__name__}.run")
    cli.main(prog_name="replicasim")
