"""The steps of optimisers.

A factor or hyper-parameter is a number, or a scalar tensor that is read at run time. Each function
that overwrites `t` returns an alias of it. None of them passes a gradient.
"""

import math

from replicasim import ops
from replicasim._ir.node import (
    apply,
    apply_in_place,
    check_tensor_ipu_and_tile_set,
    check_tensors,
)
from replicasim._ir.tensor import Tensor
from replicasim.ops._axes import checked_axis
from replicasim.ops._math import updates
from replicasim.ops._math.factors import Factor, split_factors

__all__ = [
    "accumulate_",
    "accumulate_mean_",
    "accumulate_moving_average_",
    "accumulate_moving_average_square_",
    "accumulate_square_",
    "accumulator_scale_",
    "accumulator_zero_",
    "adam_updater",
    "adam_var_update",
    "adamax_updater",
    "copy_var_update_",
    "lamb_updater",
    "sparse_accumulate_",
]


def _in_dtype_of(t: Tensor, X: Tensor) -> Tensor:
    check_tensors(t=t, X=X)
    if X.dtype is t.dtype:
        return X
    check_tensor_ipu_and_tile_set(t=t, X=X)
    return ops.cast(X, t.dtype)


def _accumulate(op: type[updates.Update], t: Tensor, X: Tensor, **factor: Factor) -> Tensor:
    factors, tensors = split_factors(**factor)
    return apply_in_place(op(factors), t=t, X=_in_dtype_of(t, X), **tensors)


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """`t += f * X`, where None means 1. `X` has `t`'s shape, and is converted to its dtype."""
    return _accumulate(updates.Accumulate, t, X, f=1 if f is None else f)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    """`t += f * X * X`. `X` is converted to `t`'s dtype before it is squared."""
    return _accumulate(updates.AccumulateSquare, t, X, f=f)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """Make `t`, the mean of `step` values, the mean of those and `X`. `step` is not changed."""
    return _accumulate(updates.AccumulateMean, t, X, step=step)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """Overwrite `t` with `f * t + (1 - f) * X`."""
    return _accumulate(updates.AccumulateMovingAverage, t, X, f=f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """Overwrite `t` with `f * t + (1 - f) * X * X`."""
    return _accumulate(updates.AccumulateMovingAverageSquare, t, X, f=f)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """`t *= f`, where a tensor `f` may broadcast. The number 0 also clears NaN and infinity."""
    if isinstance(f, Tensor):
        return apply_in_place(updates.AccumulatorScaleByTensor(), t=t, f=f)
    factors, _ = split_factors(f=f)
    if factors == (0,):
        return accumulator_zero_(t)
    return apply_in_place(updates.AccumulatorScale(factors), t=t)


def accumulator_zero_(t: Tensor) -> Tensor:
    """Overwrite `t` with zeros."""
    return apply_in_place(updates.AccumulatorZero(), t=t)


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """Overwrite `t` with `X`, which has its shape and dtype and may overlap it."""
    return apply_in_place(updates.CopyVarUpdate(), t=t, X=X)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Factor | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Add `f * X` to the parts of `t` that `gather(t, indices, axis)` reads.

    Repeated indices accumulate, and those out of range are dropped. `W` has no effect.
    """
    factors, tensors = split_factors(f=1 if f is None else f)
    op = updates.SparseAccumulate(factors, checked_axis("sparse_accumulate", t, axis))
    return apply_in_place(op, t=t, X=_in_dtype_of(t, X), indices=indices, **tensors)


def _updater(
    op: type[updates.AdamUpdater],
    first: Tensor,
    second: Tensor,
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Factor | None,
    epsilon: Factor,
    **betas: Factor | None,
) -> Tensor:
    data = {"acc_first_order": first, "acc_second_order": second}
    decay = 0 if weight_decay is None else weight_decay
    if isinstance(decay, Tensor) or decay != 0:
        if weight is None:
            raise ValueError("Weight decay requires weight to be given.")
        data["weight"] = weight
    given = {"epsilon": epsilon, "weight_decay": decay}
    if time_step is None and not op.takes_root:
        raise ValueError("AdaMax requires time_step to be given.")
    if time_step is not None and op.takes_root and None in betas.values():
        raise ValueError("Bias correction requires both beta1 and beta2 to be given.")

    bias = {} if time_step is None else {"time_step": time_step, **betas}
    factors, tensors = split_factors(**given, **bias)
    if time_step is not None:
        # A call that is refused must not leave the count behind.
        check_tensors(**data, **tensors | {"time_step": time_step})
        check_tensor_ipu_and_tile_set(**data, **tensors)
        tensors["time_step"] = apply_in_place(updates.CountStep(), time_step=time_step)
    return apply(op(factors, "weight" in data), **data, **tensors)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """Adam's term `m / (sqrt(v) + epsilon) + weight_decay * weight`, from the two moments.

    If `time_step` is given it is first raised by 1, in place, and each moment is divided by
    `1 - beta ** time_step`. The result has the dtype of `weight` if that decays, else that of `m`.
    """
    operands = acc_first_order, acc_second_order, weight, time_step, weight_decay, epsilon
    return _updater(updates.AdamUpdater, *operands, beta1=beta1, beta2=beta2)


def lamb_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """LAMB's term, which is the same as `adam_updater`'s. `adam_var_update` applies it."""
    operands = acc_first_order, acc_second_order, weight, time_step, weight_decay, epsilon
    return _updater(updates.LambUpdater, *operands, beta1=beta1, beta2=beta2)


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """AdaMax's term `m / (1 - beta1 ** time_step) / (v + epsilon) + weight_decay * weight`.

    `time_step` is required, and is first raised by 1 in place.
    """
    operands = acc_first_order, acc_second_order, weight, time_step, weight_decay, epsilon
    return _updater(updates.AdamaxUpdater, *operands, beta1=beta1)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Tensor:
    """LAMB's step, in place: `t -= learning_rate * min(sqrt(r1), max_weight_norm) / sqrt(r2) * x`.

    `r1` and `r2` are the `lamb_square` of the weight and of `x`. If either, or `max_weight_norm`,
    is 0, the step is `learning_rate * x`. None sets no cap; a `learning_rate` is required.
    """
    check_tensors(t=t, x=x, r1=r1, r2=r2)
    cap = math.inf if max_weight_norm is None else max_weight_norm
    rate = {} if learning_rate is None else {"learning_rate": learning_rate}
    factors, tensors = split_factors(r1=r1, r2=r2, max_weight_norm=cap, **rate)
    return apply_in_place(updates.AdamVarUpdate(factors), t=t, x=x, **tensors)
