"""Weights in four bits, with a scale and a bias for each group of them."""

from typing import Any

import numpy as np

from replicasim import Tensor, TensorSpec, ops
from replicasim._ir.node import check_tensors
from replicasim._support.arrays import Array, from_torch

__all__ = [
    "group_quantize_compress_numpy",
    "group_quantize_decompress",
    "group_quantize_decompress_numpy",
]

# Where each of four consecutive codes lies in a uint16.
_SHIFTS = np.array([12, 8, 4, 0], np.uint16)
_LARGEST_CODE = 15


def group_quantize_compress_numpy(
    t: Array, group_size: int, dim: int = -1
) -> tuple[Array, Array, Array]:
    """`(packed, scale, bias)` for groups of `group_size` values along axis `dim`.

    `packed` is uint16 `(..., groups, group_size / 4)`. The others are float16 `(..., groups, 1)`.
    """
    x = np.moveaxis(np.asarray(from_torch(t)), dim, -1)
    if group_size < 4 or group_size % 4 or x.shape[-1] % group_size:
        raise ValueError(
            f"group_size must be a multiple of 4 that divides {x.shape[-1]}, not {group_size}."
        )
    x = x.reshape(*x.shape[:-1], -1, group_size).astype(np.promote_types(x.dtype, np.float32))
    with np.errstate(all="ignore"):
        bias = x.min(-1, keepdims=True).astype(np.float16)
        scale = (x.max(-1, keepdims=True).astype(np.float16) - bias) / _LARGEST_CODE
    if not np.isfinite(scale).all():
        raise ValueError("The values, and each group's range, must be finite in float16.")
    steps = np.divide(x - bias, scale, np.zeros_like(x), where=scale != 0)
    codes = steps.round().clip(0, _LARGEST_CODE).astype(np.uint16)
    return (codes.reshape(*x.shape[:-1], -1, 4) << _SHIFTS).sum(-1, np.uint16), scale, bias


def _decompress(t: Array, scale: Array, bias: Array, dim: int, dtype: Any) -> Array:
    codes = (t[..., None] >> _SHIFTS & _LARGEST_CODE).reshape(*t.shape[:-1], -1).astype(dtype)
    scale, bias = (np.reshape(x, (*t.shape[:-1], 1)) for x in (scale, bias))
    values: Array = ((codes * scale).astype(dtype) + bias).astype(dtype)
    return np.moveaxis(values.reshape(*t.shape[:-2], -1), -1, dim)


def group_quantize_decompress_numpy(
    t: Array, group_scale: Array, group_bias: Array, dim: int = -1
) -> Array:
    """The float16 values that `group_quantize_compress_numpy` packed."""
    return _decompress(t, group_scale, group_bias, dim, np.float16)


def _result_spec(t: TensorSpec, scale: TensorSpec, bias: TensorSpec, *, dim: int) -> TensorSpec:
    rows, groups, words = t.shape
    return TensorSpec((rows, groups * words * 4)[:: 1 if dim % 2 else -1], scale.dtype)


@ops.custom_op(shape_rule=_result_spec, deterministic=True, name="group_quantize_decompress")
def _decompress_op(t: Array, scale: Array, bias: Array, *, dim: int) -> Array:
    return _decompress(t, scale, bias, dim, scale.dtype)


def group_quantize_decompress(
    t: Tensor, group_scale: Tensor, group_bias: Tensor, dim: int = -1
) -> Tensor:
    """The matrix that was packed into `t`, in the scale's dtype. It passes no gradient."""
    check_tensors(t=t, group_scale=group_scale, group_bias=group_bias)
    if t.rank != 3:
        raise NotImplementedError(f"Only a packed matrix, of rank 3, is taken, not {t.shape}.")
    if t.dtype.name != "uint16" or not -2 <= dim < 2:
        raise ValueError(f"It needs uint16 and an axis of a matrix, not {t.dtype.name} and {dim}.")
    for x in group_scale, group_bias:
        if x.shape not in (t.shape[:2], (*t.shape[:2], 1)) or not x.dtype.is_floating_point:
            raise ValueError(
                f"'{x.name}' is {x.spec}, but must have a float for each of {t.shape[:2]} groups."
            )
    result: Tensor = _decompress_op(*(x.detach_() for x in (t, group_scale, group_bias)), dim=dim)
    return result
