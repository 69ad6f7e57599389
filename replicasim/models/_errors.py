"""Refusing sizes, settings and files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path


class ModelError(ValueError):
    """A configuration, a file of weights or a batch cannot be used. The message says why."""


class PlanError(ModelError):
    """A plan contradicts itself, or does not fit the model's sizes."""


def check_counts(error: type[ValueError], least: int, **counts: object) -> None:
    for name, value in counts.items():
        if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
            raise error(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_positive(error: type[ModelError], **numbers: object) -> None:
    for name, value in numbers.items():
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise error(f"{name} must be above 0, and a finite number, not {value!r}.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong with it."""
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as cause:
        raise ModelError(f"Cannot read {path}: {cause}") from None
