"""Conversion of host data, and a plain-text table."""

import reprlib
from collections.abc import Iterable
from itertools import zip_longest
from numbers import Number
from typing import Any

import numpy as np

from replicasim import dtypes
from replicasim._ir.float8 import host_pow2scale_cast_to_fp8
from replicasim._ir.spec import as_dtype
from replicasim._support.arrays import Array, from_torch, kind_of

__all__ = ["downcast_np_dtypes", "host_pow2scale_cast_to_fp8", "table_to_string", "to_numpy"]

downcast_np_dtypes: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype("int64"): np.dtype("int32"),
    np.dtype("uint64"): np.dtype("uint32"),
    np.dtype("float64"): np.dtype("float32"),
}


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Array:
    """A number, sequence, array or torch tensor as a C-contiguous array.

    Without `dtype`, `downcast` turns 64-bit types into 32-bit ones. The last two arguments are for
    a float8 `dtype`. A memory map is never converted.
    """
    to_float8 = dtype is not None and as_dtype(dtype)._is_float8
    if not to_float8 and (log2_scale is not None or nan_on_overflow is not None):
        raise RuntimeError(f"log2_scale and nan_on_overflow need a float8 dtype, not {dtype}.")
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return np.array(x) if copy else x

    array = np.asarray(from_torch(x))
    # NumPy would cast None to NaN, and parse text.
    if array.dtype.kind in "OSU" and not all(isinstance(item, Number) for item in array.flat):
        raise TypeError(f"Expected numbers, an array or a torch tensor, not {reprlib.repr(x)}.")
    target = array.dtype.newbyteorder("=") if dtype is None else dtype.as_numpy()
    if to_float8 and array.dtype != target:
        if kind_of(array.dtype) != "f":
            raise TypeError(f"Only floats can be converted to {dtype}, not {array.dtype} data.")
        overflow = nan_on_overflow is None or nan_on_overflow
        array = host_pow2scale_cast_to_fp8(array, dtype, log2_scale or 0, overflow)
    elif dtype is None and downcast:
        target = downcast_np_dtypes.get(target, target)
    if array.dtype == target:
        return np.array(array, order="C", copy=copy or None)
    with np.errstate(all="ignore"):
        return array.astype(target, order="C")


def _check_memmap(array: Array, dtype: dtypes.dtype | None) -> None:
    if dtype is not None and dtype.as_numpy() != array.dtype:
        raise ValueError(
            f"The `dtype` parameter is {dtype}, but the memory map holds {array.dtype} "
            "and is never converted."
        )
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError("A memory map must be C-ordered and aligned.")
    if array.dtype in downcast_np_dtypes:
        raise ValueError(
            f"A memory map of {array.dtype} requires downcasting, but is never converted. "
            f"Store it as {downcast_np_dtypes[array.dtype]}."
        )


def table_to_string(
    rows: Iterable[Iterable[object]], delimiter: str = " | ", header: bool = True
) -> str:
    """Rows as left-aligned columns, with dashes under the first if it is a header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    lines = [delimiter.join(map(str.ljust, row, widths)) for row in cells]
    if header and lines:
        lines.insert(1, "-" * max(map(len, lines)))
    return "\n".join(lines)
