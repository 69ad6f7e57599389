"""The time of single layers, forward and backward on one core, against eager PyTorch's."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import click
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.jobs import layers
from benchmarks.processes import BenchmarkError
from benchmarks.results import Comparison
from benchmarks.settings import Settings, is_installed

MEAN_TARGET, WORST_TARGET = 0.9, 1.5
# The norm of the difference over the norm of PyTorch's value. The sides round at different points.
TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2}
# PyTorch sums the gradients of layer norm's parameters in 16 bits. Against float32, they are off
# by 0.7% and 6%, and ours by 0.02% and 0.2%.
_VECTOR_TOLERANCES = TOLERANCES | {"float16": 0.015, "bfloat16": 0.1}
_TURN_SECONDS = 0.05
# PyTorch is very slow in 16 bits on some CPUs, so no round of a case starts after this long.
_CASE_SECONDS = 10


def measure(settings: Settings) -> Iterator[Comparison]:
    names = [n for n in layers.CASES if any(part in n for part in settings.layers or [""])]
    if not names:
        raise BenchmarkError(f"--layers matches none of: {', '.join(layers.CASES)}.")
    with_torch = "torch" in settings.peers and is_installed("torch")
    rows = []
    for name in names:
        click.echo(f"Timing {name} ...", err=True)
        seconds = _seconds(name, settings.rounds, with_torch)
        rows.append(
            Comparison(name, "ours", seconds["ours"], "torch", seconds.get("torch"), WORST_TARGET)
        )
    yield from rows
    if with_torch:
        yield from summary(rows)


def summary(rows: Sequence[Comparison]) -> Iterator[Comparison]:
    case, whole = f"{len(rows)} of {len(layers.CASES)}", len(rows) == len(layers.CASES)
    ours = statistics.geometric_mean(row.value for row in rows)
    theirs = statistics.geometric_mean(row.baseline_value for row in rows)
    yield Comparison(case, "geometric mean", ours, "torch", theirs, MEAN_TARGET if whole else None)
    worst = max(rows, key=lambda row: row.ratio)
    yield Comparison(
        case, f"worst: {worst.case}", worst.value, "torch", worst.baseline_value, WORST_TARGET
    )


def check_values(name: str, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> None:
    for position, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        error = np.linalg.norm(own - other) / np.linalg.norm(other)
        tolerances = _VECTOR_TOLERANCES if own.ndim == 1 else TOLERANCES
        if not error <= tolerances[layers.CASES[name].dtype]:
            what = f"gradient {position}" if position else "the result"
            raise BenchmarkError(f"The sides of {name} differ by {error:.2g} in {what}.")


def _seconds(name: str, rounds: int, with_torch: bool) -> dict[str, float]:
    with layers.prepared(layers.CASES[name]) as ours, threadpool_limits(1):
        if not with_torch:
            return _median_seconds({"ours": ours.step}, rounds)
        from benchmarks.sides import torch_layers

        with torch_layers.prepared(layers.CASES[name]) as theirs:
            check_values(name, ours.values(), theirs.values())
            return _median_seconds({"ours": ours.step, "torch": theirs.step}, rounds)


def _median_seconds(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    deadline, names = time.monotonic() + _CASE_SECONDS, list(steps)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            seconds[name].append(_turn(steps[name]))
        names.reverse()
        if time.monotonic() > deadline:
            break
    return {name: statistics.median(times) for name, times in seconds.items()}


def _turn(step: Callable[[], object]) -> float:
    """CPU seconds for a step, of all threads. An untimed step first refills the caches."""
    start = time.perf_counter()
    step()
    count = math.ceil(_TURN_SECONDS / (time.perf_counter() - start))
    start = time.process_time()
    for _ in range(count):
        step()
    return (time.process_time() - start) / count
