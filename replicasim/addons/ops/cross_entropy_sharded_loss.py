"""Cross-entropy over classes that are divided among replicas."""

import numpy as np

from replicasim import ReplicaGrouping, Tensor, constant, dtypes, ops
from replicasim._ir.node import check_tensors, op_error
from replicasim.ops._casts import in_dtype
from replicasim.ops._nn import split_classes
from replicasim.ops._nn.negative_log_likelihood import REDUCTION_TYPE
from replicasim.ops.collectives import replicated_all_reduce

__all__ = ["cross_entropy_sharded_loss"]


def cross_entropy_sharded_loss(
    logits: Tensor,
    indices: Tensor,
    ignore_index: Tensor | None = None,
    replica_grouping: ReplicaGrouping | None = None,
    reduction: REDUCTION_TYPE = "mean",
    available_memory_proportion: float = 0.4,
) -> Tensor:
    """The loss over the classes of all members of the group, the same on each.

    `logits` is `(n, c)`, and holds this member's classes. `indices` and `ignore_index` are labels
    minus this member's first class. A row whose label is ignored, or is no member's, has no loss
    and no gradient; only the ignored ones are left out of the mean's count.
    """
    column = _columns("cross_entropy_sharded_loss", logits, indices)
    width = logits.shape[1]
    whole, picked = split_classes.log_sum_exp_and_picked(
        logits, column, constant(width), replica_grouping
    )

    def on_any_member(mask: Tensor) -> Tensor:
        # As a sum of floats, it travels in the same call as the labels' logits.
        votes = replicated_all_reduce(ops.cast(mask, whole.dtype), "add", replica_grouping)
        return ops.greater(votes, constant(0, votes.dtype))

    has_loss = on_any_member(split_classes.is_own(column, width))
    log_probs = ops.where(has_loss, picked - whole, constant(0, whole.dtype))
    ignored: Tensor = constant(np.zeros(column.shape), dtypes.int32)
    if ignore_index is not None:
        check_tensors(ignore_index=ignore_index)
        matches = ops.equal(column, in_dtype(ignore_index, dtypes.int32))
        ignored = ops.cast(on_any_member(matches), dtypes.int32)
    # Only the label's class is left, as class 0. An ignored row has the label 1.
    loss = ops.nll_loss(log_probs.reshape_((-1, 1)), ignored, 1, reduction, log_prob=True)
    return in_dtype(loss, logits.dtype)


def _columns(name: str, logits: Tensor, indices: Tensor) -> Tensor:
    """The checked labels as int32, in which unsigned ones that wrapped round are negative."""
    check_tensors(logits=logits, indices=indices)
    if logits.rank != 2 or indices.shape != logits.shape[:1]:
        raise op_error(name, "the shapes must be (n, c) and (n,).", [logits, indices])
    if not (logits.dtype.is_floating_point and indices.dtype.is_int):
        raise op_error(name, "it needs float logits and integer labels.", [logits, indices])
    return in_dtype(indices, dtypes.int32)
