"""Collectives with no model around them."""

from typing import NamedTuple

import numpy as np

KINDS = ("all-reduce", "reduce-scatter", "all-gather")


class Bare(NamedTuple):
    """A step is `repeats` times `tensors` collectives. Its result is the last one's last value."""

    kind: str
    replicas: int
    # Of one whole tensor: before it is scattered, or after it is gathered.
    nbytes: int
    repeats: int
    tensors: int = 1

    def operand(self) -> np.ndarray:
        share = -(-self.nbytes // (4 * self.replicas))
        length = share if self.kind == "all-gather" else share * self.replicas
        return np.resize(np.arange(1, 8, dtype=np.float32), length)
