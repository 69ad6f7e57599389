"""Cross-entropy over classes that lie in several parts. Only a few numbers a row leave a part."""

from collections.abc import Sequence

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.node import apply
from replicasim._ir.routes import Route, aligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import constant
from replicasim._support.arrays import Array
from replicasim.ops import collectives
from replicasim.ops._casts import widened
from replicasim.ops._nn.fused import FusedGradient


def is_own(column: Tensor, width: int) -> Tensor:
    """Whether each row's label, an int32 column of this part, lies inside it."""
    return ops.logical_and(ops.greater(column, constant(-1)), ops.less(column, constant(width)))


def places(column: Tensor, width: int) -> Tensor:
    """Where each label's logit lies among the flat logits, or -1 if another part has it."""
    inside = is_own(column, width)
    starts = constant(np.arange(column.nelms) * width, dtypes.int64)
    return ops.where(inside, starts + ops.cast(column, dtypes.int64), constant(-1, dtypes.int64))


def own_logits(logits: Tensor, column: Tensor) -> Tensor:
    """Each label's logit in float32 or wider, or 0 if another part has it."""
    return widened(ops.gather(logits.flatten_(), places(column, logits.shape[1]), zero_OOR=True))


def log_sum_exp_and_picked(
    logits: Tensor, column: Tensor, classes: Tensor, group: ReplicaGrouping | None
) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp over the whole group, and its label's logit. The loss is their gap.

    Columns from `classes` on are padding. The gradients of both need no communication.
    """
    total_of = collectives.replicated_all_reduce_identical_grad_inputs
    picked = total_of(own_logits(logits, column), "add", group)
    part = row_log_sum_exp(logits, classes)
    largest = collectives.replicated_all_reduce(part.detach_(), "max", group)
    return largest + ops.log(total_of(ops.exp(part - largest), "add", group)), picked


def without_padding(logits: Array, classes: Array) -> Array:
    wide = logits.astype(np.promote_types(logits.dtype, np.float32))
    wide[:, max(0, int(classes)) :] = -np.inf
    return wide


def _shift(x: Array) -> Array:
    """What to subtract from rows with these maxima. A row may be all minus infinity."""
    return np.where(np.isneginf(x), 0, x)[:, None]


class RowLogSumExpGrad(FusedGradient):
    def infer(self, g: TensorSpec, logits: TensorSpec, *_: TensorSpec) -> TensorSpec:
        return logits

    def compute(self, g: Array, logits: Array, result: Array, classes: Array) -> Array:
        gradient: Array = np.exp(without_padding(logits, classes) - _shift(result)) * g[:, None]
        return gradient

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        return [Route((0,)), aligned(out, inputs[1]), Route((0,)), Route(())]


@ops.custom_op(
    shape_rule=lambda x, _: TensorSpec(
        x.shape[:1], dtypes.float32 if x.dtype._is_half else x.dtype
    ),
    grad=lambda g, y, x, n: (apply(RowLogSumExpGrad(), g=g, logits=x, y=y, classes=n), None),
    deterministic=True,
)
def row_log_sum_exp(logits: Array, classes: Array) -> Array:
    x = without_padding(logits, classes)
    shift = _shift(x.max(1))
    result: Array = np.log(np.exp(x - shift).sum(1)) + shift[:, 0]
    return result
