"""The parameters of floating-point formats."""

from typing import NamedTuple

from replicasim import Tensor, dtypes
from replicasim._ir.node import check_tensors
from replicasim._support.choices import check_choice

__all__ = [
    "FpDef",
    "float8_143_def",
    "float8_152_def",
    "ieee_fp16_denorms",
    "ieee_fp32_no_denorms",
]


class FpDef(NamedTuple):
    """A floating-point format."""

    num_exp_bits: int
    num_mantissa_bits: int
    fix_exponent_bias: int
    include_denorm: bool
    has_nans: bool
    max_value: float
    max_exp: int
    min_exp: int


float8_143_def = FpDef(4, 3, 8, True, False, 240.0, 7, -10)
float8_152_def = FpDef(5, 2, 16, True, False, 57344.0, 15, -17)
ieee_fp16_denorms = FpDef(5, 10, 15, True, True, 65504.0, 15, -14)
ieee_fp32_no_denorms = FpDef(8, 23, 127, False, True, 3.4028235e38, 127, -126)

_FLOAT8 = {dtypes.float8_143: float8_143_def, dtypes.float8_152: float8_152_def}


def _target_format(src: Tensor, dtype: dtypes.dtype) -> FpDef:
    """The format of `dtype`, if a scale can be chosen for casting `src` to it."""
    check_tensors(src=src)
    if src.dtype not in (dtypes.float16, dtypes.float32):
        raise RuntimeError(f"src must be float16 or float32, not {src.dtype.name}.")
    check_choice("dtype", dtype, _FLOAT8, RuntimeError)
    return _FLOAT8[dtype]
