"""One MPI call as an op. The run, the schedule and the estimate all read it from here."""

from collections.abc import Iterator
from typing import NamedTuple

from replicasim._ir.cost import Cost
from replicasim._ir.grouping import Grouping
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.op import Activity, Op
from replicasim._ir.replica import MESSAGE_LIMIT, Mpi, Replica, pieces
from replicasim._ir.spec import TensorSpec
from replicasim._ir.traffic import Pattern
from replicasim._support.arrays import Array, Call, same_memory


class MpiCall(NamedTuple):
    name: str
    # The size of the larger of its two buffers on one replica.
    nbytes: int
    pattern: Pattern


class Message(Op):
    """A call of `function`, a method of mpi4py's communicators, from its input to its output."""

    function: str
    pattern: Pattern
    grouping: Grouping
    reduction: Mpi | None = None
    # The dtype that MPI sees. Plain moves are of bytes, since MPI lacks the narrow floats.
    carrier: str = "u1"
    moves_data = True
    activity = Activity.COMMUNICATION

    def arguments(self, position: int, received: Array, sent: Array) -> tuple[object, ...] | None:
        """What the member at this position passes to `function`; None if it makes no call."""
        source = Mpi.IN_PLACE if same_memory(received, sent) else sent
        return (source, received, self.reduction) if self.reduction else (source, received)

    def bind(self, replica: Replica, *buffers: Array) -> Iterator[Call]:
        received, sent = (buffer.reshape(-1).view(self.carrier) for buffer in buffers)
        if arguments := self.arguments(self.grouping.position_of(replica.index), received, sent):
            yield replica.group(self.grouping).bind(self.function, *arguments)

    def cost(self, *buffers: TensorSpec) -> Cost:
        return Cost()

    def mpi_call(self, *buffers: TensorSpec) -> MpiCall:
        return MpiCall(self.function, max(spec.nbytes for spec in buffers), self.pattern)

    def send(
        self, lowering: Lowering, received: Operand, sent: Operand, limit: int = MESSAGE_LIMIT
    ) -> None:
        """Add this call for two buffers of one width, cut by columns to fit the limits in bytes."""
        if self.grouping.size == 1:
            lowering.copy(received, sent)
            return
        rows, width = max(received.spec.shape, sent.spec.shape)
        column = rows * sent.spec.dtype.as_numpy().itemsize
        for piece in pieces(width, column, min(limit, lowering.message_limit)):
            lowering.run(self, [received[:, piece]], [sent[:, piece]])
