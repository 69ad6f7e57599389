"""Adam, with decoupled weight decay."""

import math
from functools import partial

import numpy as np

from replicasim import ReplicaGrouping, Tensor, TensorByRef, dtypes, ops
from replicasim._ir.variables import as_tensor
from replicasim.addons.module import Module
from replicasim.ops import var_updates
from replicasim.ops._casts import in_dtype, scalar, widened

__all__ = ["AdamOptimizerStep"]


class AdamOptimizerStep(Module):
    """One step of AdamW on one variable. Its state is `first_order`, `second_order` and `step`."""

    def build(
        self,
        var: TensorByRef,
        grad: Tensor,
        replica_grouping: ReplicaGrouping | None = None,
        *,
        lr: float | Tensor,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        eps: float | Tensor = 1e-5,
        weight_decay: float | Tensor = 1e-2,
        first_order_dtype: dtypes.dtype = dtypes.float16,
        bias_correction: bool = True,
        loss_scaling: float | Tensor = 1,
        global_norm: float | Tensor | None = None,
        global_norm_max: float | Tensor | None = None,
    ) -> None:
        """Update `var`, which may be a shard, in place.

        `grad` is divided by `loss_scaling`, and with `global_norm` is clipped to `global_norm_max`.
        """
        g = _scaled(grad, loss_scaling, global_norm, global_norm_max)
        stored = self._moment("first_order", var, first_order_dtype, replica_grouping)
        second = self._moment("second_order", var, dtypes.float32, replica_grouping)
        step = None
        if bias_correction:
            step = self.add_variable_input("step", partial(np.zeros, ()), dtypes.float32, True)

        # A 16-bit moment of a wider variable is rounded when it is stored, not before it is used.
        first = stored if var.dtype._is_half else widened(stored)
        var_updates.accumulate_moving_average_(first, g, beta1)
        var_updates.accumulate_moving_average_square_(second, g, beta2)
        if first is not stored:
            var_updates.copy_var_update_(stored, ops.cast(first, stored.dtype))
        term = var_updates.adam_updater(first, second, var, step, weight_decay, beta1, beta2, eps)
        ops.scaled_add_(var, term, b=-lr)

    def _moment(
        self, name: str, var: Tensor, dtype: dtypes.dtype, grouping: ReplicaGrouping | None
    ) -> Tensor:
        whole = var.meta_shape or var.shape
        shards = math.ceil(math.prod(whole) / var.nelms) if var.meta_shape else 1
        zeros = partial(np.zeros, whole if shards > 1 else var.shape, dtype.as_numpy())
        return self.add_replica_sharded_variable_input(name, zeros, dtype, True, grouping, shards)


def _scaled(
    grad: Tensor,
    loss_scaling: float | Tensor,
    norm: float | Tensor | None,
    largest: float | Tensor | None,
) -> Tensor:
    scale = 1 / scalar(loss_scaling)
    if norm is not None:
        if largest is None:
            raise AssertionError("Clipping by global_norm needs a global_norm_max.")
        norm, largest = (as_tensor(scalar(x), dtypes.float32) for x in (norm, largest))
        scale = largest / ops.maximum(norm, largest) * scale
    if not isinstance(scale, Tensor) and scale == 1:
        return grad
    return in_dtype(grad, dtypes.float32) * scale
