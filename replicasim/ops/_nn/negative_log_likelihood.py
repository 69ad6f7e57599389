"""The negative log likelihood loss."""

import operator
from typing import Literal, get_args

from replicasim import dtypes
from replicasim._ir.node import add_node, apply, check_tensors
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim._support.choices import check_choice
from replicasim.ops._nn import losses

__all__ = ["nll_loss", "nll_loss_with_softmax_grad"]

REDUCTION_TYPE = Literal["mean", "sum", "none"]


def _checked(reduction: str, ignore_index: int | None) -> tuple[str, int | None]:
    check_choice("reduction", reduction, get_args(REDUCTION_TYPE))
    return reduction, None if ignore_index is None else operator.index(ignore_index)


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
    log_prob: bool = False,
) -> Tensor:
    """`-log(p)` of each row's entry `p` at its label, or `-p` with `log_prob`, then reduced.

    The classes lie on the last axis of `probs`. A label out of range selects 0. Rows labelled
    `ignore_index` add nothing, and do not count towards the mean.
    """
    check_tensors(probs=probs, labels=labels)
    op = losses.NllLoss(*_checked(reduction, ignore_index), bool(log_prob), probs.dtype)
    return apply(op, probs=probs, labels=labels)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """The `nll_loss` of a softmax's result, and its gradient in the logits times `loss_grad`.

    `loss_grad` is a scalar, or with the reduction `"none"` may have the labels' shape. Neither
    result passes a gradient back.
    """
    check_tensors(probs=probs, labels=labels)
    op = losses.NllLossWithSoftmaxGrad(*_checked(reduction, ignore_index))
    if not isinstance(loss_grad, Tensor):
        loss_grad = constant(loss_grad, dtypes.float32)
    inputs = {"probs": probs, "labels": labels, "loss_grad": loss_grad}
    loss, dx = add_node(op, inputs, ["loss", "dx"]).outputs
    return loss, dx
