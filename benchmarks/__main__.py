"""The command line."""

import json
import os
import signal
import sys
from functools import partial

import click

from benchmarks import accuracy
from benchmarks.processes import BenchmarkError
from benchmarks.results import machine, print_table
from benchmarks.sections import (
    collectives,
    compiling,
    layers,
    memory,
    reorder,
    scale,
    start,
    torchrun,
    training,
)
from benchmarks.settings import PEERS, Settings

SECTIONS = {
    **{job: partial(training.measure, job) for job in training.CONTESTS},
    "layers": layers.measure,
    "torchrun": torchrun.measure,
    "collectives": collectives.measure,
    "reorder": reorder.measure,
    "memory": memory.measure,
    "start": start.measure,
    "compile": compiling.measure,
    "scale": scale.measure,
    "accuracy": accuracy.measure,
}


def comma_separated(kind: click.ParamType):
    def convert(context: click.Context, flag: click.Parameter, text: str | None) -> tuple | None:
        return text and tuple(kind(item.strip(), flag, context) for item in text.split(","))

    return convert


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option(
    "--replicas",
    metavar="N,...",
    callback=comma_separated(click.IntRange(min=2)),
    help="Replica counts for the jobs and collectives.  [default: 2,4,8]",
)
@click.option("--rounds", type=click.IntRange(min=1), help="Timed turns a side.  [default: 9]")
@click.option(
    "--peers",
    metavar="NAME,...",
    callback=comma_separated(click.Choice(PEERS)),
    help=f"What to compare the jobs with.  [default: {','.join(PEERS)}]",
)
@click.option(
    "--layers",
    "layer_names",
    metavar="TEXT,...",
    callback=comma_separated(click.STRING),
    help="Time only the layers whose names hold one of these, such as conv or gelu-bfloat16.",
)
@click.option("--quick", is_flag=True, help="A rough look: 4 replicas, 3 rounds, less work.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
def main(sections, replicas, rounds, peers, layer_names, quick, as_json) -> None:
    """Time replicasim beside its peers, in the sections named or else in all.

    Sides take short turns, round after round, so that they meet the same noise. Figures are
    medians. A missed target is reported; sides whose results differ are an error.
    """
    settings = Settings(
        replicas=replicas or ((4,) if quick else (2, 4, 8)),
        rounds=rounds or (3 if quick else 9),
        peers=peers or PEERS,
        quick=quick,
        layers=layer_names or (),
    )
    # Unwind, so that the sides are ended.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    click.echo(machine(), err=as_json)
    measured = {}
    try:
        for name in sections or SECTIONS:
            measured[name] = list(SECTIONS[name](settings))
            if not as_json:
                print_table(name, measured[name])
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        rows = {name: [row.as_json() for row in found] for name, found in measured.items()}
        click.echo(json.dumps({"machine": machine(), "sections": rows}, indent=1))


if __name__ == "__main__":
    # The sides inherit this environment, in which OpenBLAS should choose its own kernels.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    main()
