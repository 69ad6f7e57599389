"""Axis arguments."""

import operator

from replicasim._ir.node import check_tensors, op_error
from replicasim._ir.tensor import Tensor


def checked_axis(op_name: str, t: Tensor, axis: int) -> int:
    """An axis of `t`, counted from the end if negative. Also checks that `t` is a tensor."""
    check_tensors(t=t)
    if not -t.rank <= operator.index(axis) < t.rank:
        raise op_error(op_name, f"there is no axis {axis} in rank {t.rank}.", [t])
    return operator.index(axis) % t.rank
