"""Figures, and how they are shown."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Literal

import psutil
from rich import box
from rich.console import Console
from rich.table import Column, Table

from replicasim._runtime.launch.launcher import library
from replicasim._support.words import byte_size


@dataclass(frozen=True)
class Comparison:
    """A figure beside its baseline. If either is None, the comparison was skipped."""

    case: str
    subject: str
    value: float | None
    baseline: str
    baseline_value: float | None
    # The largest ratio that meets the target, if there is one.
    target: float | None = None
    unit: Literal["seconds", "bytes"] = "seconds"

    @property
    def ratio(self) -> float | None:
        if self.value is None or self.baseline_value is None:
            return None
        return self.value / self.baseline_value

    @property
    def verdict(self) -> str | None:
        if self.ratio is None:
            return "skipped"
        if self.target is None:
            return None
        return "met" if self.ratio <= self.target else "missed"

    def as_json(self) -> dict:
        return asdict(self) | {"ratio": self.ratio, "verdict": self.verdict}


def machine() -> str:
    return (
        f"{psutil.cpu_count()} CPUs ({platform.machine()}), Python {platform.python_version()}, "
        f"NumPy {version('numpy')}, mpi4py {version('mpi4py')} on {library().vendor}"
    )


def print_table(title: str, rows: list[Comparison]) -> None:
    def number(header: str) -> Column:
        return Column(header, justify="right")

    columns = "", "", number("measured"), "against", number(""), number("ratio"), number("target")
    table = Table(*columns, "", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for previous, row in zip([None, *rows], rows, strict=False):
        table.add_row(
            "" if previous and previous.case == row.case else row.case,
            row.subject,
            _figure(row.value, row.unit),
            row.baseline,
            _figure(row.baseline_value, row.unit),
            "" if row.ratio is None else f"{row.ratio:.2f}",
            "" if row.target is None else f"{row.target:.2f}",
            row.verdict,
        )
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _figure(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "bytes":
        return byte_size(int(value))
    scale, name = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.2f} {name}"
