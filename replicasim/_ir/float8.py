"""Float8 conversion on the host, which needs no graph.

Host float8 data is a structured array whose one field holds the byte code. It carries no scale.
"""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from replicasim import dtypes
from replicasim._ir.float8_codes import FORMATS, LOG2_SCALES, decode, encode
from replicasim._support.arrays import Array, from_torch

__all__ = [
    "host_fp8_mse_scale",
    "host_fp8_mse_scale_pb",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
]

_FLOATS = (dtypes.float16, dtypes.float32, dtypes.float64)


def host_pow2scale_cast_to_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0, nan_on_overflow: bool = True
) -> Array:
    """The floats `src` times `2**log2_scale`, rounded to the float8 `dtype`, ties to even.

    A finite value that is too large gives NaN, or without `nan_on_overflow` the largest value of
    its sign. An infinity always gives NaN.
    """
    target = _choice(dtype, FORMATS)
    return encode(_array_of(src, _FLOATS), target, _checked(log2_scale), nan_on_overflow)


def host_pow2scale_cast_from_fp8(
    src: Any, dtype: dtypes.dtype | None = None, log2_scale: int = 0
) -> Array:
    """The float8 array `src` times `2**log2_scale`, as float16, float32 or float64."""
    target = _choice(dtype, _FLOATS).as_numpy()
    with np.errstate(all="ignore"):
        return np.asarray(np.ldexp(decode(_array_of(src, FORMATS)), _checked(log2_scale)), target)


def host_fp8_mse_scale(src: Any, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """`(cost, scale)`: the `log2_scale` that encodes `src` with the least estimated squared error.

    `src` is float16 or float32. The format is `float8_143` unless `dtype` is `float8_152`. Of
    several scales that are equally good, the middle one is chosen.
    """
    array = _array_of(src, _FLOATS[:2])
    bits, least, greatest = FORMATS[dtype if dtype is dtypes.float8_152 else dtypes.float8_143]
    counted = array[np.isfinite(array) & (array != 0)]
    exponents, counts = np.unique(np.frexp(counted)[1] - 1, return_counts=True)

    shifts = np.arange(-31, 32)
    weight_in_range = 4.0 ** (bits - np.finfo(array.dtype).nmant)
    costs = np.zeros(shifts.shape)
    # Summed one exponent at a time, since the order of the sum decides which costs tie.
    for exponent, count in zip(exponents.tolist(), counts.tolist(), strict=True):
        in_range = (least - bits + shifts <= exponent) & (exponent <= greatest + shifts)
        costs += count / array.size * 4.0**exponent * np.where(in_range, weight_in_range, 1)
    best = shifts[costs == costs.min()]
    return float(costs.min()), -int(best[len(best) // 2])


def host_fp8_mse_scale_pb(src: Any, dtype: dtypes.dtype | None = None) -> int:
    """The scale alone from `host_fp8_mse_scale`. Here `dtype` must be a float8 dtype."""
    return host_fp8_mse_scale(src, _choice(dtype, FORMATS))[1]


def _choice(dtype: object, supported: Collection[dtypes.dtype]) -> dtypes.dtype:
    if not isinstance(dtype, dtypes.dtype) or dtype not in supported:
        raise RuntimeError(f"dtype {dtype!r} is not supported. Choose from {list(supported)}.")
    return dtype


def _array_of(src: Any, supported: Collection[dtypes.dtype]) -> Array:
    array = np.asarray(from_torch(src))
    if array.dtype.newbyteorder("=") not in [dtype.as_numpy() for dtype in supported]:
        names = " or ".join(dtype.name for dtype in supported)
        raise RuntimeError(f"src of dtype {array.dtype} is not supported. It must hold {names}.")
    return array


def _checked(log2_scale: int) -> int:
    if (exponent := operator.index(log2_scale)) not in LOG2_SCALES:
        raise RuntimeError(f"log2_scale must be in the range [-32, 32), not {exponent}.")
    return exponent
