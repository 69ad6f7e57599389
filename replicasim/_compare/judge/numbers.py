"""When two arrays count as equal."""

import math
from collections.abc import Iterable

import numpy as np

from replicasim._support.arrays import Array

# Numbers that a script works out on the host are often rounded to float32 on the way in.
_FLOOR = 1e-5
# One nudge is a single sample of what rounding can do.
_MARGIN = 16
# Float64 leaves this much where terms of ordinary size cancel.
_DUST = 1e-15
# Stands for NaN and the infinities, so that they can be sorted and subtracted.
_HUGE = 1e150


def finite(values: Array) -> Array:
    if np.isfinite(values).all():
        return values
    return np.nan_to_num(values, nan=2 * _HUGE, posinf=_HUGE, neginf=-_HUGE)


def is_ordinary(values: Array) -> Array:
    """Which of these were finite to begin with."""
    ordinary: Array = np.abs(values) < _HUGE / 1e20
    return ordinary


def rms(values: Array) -> float:
    return math.sqrt(float(np.vdot(values, values)) / max(values.size, 1))


def size_of(values: Array) -> float:
    size = rms(values)
    return size if size < _HUGE / 1e40 else rms(np.where(is_ordinary(values), values, 0))


def tolerance(size: float, noise: float) -> float:
    """How far apart values of this size may be, if a nudge moves them by `noise`."""
    return _FLOOR * size + _MARGIN * noise + _DUST


def is_rounding(size: float, noise: float) -> bool:
    """Whether values of this size are only what rounding left of terms that cancel."""
    return size <= tolerance(0, noise)


def close(found: Array, expected: Array, noise: float = 0) -> bool:
    return found.shape == expected.shape and rms(found - expected) <= tolerance(
        size_of(expected), noise
    )


def factor_between(found: Array, expected: Array, noise: float = 0) -> float | None:
    """The number that `expected` must be multiplied by to give `found`, if there is one."""
    squares = float(np.vdot(expected, expected))
    factor = float(np.vdot(found, expected)) / squares if squares else 0.0
    return factor if factor and close(found / factor, expected, noise) else None


def is_varied(values: Array) -> bool:
    """Whether they are so particular that they match nothing by chance."""
    sample = values.ravel()[:: max(1, values.size // 251)]
    return len(set(np.abs(sample[sample != np.rint(sample)]).tolist())) >= 3


def joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([[], *(array.ravel() for array in arrays)])


class Pool:
    """Values among which others can be looked for. Zero, as padding, is always there."""

    def __init__(self, arrays: Iterable[Array], noise: float = 0) -> None:
        self.values = np.sort(np.concatenate([[-np.inf, 0, np.inf], finite(joined(arrays))]))
        self.noise = noise

    def has(self, values: Array, noise: float = 0) -> Array:
        """Which of these values it holds."""
        slack = _FLOOR / 5 * abs(values) + (2 * _MARGIN * (noise + self.noise) + _DUST)
        found: Array = self.values[self.values.searchsorted(values - slack)] <= values + slack
        return found

    def has_all(self, values: Array, noise: float = 0) -> bool:
        # Most searches fail, and one value or a few show it.
        flat = values.ravel()
        if flat.size and not self.has(flat.item(flat.size // 3), noise):
            return False
        few = flat.size > 256 and not self.has(flat[:: flat.size // 16], noise).all()
        return not few and bool(self.has(flat, noise).all())

    def has_by_chance(self, values: Array, noise: float = 0) -> bool:
        """Whether it is so crowded that it would hold these values even if they were wrong."""
        telling = values[np.abs(values) > 100 * tolerance(0, noise)]
        return bool(telling.size and self.has(telling * 1.01, noise).mean() > 0.8)
