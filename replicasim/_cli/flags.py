"""The flags that commands share, and how they become `Options`."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import click

from replicasim._cli.numbers import Count, Size
from replicasim._program.options import MERGE_KINDS, Options
from replicasim._support.words import byte_size
from replicasim._tiles import Target

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULTS = Options()


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def replicas_option(help: str) -> Callable[[F], F]:
    return click.option("-n", "--replicas", type=Count(), metavar="N", help=help)


replicas_flag = replicas_option(
    "The replica count, for a script that calls replicasim.available_replicas()."
)

equal_stream_flag = click.option(
    "--equal-stream",
    "equal_streams",
    multiple=True,
    metavar="NAME",
    help="Assume that this input stream brings every replica the same data. May be repeated.",
)

compile_flags = stacked(
    click.option(
        "--merge/--no-merge",
        default=None,
        help="Run neighbouring collectives as one MPI call.  [default: merge]",
    ),
    click.option(
        "--merge-kinds",
        metavar="KINDS",
        help=f"Merge only these, comma-separated: {', '.join(MERGE_KINDS)}.",
    ),
    click.option(
        "--merge-limit",
        type=Size(),
        help="The most bytes in one merged call, such as 4096 or 25MB.  "
        f"[default: {byte_size(_DEFAULTS.merge_limit)}]",
    ),
    click.option(
        "--merge-memory",
        type=Size(),
        help="The most that merging may add to peak memory.  "
        "[default: a quarter of it, and at least 1 MiB]",
    ),
    click.option(
        "--contiguate/--no-contiguate",
        default=None,
        help="Move collectives next to each other.  [default: when merging]",
    ),
    click.option("--serial", is_flag=True, help="Run ops exactly in the order written."),
    click.option(
        "--reproducible",
        is_flag=True,
        default=None,
        help="Reduce in replica order: the same bits whatever the merging or the MPI.",
    ),
    click.option(
        "--native-kernels/--no-native-kernels",
        default=None,
        help="Fuse ops into generated machine code.  [default: unless the program is small]",
    ),
    click.option(
        "--tiles",
        type=Count(),
        metavar="N",
        help=f"Tiles on each IPU.  [default: {_DEFAULTS.target.tiles}]",
    ),
    click.option(
        "--tile-memory",
        type=Size(),
        help=f"Memory on each tile.  [default: {byte_size(_DEFAULTS.target.tile_memory)}]",
    ),
)


def take_overrides(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the flags that stand for `Options` from `flags`, and return the fields they set."""
    given = {f.name: flags.pop(f.name) for f in fields(Options) if f.name in flags}
    overrides = {name: value for name, value in given.items() if value is not None}
    if flags.pop("serial"):
        overrides["schedule"] = "serial"
    target = {
        name: value for name in ("tiles", "tile_memory") if (value := flags.pop(name)) is not None
    }
    try:
        if target:
            overrides["target"] = Target(**target)
        Options(**overrides)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return overrides
