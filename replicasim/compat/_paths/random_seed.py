"""Seeds for the random ops, made on the host."""

import numpy as np

from replicasim._support.arrays import Array

__all__ = ["MAX_UINT64", "create_seeds", "two_uint32_to_uint64", "uint64_to_two_uint32"]

MAX_UINT64 = 2**64 - 1


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> Array:
    """Independent uint32 seeds, shaped by the three counts and then 2, without axes of size 1."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    generator = np.random.default_rng(seed + offset)
    drawn = generator.integers(0, MAX_UINT64, shape, np.uint64, endpoint=True)
    return np.stack(np.divmod(drawn, 2**32), axis=-1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    """The high and the low 32 bits."""
    if not 0 <= num <= MAX_UINT64:
        raise ValueError(f"{num} does not fit in 64 unsigned bits.")
    return divmod(int(num), 2**32)


def two_uint32_to_uint64(a: int, b: int) -> int:
    """The number whose high and low 32 bits are `a` and `b`."""
    if not (0 <= a < 2**32 and 0 <= b < 2**32):
        raise ValueError(f"{a} and {b} must each fit in 32 unsigned bits.")
    return int(a) << 32 | int(b)
