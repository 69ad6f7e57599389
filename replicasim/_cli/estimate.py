"""`replicasim estimate`."""

from collections.abc import Sequence
from typing import Any

import click

from replicasim._cli.inspecting import Subject, echo_json, inspecting_command, json_flag
from replicasim._cli.numbers import Counts
from replicasim._cli.script import ignored_counts
from replicasim._cost.machine import DEFAULT, Machine, MachineFileError, load
from replicasim._reports import estimate as report
from replicasim._reports.schedule import Json
from replicasim._reports.tables import table
from replicasim._support.words import byte_size, duration

_MOST_REPLICAS = 2**20
_HEADER = (
    "replicas",
    "",
    "step",
    "compute",
    "communication",
    "host",
    "MPI calls",
    "bytes sent",
    "peak memory",
)


class MachineFile(click.ParamType):  # type: ignore[type-arg]
    name = "file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return load(value)
        except OSError as error:
            self.fail(f"Cannot open {value!r}: {error.strerror}.", param, ctx)
        except MachineFileError as error:
            self.fail(f"Cannot use {value!r}: {error}", param, ctx)


MACHINE_HELP = "A description from `replicasim calibrate`.  [default: a cluster of 8-core nodes]"


@inspecting_command
@click.option(
    "-n",
    "--replicas",
    "counts",
    type=Counts(_MOST_REPLICAS),
    metavar="N,...",
    help="Build the script once for each count, which replicasim.available_replicas() gives it.",
)
@click.option("--machine", type=MachineFile(), help=MACHINE_HELP)
@json_flag
def estimate(
    subject: Subject, counts: list[int] | None, machine: Machine | None, as_json: bool
) -> None:
    """Predict the time, traffic and memory of a run of MODEL.py, without starting a replica.

    \b
      replicasim estimate -n 8,64,1024 --machine cluster.json model.py
    """
    machine = machine or DEFAULT
    estimates: dict[int, Json] = {}
    ignored: dict[int, list[int]] = {}
    for count in counts or (None,):
        compilation = subject.inspect_with(replicas=count)
        replicas = compilation.replicas
        if count and count != replicas:
            ignored.setdefault(replicas, []).append(count)
        if count == replicas or replicas not in estimates:
            estimates[replicas] = compilation.estimate(machine)

    warnings = [ignored_counts(asked, replicas) for replicas, asked in ignored.items()]
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
    assumptions = report.assumptions(machine, any(entry["roles"] for entry in estimates.values()))
    if as_json:
        described = {"machine": machine.as_json(), "assumptions": assumptions, "warnings": warnings}
        echo_json({"estimates": list(estimates.values())} | described)
        return
    click.secho("Estimates for one run, on one replica:", bold=True)
    click.echo("\n".join(_table(list(estimates.values()))) + "\n")
    if any(entry["extrapolated"] for entry in estimates.values()):
        click.echo("* More replicas than were measured.")
    for assumption in assumptions:
        click.echo(click.wrap_text(assumption, 100, "- ", "  "))


def _table(estimates: Sequence[Json]) -> list[str]:
    rows: list[Sequence[str]] = [_HEADER]
    for entry in estimates:
        # The underscore keeps the digits in line, since the table would drop a space.
        label = f"{entry['replicas']:,}{'*' if entry['extrapolated'] else '_'}"
        rows += [(label, "merged", *_cells(entry)), ("", "unmerged", *_cells(entry["unmerged"]))]
    return [line.replace("_", " ") for line in table(rows, ">" * len(_HEADER))]


def _cells(figures: Json) -> list[str]:
    parts = ("step", "compute", "communication", "host")
    return [
        *(duration(figures[f"{part}_seconds"]) for part in parts),
        f"{figures['mpi_calls']:,}",
        byte_size(figures["bytes_sent"]),
        byte_size(figures["peak_memory_bytes"]),
    ]
