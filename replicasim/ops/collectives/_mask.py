"""Keeping a tensor on some members only, which needs no MPI call."""

from collections.abc import Iterator

import numpy as np

from replicasim._ir.cost import Cost, copy
from replicasim._ir.node import apply
from replicasim._ir.op import Activity, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.traffic import Share
from replicasim._support.arrays import Array, Call
from replicasim.ops.collectives._collective import Grouped


class KeepOn(Grouped):
    """Its input on the members at these positions, and zeros on the others."""

    positions: tuple[int, ...]
    moves_data = strided = True
    activity = Activity.REORDER

    @property
    def keeps_positions(self) -> bool:
        return True

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterator[Call]:
        if self.grouping.position_of(replica.index) not in self.positions:
            yield bind_copy(out, np.zeros((), out.dtype))
        elif out is not x:
            yield bind_copy(out, x)

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return copy(out, x)

    def made_from(self, position: int) -> Share:
        return Share((position,) if position in self.positions else ())

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(self, g=g)
