"""Tables as lines of text."""

from collections.abc import Sequence

from replicasim._support.words import printable


def table(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """A line for each row, never wrapped or cut. `sides` has `<` or `>` to align each column."""
    # Imported here, since under mpirun every rank imports the commands.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    grid = Table.grid(*(Column(justify="right" if s == ">" else "left") for s in sides), padding=2)
    # Each column is one tall cell, which halves the time for a long schedule.
    grid.add_row(*(Text("\n".join(map(printable, cells))) for cells in zip(*rows, strict=True)))
    lines = Console(width=2**31, height=1).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line) for line in lines]
