"""Spreading a search's work over the cores, and telling how far it has come."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import joblib

from replicasim._support.garbage import collector_paused
from replicasim.models._errors import ModelError, check_counts

T = TypeVar("T")
R = TypeVar("R")
# Called with what is being done, how many of those are done, and how many there are at most.
Progress = Callable[[str, int, int], object]

# Each holds a compiled program, which can take a gigabyte.
_MOST_BY_DEFAULT = 4


class Workers:
    def __init__(self, jobs: int | None, progress: Progress | None) -> None:
        self._count = min(joblib.cpu_count(), _MOST_BY_DEFAULT) if jobs is None else jobs
        check_counts(ModelError, 1, jobs=self._count)
        self.tell: Progress = progress or (lambda *_: None)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """The results in order. With one job they are computed in this process."""
        parallel = joblib.Parallel(self._count, return_as="generator", batch_size=1)
        results: Iterator[R] = parallel(joblib.delayed(_call)(function, item) for item in items)
        return results


def _call(function: Callable[[T], R], item: T) -> R:
    with collector_paused():
        return function(item)
