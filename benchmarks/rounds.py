"""Timing sides against each other, in turns."""

import math
import statistics
import time
from collections.abc import Mapping

import click

from benchmarks.processes import BenchmarkError, Side
from benchmarks.turns import Request

# Relative. Sides round differently, and within some ten steps of "deep" that flips a ReLU, after
# which they drift apart. So only the first few steps are held to the strict one.
FIRST_TOLERANCE, LATER_TOLERANCE = 1e-4, 2e-2
# Ranks and thread pools spin for a moment after their last step.
_SETTLE_SECONDS = 0.03
_IDLE_SECONDS, _MOST_IDLE_CORES = 0.5, 0.1


def median_seconds(sides: Mapping[str, Side], request: Request, rounds: int) -> dict[str, float]:
    """Each side's median time for a step. All do the same steps, and must get the same results."""
    names = list(sides)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        results = {}
        # Rotated, so that no side always goes first.
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_SETTLE_SECONDS)
            turn = sides[name].turn(request)
            seconds[name].append(turn.seconds_a_step)
            results[name] = turn.result
        check_agreement(results, LATER_TOLERANCE)
    return {name: statistics.median(times) for name, times in seconds.items()}


def get_ready(
    sides: Mapping[str, Side], request: Request, tolerance: float = FIRST_TOLERANCE
) -> None:
    """An untimed round, so that no side is still starting or compiling while another is timed."""
    results = {name: side.turn(request).result for name, side in sides.items()}
    check_agreement(results, tolerance)


def check_agreement(results: Mapping[str, float], tolerance: float) -> None:
    first = next(iter(results.values()))
    if not all(
        math.isfinite(result) and math.isclose(result, first, rel_tol=tolerance)
        for result in results.values()
    ):
        listed = ", ".join(f"{name} {result:.7g}" for name, result in results.items())
        raise BenchmarkError(f"The sides did not reach the same result: {listed}.")


def warn_unless_asleep(sides: Mapping[str, Side]) -> None:
    """A side that uses the CPU between its turns slows the others."""
    time.sleep(_IDLE_SECONDS)
    before = {name: side.cpu_seconds() for name, side in sides.items()}
    start = time.monotonic()
    time.sleep(_IDLE_SECONDS)
    for name, side in sides.items():
        cores = (side.cpu_seconds() - before[name]) / (time.monotonic() - start)
        if cores > _MOST_IDLE_CORES:
            click.echo(f"Warning: '{name}' uses {cores:.0%} of a core while idle.", err=True)
