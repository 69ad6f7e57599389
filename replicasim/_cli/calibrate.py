"""`replicasim calibrate`."""

import json
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from replicasim._cli.flags import replicas_option
from replicasim._cli.output import OutputFile
from replicasim._cli.script import show_users_traceback
from replicasim._cost import calibration
from replicasim._runtime.launch import start
from replicasim._support import script_context
from replicasim._support.words import counted, printable

_MOST_NOISE = 0.25


@click.command()
@replicas_option(
    "The ranks to measure with: as many as a node will hold.  [default: the launcher's, or 2]"
)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="FILE",
    help="Where to write the description, as JSON.",
)
def calibrate(replicas: int | None, output: str) -> int:
    """Measure this machine, for `replicasim estimate --machine FILE`.

    It times small programs on real ranks for some 20 seconds, so keep the machine otherwise idle.
    Edit the file to describe a cluster.
    """
    count = replicas or script_context.available_replicas(2)
    start.check_launchable(count)
    sys.excepthook = show_users_traceback

    def measure() -> int:
        file = OutputFile(output)
        with _progress(f"Measuring with {counted(count, 'replica')}") as advance:
            machine, noise = calibration.calibrate(count, advance)
        comment = f"Measured on {socket.gethostname()}."
        if count == machine.node.replicas:
            assumed = "between_nodes" if count > 1 else "the two links"
            comment += f" The figures for {assumed} are assumed: no message went that way."
        text = json.dumps({"comment": comment} | machine.as_json(), indent=2)
        file.write([f"{text}\n".encode()])
        click.echo(f"Wrote {printable(output)}. {comment}")
        if noise > _MOST_NOISE:
            click.echo(
                f"warning: times varied by {noise:.0%} from round to round. "
                "Other work disturbs calibration, so if some was running, calibrate again.",
                err=True,
            )
        return 0

    return start.host_job(measure)


@contextmanager
def _progress(title: str) -> Iterator[Callable[[float], object]]:
    """Where there is no terminal to redraw it on, as under mpirun, it is printed at each tenth."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), auto_refresh=False) as bar:
        task = bar.add_task(title, total=1)

        def advance(fraction: float) -> None:
            new_tenth = int(10 * bar.tasks[0].completed) < int(10 * fraction) < 10
            bar.update(task, completed=fraction, refresh=True)
            if new_tenth and not bar.console.is_interactive:
                bar.console.print(bar.get_renderable())

        yield advance
