"""`replicasim groups`."""

from collections.abc import Iterator

import click

from replicasim._cli.exits import as_bad_input
from replicasim._cli.numbers import Count
from replicasim._ir.grouping import Grouping
from replicasim._support.words import counted, number_list

# A wider grid than this would wrap, so the members are listed instead.
_MOST_COLUMNS = 32


@click.command()
@click.option(
    "-n",
    "--replicas",
    type=Count(most=2**20),
    required=True,
    metavar="N",
    help="The number of replicas.",
)
@click.option(
    "--stride",
    type=Count(),
    metavar="S",
    default=1,
    show_default=True,
    help="The gap between a group's members.",
)
@click.option(
    "--size", type=Count(), metavar="K", help="The number of members in a group.  [default: N / S]"
)
def groups(replicas: int, stride: int, size: int | None) -> None:
    """Draw which replica is in which group, for a grouping and its transpose."""
    with as_bad_input(ValueError):
        grouping = Grouping.strided(replicas, stride, size)
    click.echo(
        "\n".join(
            [*_drawing("Grouping", grouping), "", *_drawing("Transpose", grouping.transpose())]
        )
    )


def _drawing(title: str, grouping: Grouping) -> Iterator[str]:
    stride = "no single stride" if grouping.stride is None else f"stride {grouping.stride}"
    heading = f"{title}: {counted(grouping.count, 'group')} of size {grouping.size}, {stride}"
    yield click.style(heading, bold=True)
    label = len(f"group {grouping.count - 1}")
    columns = range(grouping.replicas if grouping.replicas <= _MOST_COLUMNS else 0)
    if columns:
        yield f"  {'replica':{label}}" + "".join(f"{replica:3}" for replica in columns)
    for group, members in enumerate(grouping.groups):
        marks = "".join("  #" if replica in members else "  ." for replica in columns)
        yield f"  {f'group {group}':{label}}{marks}   {number_list(members)}"
