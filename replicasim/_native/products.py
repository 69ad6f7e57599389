"""Products of bfloat16 matrices with a CPU's instructions for them, which add in float32."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from replicasim._ir.cost import PRODUCT_BLOCK, product_panel
from replicasim._ir.op import bind_copy
from replicasim._ir.replica import Replica
from replicasim._support.arrays import Array, Call, Shape

# For one block of the result.
HEADER_BYTES = 4 * PRODUCT_BLOCK**2


class ProductKernel(NamedTuple):
    """The one kernel for all shapes. Its argument is a table of 64-bit words:

    - the number of products, and the address of a list with each one's three addresses;
    - the rows, the inner extent, the columns, and the columns that are packed at once;
    - the address of its scratch, and the bytes from one row of the result to the next;
    - for each factor, whether its lines run along the inner axis, and the bytes between lines.
    """

    # A field, so that the cache's key holds it.
    block: int = PRODUCT_BLOCK


class Multiplier:
    """Binds the products of one step, which share their scratch."""

    def __init__(self, replica: Replica, function: Callable[..., object]) -> None:
        self._function = function
        self._scratch = cache(lambda role, shape, dtype: replica.scratch(shape, dtype))

    def __call__(self, out: Array, a: Array, b: Array) -> list[Call]:
        """The calls for `np.matmul(a, b, out)`. `out` is float32, and may have any strides."""
        if b.ndim == 1:
            b, out = b[:, None], out[..., None]
        if a.ndim == 1:
            a, out = a[None], out[..., None, :]
        before: list[Call] = []
        after: list[Call] = []
        if not _has_rows(result := out):
            result = self._scratch("out", out.shape, out.dtype)
            after.append(bind_copy(out, result))
        factors: list[Array] = []
        layouts: list[int] = []
        for role, x in enumerate((a, b.mT)):
            if not (_has_rows(x) or _has_rows(x.mT)):
                before.append(bind_copy(dense := self._scratch(role, x.shape, x.dtype), x))
                x = dense
            factors.append(x)
            layouts += (True, x.strides[-2]) if _has_rows(x) else (False, x.strides[-1])

        (rows, inner), columns = a.shape[-2:], b.shape[-1]
        panel, nbytes = product_panel(inner, columns)
        scratch = self._scratch("packed", (HEADER_BYTES + nbytes,), np.uint8)
        addresses = np.stack([_addresses(x, out.shape[:-2]) for x in (result, *factors)], axis=1)
        words = [len(addresses), addresses.ctypes.data, rows, inner, columns, panel]
        words += [scratch.ctypes.data, result.strides[-2], *layouts]
        table = (ctypes.c_int64 * len(words))(*words)
        # The table has only addresses, so it must keep their owners alive.
        vars(table)["arrays"] = addresses, scratch, result, factors
        return [*before, partial(self._function, table), *after]


def _has_rows(x: Array) -> bool:
    return x.shape[-1] == 1 or x.strides[-1] == x.itemsize


def _addresses(x: Array, batch: Shape) -> Array:
    """Of the matrix of `x` for each product."""
    strides = np.broadcast_to(x, (*batch, *x.shape[-2:])).strides[:-2]
    offsets = (i * s for i, s in zip(np.indices(batch, np.int64), strides, strict=True))
    return np.ravel(sum(offsets, np.full(batch, x.ctypes.data, np.int64)))
