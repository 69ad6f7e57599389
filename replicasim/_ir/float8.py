"""Float8 conversion, which the host and the replicas share.

Host float8 data is a structured array whose one field holds the byte code. It carries no scale.
"""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from replicasim import dtypes
from replicasim._support.arrays import Array, from_torch, ml_dtype

__all__ = [
    "host_fp8_mse_scale",
    "host_fp8_mse_scale_pb",
    "host_pow2scale_cast_from_fp8",
    "host_pow2scale_cast_to_fp8",
]

# The exponents of the scales that hardware takes.
LOG2_SCALES = range(-32, 32)
# Neither format has infinities or a negative zero, whose code is the only NaN.
FORMATS = {dtypes.float8_143: "float8_e4m3fnuz", dtypes.float8_152: "float8_e5m2fnuz"}
_FLOATS = (dtypes.bfloat16, dtypes.float16, dtypes.float32, dtypes.float64)


def encode(x: Array, dtype: dtypes.dtype, log2_scale: int, nan_on_overflow: bool = True) -> Array:
    """`x * 2**log2_scale`, rounded once to the nearest float8, ties to even."""
    target = ml_dtype(FORMATS[dtype])
    with np.errstate(all="ignore"):
        # Scaling by a power of two is exact, as far as float8 can tell, in float32 and wider.
        scaled = np.ldexp(x.astype(np.promote_types(x.dtype, np.float32), copy=False), log2_scale)
        if not nan_on_overflow:
            largest = float(np.uint8(0x7F).view(target))
            scaled = np.where(np.isinf(x), scaled, np.clip(scaled, -largest, largest))
        return np.asarray(scaled, target).view(dtype.as_numpy())


def decode(codes: Array) -> Array:
    """The values of a structured float8 array, exactly, as float32."""
    # Looking values up in a table is several times quicker than converting each.
    table = np.arange(256, dtype=np.uint8).view(ml_dtype(FORMATS[dtypes.dtype.as_dtype(codes)]))
    return np.asarray(table.astype(np.float32)[codes.view(np.uint8)])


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
    """The float8 array `src` times `2**log2_scale`, as a float `dtype` of 16 bits or more."""
    target = _choice(dtype, _FLOATS).as_numpy()
    with np.errstate(all="ignore"):
        return np.asarray(np.ldexp(decode(_array_of(src, FORMATS)), _checked(log2_scale)), target)


def host_fp8_mse_scale(src: Any, dtype: dtypes.dtype | None = None) -> tuple[float, int]:
    """`(cost, scale)`: the `log2_scale` that encodes `src` with the least estimated squared error.

    `src` holds floats of 16 or 32 bits. The format is `float8_143` unless `dtype` is `float8_152`.
    Of several scales that are equally good, the middle one is chosen.
    """
    import ml_dtypes

    array = _array_of(src, _FLOATS[:-1])
    info = ml_dtypes.finfo(FORMATS[dtype if dtype is dtypes.float8_152 else dtypes.float8_143])
    bits, least, greatest = info.nmant, info.minexp, info.maxexp - 1
    counted = array[np.isfinite(array) & (array != 0)]
    exponents, counts = np.unique(np.frexp(counted)[1] - 1, return_counts=True)

    shifts = np.arange(-31, 32)
    weight_in_range = 4.0 ** (bits - ml_dtypes.finfo(array.dtype).nmant)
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
