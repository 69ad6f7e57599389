"""Whole programs, from start to end: what a test suite or a short script waits for."""

import re
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from benchmarks.processes import ROOT, seconds_to_run
from benchmarks.results import Comparison
from benchmarks.settings import Settings
from replicasim._runtime.launch.launcher import library

REPLICAS, TARGET = 16, 1.5
# An installed package has its bytecode cached. Here, the untimed round writes it.
_ENV = "env", "-u", "PYTHONDONTWRITEBYTECODE"

Commands = dict[str, Callable[[], list[str]]]


def measure(settings: Settings) -> Iterator[Comparison]:
    click.echo(f"Timing the start of {REPLICAS} replicas ...", err=True)
    ours, bare = (
        str(ROOT / "benchmarks" / "sides" / f"{side}_once.py") for side in ("ours", "mpi")
    )
    on_ranks = [*library().local_command(REPLICAS), sys.executable]
    seconds = _medians(
        {
            "mpi4py": lambda: [*on_ranks, bare],
            "under mpirun": lambda: [*on_ranks, "-m", "replicasim", "run", ours, str(REPLICAS)],
            "self-started": lambda: [sys.executable, ours, str(REPLICAS)],
        },
        settings.rounds,
    )
    baseline = seconds.pop("mpi4py")
    for way, taken in seconds.items():
        case = f"start and one run, {REPLICAS} replicas"
        yield Comparison(case, way, taken, "mpi4py", baseline, TARGET)
    yield _readme(settings.rounds)


def _readme(rounds: int) -> Comparison:
    click.echo("Timing the README's first program ...", err=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        script = Path(folder, "model.py")
        readme = (ROOT / "README.md").read_text()
        script.write_text(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0])

        def command(*variables: str) -> list[str]:
            empty = f"REPLICASIM_CACHE={tempfile.mkdtemp(dir=folder)}"
            usual = "-u", "REPLICASIM_NATIVE_KERNELS"
            return [*usual, empty, *variables, sys.executable, str(script)]

        cold, off = _medians(
            {"cold": command, "off": lambda: command("REPLICASIM_NATIVE_KERNELS=0")}, rounds
        ).values()
    case = "the README's first program"
    return Comparison(case, "empty cache", cold, "no generated kernels", off)


def _medians(commands: Commands, rounds: int) -> dict[str, float]:
    """Each side's median time. Its command is made anew for each round, as arguments of `env`."""
    names = list(commands)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(1 + rounds):
        # Rotated, so that no side always goes first.
        first = number % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(seconds_to_run([*_ENV, *commands[name]()]))
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
