"""Cross-entropy over classes that are divided among the IPUs of one replica."""

from collections.abc import Sequence

from replicasim import Tensor, constant, ipu, ops
from replicasim.addons.ops.cross_entropy_sharded_loss import _columns
from replicasim.errors import UndefinedValue
from replicasim.ops._casts import in_dtype
from replicasim.ops._nn import split_classes

__all__ = ["cross_entropy_sharded_wr_loss"]


def cross_entropy_sharded_wr_loss(
    logits: Sequence[Tensor], indices: Sequence[Tensor], ipus: Sequence[int] | None = None
) -> Tensor:
    """Each row's loss over the joined `logits`, on the first IPU.

    Each IPU has a part of the logits, of any width, and a copy of the labels, which are not
    shifted. By default `ipus` are where the logits lie.
    """
    try:
        ipus = [t.ipu for t in logits] if ipus is None else list(ipus)
    except UndefinedValue as cause:
        raise ValueError(f"{cause} Please specify `ipus`.") from None
    if not 0 < len(logits) == len(indices) == len(ipus):
        raise ValueError(
            f"There must be logits and labels for each IPU, but there are {len(logits)} logits, "
            f"{len(indices)} labels and {len(ipus)} IPUs."
        )

    def on_first(t: Tensor) -> Tensor:
        return t if t.ipu == ipus[0] else ops.ipu_copy(t, ipus[0])

    parts, picked, classes = [], [], 0
    for x, labels, place in zip(logits, indices, ipus, strict=True):
        with ipu(place):
            column = _columns("cross_entropy_sharded_wr_loss", x, labels) - classes
            parts.append(on_first(split_classes.row_log_sum_exp(x, constant(x.shape[1]))))
            picked.append(on_first(split_classes.own_logits(x, column)))
        classes += x.shape[1]
    with ipu(ipus[0]):
        whole = split_classes.row_log_sum_exp(ops.stack(parts, 1), constant(len(parts)))
        has_loss = split_classes.is_own(in_dtype(indices[0], column.dtype), classes)
        loss = ops.where(has_loss, whole - ops.add_n(picked), constant(0, whole.dtype))
        return in_dtype(loss, logits[0].dtype)
