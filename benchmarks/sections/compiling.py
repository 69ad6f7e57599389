"""How compile time grows with the program, and with the number of replicas."""

import statistics
import sys
from collections.abc import Iterator

import click

from benchmarks.jobs import deep
from benchmarks.processes import one_process, seconds_to_run, started
from benchmarks.results import Comparison
from benchmarks.settings import Settings
from benchmarks.turns import Request

OPS, QUICK_OPS = (10_000, 100_000), (1_000, 10_000)
GROWTH_TARGET, BUDGET_SECONDS = 15.0, 20.0
REPLICAS, REPLICAS_TARGET = (4, 4096), 2.0
_MOST_ROUNDS = 3


def measure(settings: Settings) -> Iterator[Comparison]:
    click.echo("Timing the compiler ...", err=True)
    rounds = min(settings.rounds, _MOST_ROUNDS)
    few, many = QUICK_OPS if settings.quick else OPS
    with started({"compiler": one_process("ours_compiling")}) as sides:
        short, long = _medians(
            lambda ops: sides["compiler"].turn(Request(ops, 1, warm_up=False)).seconds_a_step,
            (few, many),
            rounds,
        )
    yield Comparison("Session(ir)", f"{many:,} ops", long, f"{few:,} ops", short, GROWTH_TARGET)
    if not settings.quick:
        yield Comparison("Session(ir)", f"{many:,} ops", long, "budget", BUDGET_SECONDS, 1.0)

    schedule = [sys.executable, "-m", "replicasim", "schedule", "-n"]
    small, large = _medians(
        lambda replicas: seconds_to_run([*schedule, str(replicas), deep.__file__]), REPLICAS, rounds
    )
    fewer, more = (f"{replicas:,} replicas" for replicas in REPLICAS)
    yield Comparison("replicasim schedule, deep", more, large, fewer, small, REPLICAS_TARGET)


def _medians(seconds_for, sizes: tuple[int, ...], rounds: int) -> list[float]:
    timings = [[seconds_for(size) for size in sizes] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*timings, strict=True)]
