"""Arithmetic on the extents of arrays."""

from collections.abc import Sequence
from math import isqrt, prod


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a C-ordered array, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def divisors(number: int) -> list[int]:
    low = [d for d in range(1, isqrt(number) + 1) if number % d == 0]
    return sorted({*low, *(number // d for d in low)})
