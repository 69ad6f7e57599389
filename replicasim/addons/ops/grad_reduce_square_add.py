"""A gradient's part of the global norm."""

from replicasim import Tensor, ops
from replicasim.ops._casts import scalar

__all__ = ["grad_reduce_square_add"]


def grad_reduce_square_add(t: Tensor, loss_scaling: float | Tensor) -> Tensor:
    """`sum(t * t) / loss_scaling ** 2` as a float32 scalar, over this replica's elements."""
    scale = scalar(loss_scaling)
    return (ops.lamb_square(t) / (scale * scale)).detach_()
