"""Broadcast."""

from collections.abc import Sequence

from replicasim._ir.grouping import ReplicaGrouping, grouping_of
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.messages import Message
from replicasim._ir.node import apply, check_tensors, derived_name
from replicasim._ir.tensor import Tensor
from replicasim._ir.traffic import Pattern, Share
from replicasim._support.arrays import Array
from replicasim.ops.collectives._collective import Collective, Member, checked_position
from replicasim.ops.collectives._mask import KeepOn
from replicasim.ops.collectives._reduce import AllReduce
from replicasim.ops.collectives._reduction import Reduction


class FromRoot(Message):
    root: int = 0

    def arguments(self, position: int, received: Array, sent: Array) -> tuple[object, ...]:
        return received, self.root


class Broadcast(Collective):
    root: int
    name = "replicated_broadcast"
    kind, pattern = "broadcast", Pattern.TREE
    moves_data = in_place = True

    def exchange(
        self, lowering: Lowering, received: Operand, sent: Operand, members: Sequence[Member]
    ) -> None:
        lowering.copy(received, sent)
        message = FromRoot("Bcast", self.pattern, self.grouping, root=self.root)
        message.send(lowering, received, received)

    def made_from(self, position: int) -> Share:
        return Share((self.root,))

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        total = apply(AllReduce(self.grouping, Reduction.ADD, spans_ir=False), g=g)
        return apply(KeepOn(self.grouping, (self.root,)), g=total)


def replicated_broadcast(t: Tensor, root: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """The `t` of the member at position `root`, on every member.

    Over two replicas, `[1, 2]` and `[3, 4]` give `[1, 2]` on both. The gradient is the sum of the
    members' gradients on the root, and zeros on the others.
    """
    check_tensors(t=t)
    grouping = grouping_of(group)
    op = Broadcast(grouping, checked_position("root", root, grouping))
    return apply(op, derived_name(t, "broadcast"), t=t)
