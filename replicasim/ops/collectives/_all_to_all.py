"""All-to-all."""

from collections.abc import Sequence

from replicasim._ir.grouping import ReplicaGrouping, grouping_of
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.messages import Message
from replicasim._ir.node import apply, derived_name
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.traffic import Pattern, Share
from replicasim.ops._axes import checked_axis
from replicasim.ops.collectives._buffers import Split
from replicasim.ops.collectives._collective import Collective, Member, divided_axis


class AllToAll(Collective):
    split_axis: int
    concat_axis: int
    name = "replicated_all_to_all"
    kind, pattern = "all-to-all", Pattern.ALL_TO_ALL
    per_tensor = "split_axis", "concat_axis"
    moves_data = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        shape = list(x.shape)
        shape[self.split_axis] //= self.grouping.size
        shape[self.concat_axis] *= self.grouping.size
        return TensorSpec(shape, x.dtype)

    @property
    def splits(self) -> tuple[Split, Split]:
        size = self.grouping.size
        return Split(size, self.split_axis), Split(size, self.concat_axis)

    def exchange(
        self, lowering: Lowering, received: Operand, sent: Operand, members: Sequence[Member]
    ) -> None:
        Message("Alltoall", self.pattern, self.grouping).send(lowering, received, sent)

    def made_from(self, position: int) -> Share:
        return Share(range(self.grouping.size), position)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(AllToAll(self.grouping, self.concat_axis, self.split_axis), g=g)

    @property
    def cut_axis(self) -> int:
        return self.split_axis

    @property
    def gathered_axis(self) -> int:
        return self.concat_axis


def replicated_all_to_all(
    t: Tensor, split_axis: int, concat_axis: int, group: ReplicaGrouping | None = None
) -> Tensor:
    """Cut `t` along `split_axis`, send piece `i` to member `i`, and join along `concat_axis`.

    Over two replicas, `[1, 2]` and `[3, 4]` give `[1, 3]` and `[2, 4]`. The pieces are joined in
    member order, and the number of axes stays the same.
    """
    grouping = grouping_of(group)
    split_axis = divided_axis(AllToAll.name, t, split_axis, grouping)
    op = AllToAll(grouping, split_axis, checked_axis(AllToAll.name, t, concat_axis))
    return apply(op, derived_name(t, "all_to_all"), t=t)
