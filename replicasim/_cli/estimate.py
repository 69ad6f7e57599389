"""`replicasim estimate`."""

from collections.abc import Sequence

import click

from replicasim._cli.exits import BadInput
from replicasim._cli.flags import stacked
from replicasim._cli.inspecting import Subject, echo_json, inspecting_command, json_flag
from replicasim._cli.numbers import Count, Counts
from replicasim._cli.output import OutputFile
from replicasim._cli.script import ignored_counts
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.machine import DEFAULT, Machine, MachineFileError, load
from replicasim._cost.prices import KERNELS
from replicasim._cost.simulation import OVERLAPS
from replicasim._reports import estimate as report
from replicasim._reports import estimate_text as text
from replicasim._reports.forecast import Forecast
from replicasim._reports.forecast_trace import TRACE_SPANS, ForecastTrace
from replicasim._reports.schedule import Json
from replicasim._support.words import printable

_MOST_REPLICAS = 2**20
_SAME_TOKENS = (
    "--tokens is used for every count. If the batch grows with the replicas, tokens a second are "
    "right for only one of them."
)


overlap_flags = stacked(
    click.option(
        "--overlap",
        type=click.Choice(list(OVERLAPS)),
        help="The collectives that may run beside compute: data is those of weights and gradients, "
        "and model those of activations.  [default: all]",
    ),
    click.option("--no-overlap", is_flag=True, help="The same as --overlap none."),
)

machine_flags = stacked(
    click.option(
        "--machine",
        "machine_name",
        metavar="NAME|FILE",
        help="An accelerator, such as h100 or a100-80gb, or a machine file.  "
        "[default: a cluster of 8-core CPU nodes]",
    ),
    click.option(
        "--kernels",
        type=click.Choice(KERNELS),
        help="How an accelerator runs elementwise ops.  [default: eager, or the plan's]",
    ),
    overlap_flags,
    click.option(
        "--tokens",
        type=Count(10**18),
        help="The tokens in one run over all replicas, to give tokens a second.",
    ),
)


def chosen_machine(name: str | None, **needs_accelerator: object) -> Machine | Accelerator:
    """The machine of `--machine`. The other flags are refused if they are given for CPUs."""
    try:
        machine = DEFAULT if name is None else load(name)
    except OSError as error:
        raise _bad_machine(f"Cannot open {name!r}: {error.strerror}.") from None
    except MachineFileError as error:
        raise _bad_machine(f"Cannot use {name!r}: {error}") from None
    given = [name for name, value in needs_accelerator.items() if value is not None]
    if given and isinstance(machine, Machine):
        raise BadInput(f"--{given[0]} needs an accelerator. Add one, such as --machine h100.")
    return machine


def _bad_machine(message: str) -> click.BadParameter:
    return click.BadParameter(message, param_hint=["--machine"])


def chosen_overlap(overlap: str | None, no_overlap: bool, machine: Machine | Accelerator) -> str:
    if isinstance(machine, Machine) and overlap not in (None, "none"):
        raise BadInput(f"--overlap {overlap} needs an accelerator, since nothing overlaps on CPUs.")
    if no_overlap and overlap not in (None, "none"):
        raise BadInput(f"--no-overlap contradicts --overlap {overlap}. Drop one of the two.")
    return "none" if no_overlap else overlap or "all"


@inspecting_command
@click.option(
    "-n",
    "--replicas",
    "counts",
    type=Counts(_MOST_REPLICAS),
    metavar="N,...",
    help="Build the script once for each count, which replicasim.available_replicas() gives it.",
)
@machine_flags
@click.option("--trace", metavar="FILE", help="Write the predicted timeline, to open in Perfetto.")
@json_flag
def estimate(
    subject: Subject,
    counts: list[int] | None,
    machine_name: str | None,
    kernels: str | None,
    overlap: str | None,
    no_overlap: bool,
    tokens: int | None,
    trace: str | None,
    as_json: bool,
) -> None:
    """Predict the time, traffic and memory of a run of MODEL.py, without starting a replica.

    \b
      replicasim estimate -n 64 --machine h100 --trace step.json model.py
      replicasim estimate -n 8,64,1024 --machine cluster.json model.py
    """
    machine = chosen_machine(machine_name, kernels=kernels, tokens=tokens, trace=trace)
    overlap = chosen_overlap(overlap, no_overlap, machine)
    if trace is not None and counts and counts[1:]:
        raise BadInput("--trace draws one run, so give -n one count.")
    inputs = filter(None, [subject.script.path, machine_name])
    file = None if trace is None else OutputFile(trace, inputs)

    estimates: dict[int, Json] = {}
    ignored: dict[int, list[int]] = {}
    for count in counts or (None,):
        compilation = subject.inspect_with(replicas=count)
        replicas, about = compilation.replicas, compilation._about(kernels, tokens)
        if count and count != replicas:
            ignored.setdefault(replicas, []).append(count)
        if count != replicas and replicas in estimates:
            continue
        if isinstance(machine, Machine) or as_json:
            estimates[replicas] = report.estimate(compilation._compiled, machine, about, overlap)
        # The text has no use for the unmerged program, which takes as long again.
        if isinstance(machine, Accelerator) and (file or not as_json):
            spans = TRACE_SPANS if file else 0
            forecast = Forecast(compilation._program, machine, about, overlap, spans)
            estimates.setdefault(replicas, forecast.figures())

    warnings = [ignored_counts(asked, replicas) for replicas, asked in ignored.items()]
    if tokens and len(estimates) > 1:
        warnings.append(_SAME_TOKENS)
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
    entries = list(estimates.values())
    has_roles = any(entry["roles"] for entry in entries)
    assumptions = report.assumptions(machine, has_roles, about.kernels, overlap)
    if as_json:
        described = {"machine": machine.as_json(), "assumptions": assumptions, "warnings": warnings}
        echo_json({"estimates": entries} | described)
    else:
        _print(entries, machine, assumptions)
    if file:
        drawn = ForecastTrace(forecast)
        file.write_trace(drawn.text(), drawn.shortfall)


def _print(entries: Sequence[Json], machine: Machine | Accelerator, assumptions: list[str]) -> None:
    if isinstance(machine, Machine):
        click.secho("Estimates for one run, on one replica:", bold=True)
        click.echo("\n".join(text.cpu_table(entries)) + "\n")
        if any(entry["extrapolated"] for entry in entries):
            click.echo("* More replicas than were measured.")
    else:
        for entry in entries:
            click.secho(f"{text.title(entry, machine.label)}:", bold=True)
            click.echo("\n".join(text.accelerator_lines(entry)) + "\n")
        if entries[1:]:
            click.secho("Side by side:", bold=True)
            click.echo("\n".join(text.scaling_table(entries)) + "\n")
    for assumption in assumptions:
        click.echo(click.wrap_text(printable(assumption), 100, "- ", "  "))
