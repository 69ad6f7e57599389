"""`replicasim schedule`."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice

import click

from replicasim._cli.flags import replicas_flag
from replicasim._cli.inspecting import Subject, echo_json, inspecting_command, json_flag
from replicasim._reports.schedule import Json
from replicasim._reports.tables import table
from replicasim._support.words import byte_size, counted, printable, role_name

_HEADER = ("#", "op", "grouping", "bytes", "source", "tensors")
_MOST_PAIRS = 2
_BLOCKS = {
    "push_steps": "When weights are written",
    "steps": "In each run",
    "fetch_steps": "When weights are read",
}


@inspecting_command
@replicas_flag
@click.option("--collectives", is_flag=True, help="Show only the collectives.")
@click.option("--explain", is_flag=True, help="Say why collectives were not merged.")
@json_flag
def schedule(subject: Subject, collectives: bool, explain: bool, as_json: bool) -> None:
    """Show the steps that MODEL.py compiles to, without starting a replica.

    The script runs up to its first Session, or to its end, where its last Ir is taken. Of a script
    for torchrun, one step is recorded with fake tensors.
    """
    result = subject.inspect(merges_recording=True).schedule(explain)
    if collectives:
        result |= {key: _only_collectives(result[key]) for key in _BLOCKS}
    if as_json:
        echo_json(result)
        return

    replicas, roles = counted(result["replicas"], "replica"), result["roles"]
    where = f"in the {len(roles)} roles of {replicas}" if roles else f"on each of {replicas}"
    for key, title in _BLOCKS.items():
        if result[key]:
            click.secho(f"{title}, {where}:", bold=True)
            click.echo("\n".join(_table(result[key])) + "\n")
    for number, role in enumerate(roles):
        click.echo(
            f"{role_name(number, role['replicas']).capitalize()}: "
            f"{counted(len(role['variables']), 'variable')}, {_totals(role)}"
        )
    for key in ["before_merging", "after_merging"] + ["after_fusing"] * result["native_kernels"]:
        title = key.replace("_", " ").capitalize() + ":"
        click.echo(f"{title:16}{_totals(result[key])}{', at most in one role' if roles else ''}")


def _totals(totals: Json) -> str:
    return (
        f"{counted(totals['steps'], 'step')}, {counted(totals['mpi_calls'], 'MPI call')}, "
        f"{byte_size(totals['mpi_bytes'])}"
    )


def _only_collectives(steps: Sequence[Json]) -> list[Json]:
    """The collectives, and the loops and branches that hold them."""
    kept: list[Json] = []
    for step in reversed(steps):
        if step["grouping"] or (kept and kept[-1]["depth"] > step["depth"]):
            kept.append(step)
    return kept[::-1]


def _table(steps: Sequence[Json]) -> Iterator[str]:
    rows: list[Sequence[str]] = [_HEADER]
    for step in steps:
        indent = "  " * step["depth"]
        rows.append(_cells(step, str(step["index"]), indent))
        rows += [_cells(member, "", f"{indent}  + ") for member in step["members"]]
    # The tensors stay out of the table, or one long list of them would widen every row.
    aligned = zip(table([row[:-1] for row in rows], "><<><"), rows, strict=True)
    lines = (f"{line}  {printable(row[-1])}".rstrip() for line, row in aligned)
    yield next(lines)
    margin = " " * len(str(steps[-1]["index"]))
    for step in steps:
        yield click.style(next(lines), fg="cyan", bold=True) if step["mpi_calls"] else next(lines)
        yield from islice(lines, len(step["members"]))
        if "not_merged" in step:
            note = f"{margin}  {'  ' * step['depth']}  ^ {printable(step['not_merged'])}"
            yield click.style(note, fg="yellow")


def _cells(step: Json, number: str, indent: str) -> list[str]:
    words = [f"{step['branch']}:" if step.get("branch") else "", step["op"], step["reduction"]]
    words += [f"x {step['count']}" if "count" in step else "", "(reordered)" * step["reordered"]]
    if pairs := step["pairs"]:
        shown = [f"{source}->{destination}" for source, destination in pairs[:_MOST_PAIRS]]
        words.append(", ".join(shown + ["..."] * (len(pairs) > _MOST_PAIRS)))
    if step.get("members"):
        tensors = counted(len(step["members"]), "member")
    else:
        outputs = ", ".join(f"{t['name']} {t['dtype']}{t['shape']}" for t in step["outputs"])
        inputs = ", ".join(t["name"] for t in step["inputs"])
        tensors = " <- ".join(filter(None, [outputs, inputs]))
    return [
        number,
        indent + " ".join(filter(None, words)),
        step["grouping"]["text"] if step["grouping"] else "",
        byte_size(step["bytes"]) if tensors else "",
        f"{os.path.basename(step['file'])}:{step['line']}",
        tensors,
    ]
