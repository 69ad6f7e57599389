"""Keeping work that a compiler would drop or fuse away, so that it is timed or priced."""

from collections.abc import Hashable, Iterable, Sequence

from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import add_node
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call


class Needed(Op):
    strided = moves_data = True

    @property
    def effect(self) -> Hashable:
        return "needed"

    def infer(self, t: TensorSpec) -> tuple[()]:
        return ()

    def bind(self, replica: Replica, t: Array) -> Iterable[Call]:
        return ()

    def cost(self, t: TensorSpec) -> Cost:
        return Cost()

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.ADDRESSING, nbytes=0)


def needed(t: Tensor) -> None:
    """Have `t` computed and written to memory, even if nothing else asks for that."""
    add_node(Needed(), {"t": t})
