"""The float8 scale that just avoids overflow."""

import numpy as np

from replicasim import Tensor, TensorSpec, dtypes, ops
from replicasim._support.arrays import Array
from replicasim.addons.ops.fp8_utils import _target_format

__all__ = ["fp8_amax_scale"]


@ops.custom_op(
    shape_rule=lambda _, limit: TensorSpec((), dtypes.int32),
    deterministic=True,
    name="fp8_amax_scale",
)
def _scale(src: Array, *, limit: float) -> Array:
    # In float32, the logarithm of a ratio just below a power of two would round up.
    exponent = np.floor(np.log2(limit / np.abs(src).max(initial=0).astype(np.float64)))
    return np.asarray(np.nan_to_num(exponent).clip(-31, 31), np.int32)


def fp8_amax_scale(src: Tensor, dtype: dtypes.dtype = dtypes.float8_143) -> Tensor:
    """The largest int32 `log2_scale`, from -31 to 31, at which all of `src` fits in `dtype`."""
    limit = _target_format(src, dtype).max_value
    scale: Tensor = _scale(src.detach_(), limit=limit)
    return scale
