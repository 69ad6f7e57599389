"""The rings in which values wait for a later stage of a pipeline."""

from functools import partial

import numpy as np

from replicasim import dtypes, ops
from replicasim._ir.context import context
from replicasim._ir.node import derived_name
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import variable
from replicasim.transforms._gradients import conformed


def ring(t: Tensor, slots: int, is_variable: bool) -> Tensor:
    shape, name = (slots, *t.shape), derived_name(t, "stash")
    if not is_variable:
        return ops.init(shape, t.dtype, name, "undef")
    # Each replica stashes its own values.
    alone = context.ir.replica_grouping(group_size=1)
    zeros = partial(_zeros, shape, t.dtype)
    return variable(zeros, t.dtype, name, replica_grouping=alone, shape=shape, per_group=True)


def _zeros(shape: tuple[int, ...], dtype: dtypes.dtype, group: int) -> np.ndarray:
    return np.zeros(shape, dtype.as_numpy())


def put(stash: Tensor, slot: Tensor, t: Tensor) -> None:
    ops.dynamic_update_(stash, slot, t.reshape((1, *t.shape)), [0], [1], True)


def take(stash: Tensor, slot: Tensor, like: Tensor) -> Tensor:
    value = ops.dynamic_slice(stash, slot, [0], [1], True).reshape(like.shape)
    return ops.rename(conformed(value, like.spec), derived_name(like, "restored"))
