"""The rows of training_runs.csv as compiled programs of the built-in transformer."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import click
import msgspec

from benchmarks.published import DATA
from benchmarks.published.configuration import COLUMNS, Configuration
from benchmarks.published.float8 import float8_seconds
from benchmarks.published.table import Row, read
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.prices import compute_seconds
from replicasim._cost.simulation import Simulation
from replicasim._passes.pipeline import compile_steps
from replicasim.planning._workers import Workers

T = TypeVar("T")

RUNS = DATA / "training_runs.csv"
# MPT's attention kernel is of FlashAttention's first generation, whose speed the second doubled.
_FIRST_FLASH_SHARE = 0.5

jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Processes. By default one a core, up to four."
)


class Prediction(NamedTuple):
    step_seconds: float
    peak_memory_bytes: int


def read_runs(path: Path = RUNS) -> list[Row]:
    return read(path, COLUMNS)


class Run:
    """A row that was compiled once, and can be priced with any constants."""

    def __init__(self, row: Row) -> None:
        self.row, self.configuration = row, (given := Configuration(row))
        self.machine, training = given.machine, given.training()
        program = compile_steps(training.ir, training.options)
        self.simulation = Simulation(program, given.plan.kernels, given.overlap)

    def step_seconds(self, machine: Accelerator) -> float:
        given, price = self.configuration, compute_seconds
        if given.follows_mpt:
            share = machine.attention_efficiency * _FIRST_FLASH_SHARE
            machine = msgspec.structs.replace(machine, attention_efficiency=share)
        if given.in_float8:
            price = partial(
                float8_seconds, vocabulary=math.ceil(given.config.vocab / given.plan.tp)
            )
        return self.simulation.run(machine, price=price).step_seconds

    def peak_memory_bytes(self, machine: Accelerator) -> int:
        reserves = self.configuration.counts_reserved
        return self.reserved_bytes(machine) if reserves else self.simulation.memory.total

    def reserved_bytes(self, machine: Accelerator) -> int:
        return machine.reserved_bytes(self.simulation.memory.claimed)

    def predict(self) -> Prediction:
        return Prediction(self.step_seconds(self.machine), self.peak_memory_bytes(self.machine))


def for_each(function: Callable[[Row], T], rows: Sequence[Row], jobs: int | None) -> list[T]:
    """The results in the rows' order. Pipelines take longest, so they start first."""
    order = sorted(rows, key=lambda row: row.text("pp") in ("", "1"))
    results = Workers(1 if len(rows) == 1 else jobs, None).map(function, order)
    errors = sys.stderr
    with click.progressbar(results, len(rows), file=errors, hidden=not errors.isatty()) as shown:
        found = dict(zip((row.line for row in order), shown, strict=True))
    return [found[row.line] for row in rows]
