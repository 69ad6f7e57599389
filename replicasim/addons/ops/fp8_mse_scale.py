"""The float8 scale with the least squared error."""

import numpy as np

from replicasim import Tensor, TensorSpec, dtypes, ops
from replicasim._ir.float8 import host_fp8_mse_scale
from replicasim._support.arrays import Array
from replicasim.addons.ops.fp8_utils import _target_format

__all__ = ["fp8_mse_scale"]


@ops.custom_op(
    shape_rule=lambda _, dtype: TensorSpec((), dtypes.int32),
    deterministic=True,
    name="fp8_mse_scale",
)
def _scale(src: Array, *, dtype: dtypes.dtype) -> Array:
    return np.asarray(host_fp8_mse_scale(src, dtype)[1], np.int32)


def fp8_mse_scale(src: Tensor, dtype: dtypes.dtype = dtypes.float8_143) -> Tensor:
    """The int32 `log2_scale` that `fp8_utils.host_fp8_mse_scale` chooses, found at run time."""
    _target_format(src, dtype)
    scale: Tensor = _scale(src.detach_(), dtype=dtype)
    return scale
