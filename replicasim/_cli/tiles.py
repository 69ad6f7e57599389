"""`replicasim tiles`."""

from collections.abc import Iterator, Sequence

import click

from replicasim._cli.exits import BadInput, as_bad_input
from replicasim._cli.flags import replicas_flag
from replicasim._cli.inspecting import Subject, echo_json, inspecting_command, json_flag
from replicasim._reports.schedule import Json
from replicasim._support.source import Source
from replicasim._support.words import byte_size, counted, first_few, printable, role_name

# Longer lists are cut here; the JSON has them whole.
_ROWS = 8


@inspecting_command
@replicas_flag
@click.option("--tensor", metavar="NAME", help="Also show this tensor's tiles and reorder.")
@json_flag
def tiles(subject: Subject, tensor: str | None, as_json: bool) -> None:
    """Show whether MODEL.py fits its tiles, what it exchanges, and how its shards are ordered.

    The script runs up to its first Session, or to its end, where its last Ir is taken.
    """
    if subject.is_for_torch:
        raise BadInput(
            "tiles does not apply to a PyTorch script, whose tensors lie on no IPU's tiles. "
            "For its memory on a GPU, use: replicasim estimate --machine h100"
        )
    compilation = subject.inspect()
    with as_bad_input(ValueError, worded=printable):
        result = compilation.tiles(tensor)
    if as_json:
        echo_json(result)
        return

    sections = [_memory(ipu, result["target"]["tile_memory"]) for ipu in result["ipus"]]
    sections.append(_exchange(result))
    if result["roles"]:
        sections.append(_roles(result["roles"]))
    if chosen := result["tensor"]:
        sections.append(_tensor(chosen))
    elif result["reorders"]:
        sections.append(_reorders(result["reorders"]))
    for title, *lines in sections:
        click.secho(printable(title), bold=True)
        click.echo("".join(f"  {printable(line)}\n" for line in lines))
    click.echo(result["note"])


def _memory(ipu: Json, capacity: int) -> Iterator[str]:
    peaks = ipu["peak_bytes_per_tile"]
    verdict = "fits" if ipu["fits"] else f"does not fit on {counted(ipu['overfull_tiles'], 'tile')}"
    yield f"IPU {ipu['ipu']}, {counted(len(peaks), 'tile')} of {byte_size(capacity)}: {verdict}"
    yield (
        f"Peak on a tile: most {byte_size(max(peaks))} ({max(peaks) / capacity:.1%}), "
        f"mean {byte_size(sum(peaks) / len(peaks))}, least {byte_size(min(peaks))}"
    )
    if live := ipu["live_tensors"]:
        when = f", at {_step(ipu['peak_step'])}" if ipu["peak_step"] else ""
        yield f"Fullest is tile {ipu['fullest_tile']}{when}:"
        yield from _sizes([(t["bytes"], t["name"]) for t in live], "tensor")


def _roles(roles: Sequence[Json]) -> Iterator[str]:
    yield f"{counted(len(roles), 'role')}, of which the figures above are the highest"
    for number, role in enumerate(roles):
        yield (
            f"{role_name(number, role['replicas'])}: peak on a tile "
            f"{byte_size(role['peak_bytes'])}, exchange {byte_size(role['exchange_bytes'])}"
        )


def _exchange(result: Json) -> Iterator[str]:
    yield f"Exchanged between tiles in each run: {byte_size(result['exchange_bytes'])}"
    yield from _sizes([(step["bytes"], _step(step)) for step in result["exchanges"]], "step")


def _tensor(t: Json) -> Iterator[str]:
    yield f"Tensor '{t['name']}': {t['dtype']} {tuple(t['shape'])}"
    yield (
        f"{byte_size(t['bytes'])} on {counted(t['tiles_used'], 'tile')}, "
        f"at most {byte_size(t['most_bytes_on_a_tile'])} on one"
    )
    if reorder := t["reorder"]:
        yield _reorder(reorder)
        yield f"Shared by {', '.join(reorder['tensors'])}"


def _reorders(reorders: Sequence[Json]) -> Iterator[str]:
    yield "Shards"
    for reorder in reorders:
        yield _reorder(reorder)
        yield f"  {first_few(reorder['tensors'], 4)}"


def _reorder(reorder: Json) -> str:
    return (
        f"Reorder {reorder['id']}: {tuple(reorder['shape'])} in "
        f"{counted(reorder['shards'], 'shard')}, "
        f"{counted(reorder['elements_per_replica'], 'element')} per replica, "
        f"{reorder['padding']:,} of padding in all"
    )


def _step(step: Json) -> str:
    return f"{step['op']} ({Source(step['file'], step['line'])})"


def _sizes(rows: Sequence[tuple[int, str]], noun: str) -> Iterator[str]:
    shown, rest = list(rows[:_ROWS]), rows[_ROWS:]
    if rest:
        shown.append((sum(nbytes for nbytes, _ in rest), counted(len(rest), f"other {noun}")))
    return (f"{byte_size(nbytes):>11}  {text}" for nbytes, text in shown)
