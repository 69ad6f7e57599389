"""Building elementwise kernels of several NumPy calls that stay in cache and allocate nothing."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from replicasim._ir.replica import Replica
from replicasim._support.arrays import Array, Call

# Elements in a block: a few such arrays fit a core's cache, and a pass far outlasts its call.
BLOCK = 2**16


def into(out: Array, ufunc: np.ufunc, *operands: Array | float) -> Call:
    """A call of `ufunc` that writes to `out`. Numbers take the dtype of the first array."""
    dtype = next(x.dtype for x in operands if isinstance(x, np.ndarray))
    arrays = (x if isinstance(x, np.ndarray) else np.array(x, dtype) for x in operands)
    return partial(ufunc, *arrays, out=out)


def blocks(replica: Replica, arrays: list[Array], *spare: DTypeLike) -> Iterator[list[Array]]:
    """Matching pieces of the arrays, then scratch of the first one's shape in each `spare` dtype.

    Arrays that are small, strided or broadcast come whole.
    """
    shape, size = arrays[0].shape, arrays[0].size
    if size <= BLOCK or not all(x.shape == shape and x.flags.c_contiguous for x in arrays):
        yield [*arrays, *(replica.scratch(shape, dtype) for dtype in spare)]
        return
    scratch = [replica.scratch((BLOCK,), dtype) for dtype in spare]
    for start in range(0, size, BLOCK):
        pieces = [x.reshape(-1)[start : start + BLOCK] for x in arrays]
        yield pieces + [x[: size - start] for x in scratch]


def bind_clip(out: Array, x: Array, low: float, high: float) -> Call:
    return partial(x.clip, np.array(low, x.dtype), np.array(high, x.dtype), out)


def bits(x: Array) -> Array:
    """The elements of `x`, of at most 8 bytes each, seen as unsigned integers."""
    return x.view(f"u{x.itemsize}")


def bind_masked(out: Array, x: Array, keep: Array) -> Call:
    """A call that writes `x` where the bools `keep` hold, and 0 elsewhere."""
    if x.dtype.kind == "c":
        return lambda: np.copyto(out, np.where(keep, x, 0))
    # NumPy's `where=` branches on each element, and a float product would keep NaN.
    return into(bits(out), np.multiply, bits(x), keep)
