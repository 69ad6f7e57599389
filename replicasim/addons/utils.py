"""Small helpers for the host's side of a program."""

import collections
import logging
import re
import sys
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from replicasim._ir.variables import Variable
from replicasim._support.arrays import from_torch

__all__ = [
    "OrderedDict",
    "WeightsDict",
    "duplicate_items",
    "null_context",
    "overrides",
    "suffix_graph_name",
    "timer",
]

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


@contextmanager
def timer(title: str | None = None, log_to_wandb: bool = True) -> Iterator[None]:
    """Log the start of a block and the minutes that it took, also to an active wandb run."""
    logging.info("Starting %s", title or "timer")
    start = time.perf_counter()
    yield
    minutes = (time.perf_counter() - start) / 60
    logging.info("%s took %.2f mins", title or "Timer", minutes)
    # A program that has not imported wandb has no run.
    run = getattr(sys.modules.get("wandb"), "run", None)
    if title and log_to_wandb and run is not None:
        run.summary[f"{title.lower().replace(' ', '_')}_mins"] = minutes


class OrderedDict(collections.OrderedDict[K, V]):
    """The standard ordered dict, whose values can also be read by position."""

    def idx(self, idx: int) -> V:
        """The value at a position."""
        return list(self.values())[idx]


class WeightsDict(collections.UserDict[Variable, Any]):
    """A mapping from variables to their data, which refuses data of another dtype or shape."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def __setitem__(self, variable: Variable, data: Any) -> None:
        if not isinstance(variable, Variable):
            raise ValueError(f"The keys must be variables, but one is {variable!r}.")
        array = np.asarray(from_torch(data))
        if (array.dtype, array.shape) != (variable.dtype.as_numpy(), variable.shape_on_host):
            raise ValueError(
                f"The data is {array.dtype} {array.shape}, but on the host variable "
                f"'{variable.name}' is {variable.dtype.name} {variable.shape_on_host}."
            )
        super().__setitem__(variable, data)

    def __ior__(self, other: Any) -> "WeightsDict":  # type: ignore[override,misc]
        # `UserDict` would skip the checks.
        self.update(other)
        return self


@contextmanager
def null_context() -> Iterator[None]:
    """A context that does nothing."""
    yield


def suffix_graph_name(name: str, suffix: str) -> str:
    """A graph's name without its `_subgraph(n)` parts, followed by `_` and the suffix."""
    return re.sub(r"_subgraph\(\d+\)", "", name) + f"_{suffix}"


def overrides(cls: type, base_cls: type, method: str) -> bool:
    """Whether the two classes have different methods of this name."""
    return bool(getattr(cls, method) != getattr(base_cls, method))


def duplicate_items(iterable: Iterable[K]) -> list[K]:
    """The items that occur more than once, in the order of their first occurrence."""
    return [item for item, count in collections.Counter(iterable).items() if count > 1]
