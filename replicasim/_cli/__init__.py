"""The `replicasim` command."""

import sys

import click

import replicasim
from replicasim import _launch
from replicasim._cli.calibrate import calibrate
from replicasim._cli.check import check
from replicasim._cli.estimate import estimate
from replicasim._cli.groups import groups
from replicasim._cli.report import report
from replicasim._cli.run import run
from replicasim._cli.schedule import schedule
from replicasim._cli.tiles import tiles
from replicasim.errors import LaunchError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(replicasim.__version__, prog_name="replicasim")
def cli() -> None:
    """Run and inspect PopXL programs on CPUs, with an MPI rank for each replica.

    \b
      replicasim run -n 4 model.py
      mpirun -n 4 python -m replicasim run model.py
      replicasim schedule -n 4 model.py
    """


for command in (
    run,
    check,
    schedule,
    groups,
    tiles,
    estimate,
    calibrate,
    report,
):
    cli.add_command(command)


def main() -> None:
    try:
        sys.exit(cli.main(prog_name="replicasim", standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except (click.ClickException, LaunchError) as error:
        # Every rank meets these alike. One reports, and the others must not end the job first.
        if not _launch.first_on_machine():
            sys.exit(0)
        shown = (
            error if isinstance(error, click.ClickException) else click.ClickException(str(error))
        )
        shown.show()
        sys.exit(shown.exit_code)
