"""The balanced reorder of a 4 MiB float32 matrix on the default target, against a plain copy."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.processes import BenchmarkError
from benchmarks.results import Comparison
from benchmarks.settings import Settings
from replicasim._tiles import Reorder, Target, TileMapping, blocks, linear

# The second has prime extents, so no number of shards divides all its tiles.
SHAPES = ((1024, 1024), (1021, 1031))
EVEN_TARGET, UNEVEN_TARGET = 3.0, 6.0
_TIMINGS_A_ROUND = 5


def measure(settings: Settings) -> Iterator[Comparison]:
    for replicas in settings.replicas:
        for shape in SHAPES:
            for layout in (linear, blocks):
                mapping = layout(shape, 4, Target())
                case = f"{shape[0]} x {shape[1]}, {layout.__name__}, {replicas} shards"
                yield from _compare(case, shape, mapping, replicas, settings.rounds)


def _compare(
    case: str, shape: tuple[int, int], mapping: TileMapping, shards: int, rounds: int
) -> Iterator[Comparison]:
    matrix = np.random.default_rng(0).random(shape, np.float32)
    copied, restored = np.zeros_like(matrix), np.zeros_like(matrix)
    reorder = Reorder(mapping, shards)
    rows = np.zeros_like(reorder.rearrange(matrix))
    calls = {
        "copy": [partial(np.copyto, copied, matrix)],
        "rearrange": reorder.bind_rearrange(matrix, rows),
        "undo": reorder.bind_undo(rows, restored),
    }
    timings = [
        {name: _seconds(bound) for name, bound in calls.items()}
        for _ in range(rounds * _TIMINGS_A_ROUND)
    ]
    if not np.array_equal(restored, matrix):
        raise BenchmarkError(f"Undoing the reorder did not give the matrix back: {case}.")

    seconds = {name: statistics.median(timing[name] for timing in timings) for name in calls}
    uneven = (mapping.elements_per_tile() % shards).any()
    case += ", uneven" if uneven else ", even"
    target = UNEVEN_TARGET if uneven else EVEN_TARGET
    for name in ("rearrange", "undo"):
        yield Comparison(case, name, seconds[name], "copy", seconds["copy"], target)


def _seconds(calls: list[Callable[[], object]]) -> float:
    """Of a second pass, so that what ran before does not decide what is in the cache."""
    for _ in range(2):
        start = time.perf_counter()
        for call in calls:
            call()
    return time.perf_counter() - start
