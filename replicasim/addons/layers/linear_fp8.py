"""A dense layer that multiplies in float8."""

from replicasim import ReplicaGrouping, Tensor, constant, dtypes, ops
from replicasim._ir.float8 import LOG2_SCALES
from replicasim._support.choices import check_choice
from replicasim.addons.layers.linear import Linear
from replicasim.addons.ops.fp8_amax_scale import fp8_amax_scale
from replicasim.addons.ops.fp8_mse_scale import fp8_mse_scale
from replicasim.ops._casts import in_dtype

__all__ = ["LinearFP8"]

_METRICS = {"amax": fp8_amax_scale, "mse": fp8_mse_scale, "manual_scale": None}
# The gradient is scaled this many powers of two below the metric's choice.
_GRADIENT_HEADROOM = 3


class LinearFP8(Linear):
    """`Linear` with float8 products, forward and backward. Call it through `call_module`.

    Each operand's scale comes from `scale_metric`: "amax", "mse", or "manual_scale" for `scale`.
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        scale_metric: str = "amax",
        scale: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        check_choice("scale_metric", scale_metric, _METRICS)
        self.scale_metric, self.scale = scale_metric, scale

    def _scale_of(self, t: Tensor, dtype: dtypes.dtype) -> Tensor:
        metric = _METRICS[self.scale_metric]
        return metric(t, dtype) if metric else constant(self.scale, dtypes.int32)

    def build(self, x: Tensor) -> Tensor:
        """The layer's result for `x`, of any rank."""
        w = self._weight(x)
        sx, sw = (self._scale_of(t, dtypes.float8_143) for t in (x, w))
        x8 = ops.pow2scale_cast_to_fp8(x, sx, dtypes.float8_143)
        w8 = ops.pow2scale_cast_to_fp8(w, sw, dtypes.float8_143)
        self.aux.update(x=x8, weight=w8, x_scale=sx, weight_scale=sw)
        return self._plus_bias(_product(x8, w8, -sx - sw, x.dtype))

    def build_grad(self, dy: Tensor) -> Tensor:
        """The gradient of `x`, from the float8 operands that `build` saved."""
        x8, w8, sx, sw = (self.aux[key] for key in ("x", "weight", "x_scale", "weight_scale"))
        dy = dy.reshape((-1, self.out_features))
        sy = ops.clip(self._scale_of(dy, dtypes.float8_152) - _GRADIENT_HEADROOM, -31, 31)
        dy8 = ops.pow2scale_cast_to_fp8(dy, sy, dtypes.float8_152)
        rows = x8.reshape((-1, x8.shape[-1]))
        self.var_grad["weight"] = _product(rows.T, dy8, -sx - sy, dy.dtype)
        if self.bias:
            self.var_grad["bias"] = ops.sum(dy, 0)
        return _product(dy8, w8.T, -sy - sw, dy.dtype).reshape(x8.shape)


def _product(lhs: Tensor, rhs: Tensor, log2_scale: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Two scales can add up to more than the product takes, so the excess is applied afterwards."""
    taken = ops.clip(log2_scale, LOG2_SCALES[0], LOG2_SCALES[-1])
    excess = 2 ** ops.cast(log2_scale - taken, dtypes.float32)
    return in_dtype(ops.cast(ops.matmul_pow2scaled(lhs, rhs, taken), excess.dtype) * excess, dtype)
