"""Cross-entropy over a vocabulary that the tensor-parallel group may split."""

import numpy as np

import replicasim as rs
from replicasim import Tensor, ops
from replicasim._support.arrays import Array
from replicasim.models._plan import Mesh
from replicasim.models._transformer import integers
from replicasim.ops import collectives, var_updates
from replicasim.ops._casts import in_dtype
from replicasim.ops._needed import needed
from replicasim.ops._nn import split_classes


def cross_entropy(
    logits: Tensor, targets: Tensor, scale: float, mesh: Mesh
) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, and `scale` times its gradient in this member's logits.

    The logits stay where they are, and only three numbers a row travel.
    """
    vocab, group = mesh.config.vocab, mesh.tensor
    rows, width = logits.shape
    first = ops.replica_index(group) * width if group.group_size > 1 else integers(0)
    column = targets - first
    if mesh.plan.fused_loss:
        return _fused(logits, column, vocab - first, scale, group)
    x = ops.cast(logits, rs.float32)
    if vocab % group.group_size:
        is_token = ops.less(first + np.arange(width), integers(vocab))
        x += ops.where(is_token, rs.constant(0.0), rs.constant(-np.inf))
    x += -collectives.replicated_all_reduce(ops.max(x, axis=1, keepdims=True), "max", group)

    places = split_classes.places(column, width)
    own = ops.gather(x.flatten_(), places, zero_OOR=True)
    picked = collectives.replicated_all_reduce(own, "add", group)

    total = collectives.replicated_all_reduce(ops.sum(ops.exp_(x), axis=1), "add", group)
    var_updates.accumulator_scale_(x, (scale / total)[:, None])
    # Megatron turns one copy of the logits into the gradient, where PyTorch holds three.
    marked = x if mesh.follows_megatron else ops.init(x.shape, x.dtype)
    var_updates.sparse_accumulate_(marked.flatten_(), rs.constant(np.full(rows, -scale)), places)
    gradient = x if marked is x else x + marked
    if mesh.plan.kernels == "compiled":
        # torchtitan compiles the layers, and leaves the loss eager.
        needed(gradient)
    return ops.sum(ops.log(total) - picked), in_dtype(gradient, logits.dtype)


def _fused(
    logits: Tensor, column: Tensor, tokens: Tensor, scale: float, group: rs.ReplicaGrouping
) -> tuple[Tensor, Tensor]:
    """The same in two passes over the logits. Columns from `tokens` on are padding."""
    whole, picked = split_classes.log_sum_exp_and_picked(logits, column, tokens, group)
    return ops.sum(whole - picked), cross_entropy_grad(logits, whole, column, tokens, scale=scale)


@ops.custom_op(deterministic=True)
def cross_entropy_grad(
    logits: Array, log_sum_exp: Array, column: Array, tokens: Array, *, scale: float
) -> Array:
    gradient: Array = np.exp(split_classes.without_padding(logits, tokens) - log_sum_exp[:, None])
    gradient -= np.arange(logits.shape[1]) == column[:, None]
    return (gradient * scale).astype(logits.dtype)
