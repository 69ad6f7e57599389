"""Softmax and the negative log likelihood, together."""

from replicasim import Tensor, ops
from replicasim.ops._nn.negative_log_likelihood import REDUCTION_TYPE

__all__ = ["cross_entropy", "cross_entropy_with_grad"]


def cross_entropy(
    x: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: REDUCTION_TYPE = "mean"
) -> Tensor:
    """The loss of the logits `x`, whose last axis holds the classes."""
    return ops.nll_loss(ops.softmax(x, -1), labels, ignore_index, reduction)


def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: REDUCTION_TYPE = "mean",
) -> tuple[Tensor, Tensor]:
    """The `cross_entropy`, and `loss_scaling` times its gradient in `x`."""
    probs = ops.softmax(x, -1)
    return ops.nll_loss_with_softmax_grad(probs, labels, loss_scaling, ignore_index, reduction)
