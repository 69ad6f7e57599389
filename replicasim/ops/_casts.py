"""Conversions that add no op where none is needed."""

from replicasim import dtypes, ops
from replicasim._ir.tensor import Tensor


def in_dtype(t: Tensor, dtype: dtypes.dtype) -> Tensor:
    return t if t.dtype is dtype else ops.cast(t, dtype)


def widened(t: Tensor) -> Tensor:
    """A 16-bit float as float32, and any other tensor as it is."""
    return ops.cast(t, dtypes.float32) if t.dtype._is_half else t


def scalar(value: float | Tensor) -> float | Tensor:
    """A number as it is, or a tensor of one element as a float32 scalar."""
    if not isinstance(value, Tensor):
        return value
    return in_dtype(value.reshape_(()) if value.rank else value, dtypes.float32)
