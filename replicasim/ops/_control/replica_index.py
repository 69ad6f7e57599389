"""A replica's position in its group."""

from collections.abc import Iterable

import numpy as np

from replicasim import dtypes
from replicasim._ir.grouping import ReplicaGrouping, grouping_of
from replicasim._ir.node import apply
from replicasim._ir.op import bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.traffic import Share
from replicasim._support.arrays import Array, Call
from replicasim.ops.collectives._collective import Grouped


class ReplicaIndex(Grouped):
    strided = moves_data = True

    def infer(self) -> TensorSpec:
        return TensorSpec((), dtypes.int32)

    def made_from(self, position: int) -> Share:
        return Share((), position)

    def bind(self, replica: Replica, out: Array) -> Iterable[Call]:
        yield bind_copy(out, np.array(self.grouping.position_of(replica.index), np.int32))


def replica_index(group: ReplicaGrouping | None = None) -> Tensor:
    """This replica's position in its group, as an int32 scalar. It needs no MPI call.

    On four replicas it is 0, 1, 2, 3, and with groups of stride 2 it is 0, 0, 1, 1. A `conditional`
    on a value that is computed from it and from constants is decided at compile time.
    """
    return apply(ReplicaIndex(grouping_of(group)), "replica_index")


def may_depend_on_index(t: Tensor) -> bool:
    """False if its graph has no `replica_index`, and no input or call that could bring one."""
    ops = (node.op for node in t._graph._nodes)
    return bool(t._graph._inputs) or any(isinstance(op, ReplicaIndex) or op.graphs for op in ops)
