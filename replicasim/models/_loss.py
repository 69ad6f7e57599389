"""Cross-entropy over a vocabulary that the tensor-parallel group may split."""

import numpy as np

import replicasim as rs
from replicasim import Tensor, ops
from replicasim.models._plan import Mesh
from replicasim.models._transformer import in_dtype, integers
from replicasim.ops import collectives, var_updates


def cross_entropy(
    logits: Tensor, targets: Tensor, scale: float, mesh: Mesh
) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, and `scale` times its gradient in this member's logits.

    The logits stay where they are, and only three numbers a row travel.
    """
    vocab, group = mesh.config.vocab, mesh.tensor
    rows, width = logits.shape
    first = ops.replica_index(group) * width if group.group_size > 1 else integers(0)
    x = ops.cast(logits, rs.float32)
    if vocab % group.group_size:
        is_token = ops.less(first + np.arange(width), integers(vocab))
        x += ops.where(is_token, rs.constant(0.0), rs.constant(-np.inf))
    x += -collectives.replicated_all_reduce(ops.max(x, axis=1, keepdims=True), "max", group)

    # Where each target's logit lies in the flat `x`, or -1 if another member has it.
    column = targets - first
    is_own = ops.logical_and(ops.greater(column, integers(-1)), ops.less(column, integers(width)))
    starts = rs.constant(np.arange(rows) * width, rs.int64)
    places = ops.where(is_own, starts + ops.cast(column, rs.int64), rs.constant(-1, rs.int64))
    own = ops.gather(x.flatten_(), places, zero_OOR=True)
    picked = collectives.replicated_all_reduce(own, "add", group)

    total = collectives.replicated_all_reduce(ops.sum(ops.exp_(x), axis=1), "add", group)
    var_updates.accumulator_scale_(x, (scale / total)[:, None])
    # Megatron turns one copy of the logits into the gradient, where PyTorch holds three.
    marked = x if mesh.follows_megatron else ops.init(x.shape, x.dtype)
    var_updates.sparse_accumulate_(marked.flatten_(), rs.constant(np.full(rows, -scale)), places)
    gradient = x if marked is x else x + marked
    return ops.sum(ops.log(total) - picked), in_dtype(gradient, logits.dtype)
