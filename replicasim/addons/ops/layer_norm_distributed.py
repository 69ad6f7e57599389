"""Layer norm over features that are divided among replicas."""

from replicasim import ReplicaGrouping, Tensor, ops
from replicasim._ir.node import check_tensors
from replicasim.ops._casts import in_dtype, widened
from replicasim.ops.collectives import replicated_all_reduce

__all__ = ["layer_norm_distributed"]


def layer_norm_distributed(
    t: Tensor, w: Tensor, b: Tensor, epsilon: float = 1e-5, group: ReplicaGrouping | None = None
) -> Tensor:
    """This member's columns of the layer norm of all the members' `t`, side by side.

    `t` is `(n, h)`, and `w` and `b` are `(h,)`. The statistics are taken in float32.
    """
    check_tensors(t=t, w=w, b=b)
    if t.rank != 2 or not w.shape == b.shape == t.shape[1:]:
        raise AssertionError(
            f"The shapes must be (n, h), (h,) and (h,), not {t.shape}, {w.shape} and {b.shape}."
        )

    def row_means(x: Tensor) -> Tensor:
        return replicated_all_reduce(ops.mean(x, 1, keepdims=True), "mean", group)

    x = widened(t)
    centred = x - row_means(x)
    normal = centred * ops.rsqrt(row_means(centred * centred) + epsilon)
    return in_dtype(normal * widened(w) + widened(b), t.dtype)
