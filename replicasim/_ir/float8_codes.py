"""The two float8 formats, as byte codes. The host and the replicas both convert here."""

from functools import cache
from typing import NamedTuple

import numpy as np

from replicasim import dtypes
from replicasim._support.arrays import Array

# The exponents of the scales that hardware takes.
LOG2_SCALES = range(-32, 32)

_SIGN = _NAN = 0x80
_LARGEST = 0x7F


class Format(NamedTuple):
    """Neither format has infinities or a negative zero, whose code is the only NaN."""

    mantissa_bits: int
    # Of the normal numbers.
    least_exponent: int
    greatest_exponent: int


FORMATS = {dtypes.float8_143: Format(3, -7, 7), dtypes.float8_152: Format(2, -15, 15)}


def encode(x: Array, dtype: dtypes.dtype, log2_scale: int, nan_on_overflow: bool = True) -> Array:
    """`x * 2**log2_scale`, rounded once to the nearest float8, ties to even."""
    bits, least, greatest = FORMATS[dtype]
    with np.errstate(all="ignore"):
        # Scaling by a power of two is exact, as far as float8 can tell, in float32 and wider.
        scaled = np.ldexp(np.abs(x, dtype=np.promote_types(x.dtype, np.float32)), log2_scale)
        size = np.fmin(scaled, 2.0 ** (greatest + 1))
        exponent = np.frexp(np.maximum(size, 2.0**least))[1] - 1
        # A mantissa that rounds up past its last value carries into the exponent's bits.
        mantissa = np.rint(np.ldexp(size, bits - exponent)).astype(np.uint8)
        code = ((exponent - least) << bits).astype(np.uint8) + mantissa
        invalid = ~np.isfinite(x) | ((code > _LARGEST) & bool(nan_on_overflow))
        code = np.minimum(code, _LARGEST) | ((x < 0) & (code > 0)) * np.uint8(_SIGN)
    return np.where(invalid, np.uint8(_NAN), code).view(dtype.as_numpy())


def decode(codes: Array) -> Array:
    """The values of a structured float8 array, exactly, as float32."""
    return np.asarray(_values(dtypes.dtype.as_dtype(codes))[codes.view(np.uint8)])


@cache
def _values(dtype: dtypes.dtype) -> Array:
    bits, least, _ = FORMATS[dtype]
    codes = np.arange(_LARGEST + 1)
    binade = np.maximum((codes >> bits) - 1, 0)
    sizes = np.ldexp(codes - (binade << bits), binade + least - bits)
    return np.concatenate([sizes, [np.nan], -sizes[1:]], dtype=np.float32)
