"""All-gather, and the slices that are its mirror image."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Literal, get_args

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.grouping import ReplicaGrouping, grouping_of
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.messages import Message
from replicasim._ir.node import apply, check_tensors, derived_name
from replicasim._ir.op import Activity, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.traffic import Pattern, Share
from replicasim._support.arrays import Array, Call
from replicasim._support.choices import check_choice
from replicasim._tiles import Reorder
from replicasim.ops._axes import checked_axis
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops.collectives._buffers import Split, reorder_cost, shard_size
from replicasim.ops.collectives._collective import Collective, Grouped, Member, divided_axis
from replicasim.ops.collectives._reduction import Reduction

OutputShape = Literal["new_axis", "concat", "meta_shape", "auto"]


class AllGather(Collective):
    output_shape: OutputShape
    axis: int = 0
    # Which elements each member holds; the compiler sets it where shards are put back together.
    reorder: Reorder | None = None
    # Its gradient is a reduce-scatter, for members whose gradients differ. If not, a slice.
    sums_gradients: bool = False
    name = "replicated_all_gather"
    kind, pattern = "all-gather", Pattern.ALL_GATHER
    per_tensor = "output_shape", "axis", "reorder", "sums_gradients"
    moves_data = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        if self.output_shape == "meta_shape":
            return TensorSpec(x.meta_shape, x.dtype)
        if self.output_shape == "new_axis":
            return TensorSpec((self.grouping.size, *x.shape), x.dtype)
        shape = list(x.shape or (1,))
        shape[self.axis] *= self.grouping.size
        return TensorSpec(shape, x.dtype)

    @property
    def splits(self) -> tuple[Split, Split]:
        return Split(), Split(self.grouping.size, self.axis, self.reorder)

    def exchange(
        self, lowering: Lowering, received: Operand, sent: Operand, members: Sequence[Member]
    ) -> None:
        Message("Allgather", self.pattern, self.grouping).send(lowering, received, sent)

    def made_from(self, position: int) -> Share:
        return Share(range(self.grouping.size))

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        if self.sums_gradients:
            # Imported here, since each of the two is the other's gradient.
            from replicasim.ops.collectives._reduce import ReduceScatter

            axis = None if self.joins_shards else self.axis
            scatter = ReduceScatter(
                self.grouping, Reduction.ADD, self.joins_shards, axis, written=self.name
            )
            return reshaped(apply(scatter, g=g), x.shape)
        if self.output_shape == "meta_shape":
            return apply(ShardSlice(self.grouping, undoes_gather=True), g=g)
        return reshaped(apply(OwnSlice(self.grouping, self.axis, undoes_gather=True), g=g), x.shape)

    @property
    def joins_shards(self) -> bool:
        return self.output_shape == "meta_shape"

    @property
    def gathered_axis(self) -> int | None:
        return self.axis if self.output_shape == "concat" else None


class OwnSlice(Grouped):
    axis: int
    undoes_gather: bool = False
    name = "replicated_slice"
    moves_data = strided = cuts = True
    activity = Activity.REORDER

    def infer(self, x: TensorSpec) -> TensorSpec:
        length = x.shape[self.axis] // self.grouping.size
        kept = () if length == 1 else (length,)
        return TensorSpec((*x.shape[: self.axis], *kept, *x.shape[self.axis + 1 :]), x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterator[Call]:
        part = np.split(x, self.grouping.size, self.axis)[self.grouping.position_of(replica.index)]
        yield bind_copy(out, part if part.ndim == out.ndim else part.squeeze(self.axis))

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return cost.copy(out, out)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.OPAQUE, nbytes=2 * outputs[0].nbytes)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        shape = list(x.shape)
        shape[self.axis] //= self.grouping.size
        return apply(AllGather(self.grouping, "concat", self.axis), g=reshaped(g, shape))

    @property
    def cut_axis(self) -> int:
        return self.axis

    @property
    def gradient_of(self) -> str | None:
        return AllGather.name if self.undoes_gather else None


class ShardSlice(Grouped):
    # Set by the compiler.
    reorder: Reorder | None = None
    undoes_gather: bool = False
    name = "replica_sharded_slice"
    moves_data = cuts = True
    activity = Activity.REORDER

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec((shard_size(x.nelms, self.grouping.size),), x.dtype, x.shape or (1,))

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        assert self.reorder is not None
        member = self.grouping.position_of(replica.index)
        return self.reorder.bind_shard(x, member, out, replica.scratch)

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return reorder_cost(self.reorder, x, range(1)) if self.reorder else cost.copy(out, out)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.OPAQUE, nbytes=2 * outputs[0].nbytes)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return reshaped(apply(AllGather(self.grouping, "meta_shape"), g=g), x.shape)

    @property
    def cuts_shard(self) -> bool:
        return True

    @property
    def cut_axis(self) -> int:
        return 0

    @property
    def gradient_of(self) -> str | None:
        return AllGather.name if self.undoes_gather else None


def replicated_all_gather(
    t: Tensor,
    axis: int = 0,
    group: ReplicaGrouping | None = None,
    output_shape: OutputShape = "auto",
    *,
    gradient: Literal["slice", "reduce_scatter"] = "slice",
) -> Tensor:
    """The members' tensors together, on every member.

    Over two replicas, `[1, 2]` and `[3, 4]` give `[1, 2, 3, 4]` with `"concat"`, which joins along
    `axis`, and `[[1, 2], [3, 4]]` with `"new_axis"`. `"meta_shape"` puts shards back together.
    `"auto"` does that for a shard, and otherwise joins.

    Its gradient is each member's `"slice"` of its own, which is right if all members go on to
    compute the same thing. If they do not, as in sequence parallelism and FSDP, choose
    `"reduce_scatter"`, which sums the members' gradients.
    """
    check_tensors(t=t)
    if gradient not in ("slice", "reduce_scatter"):
        raise ValueError(f"gradient must be 'slice' or 'reduce_scatter', not {gradient!r}.")
    check_choice("output_shape", output_shape, get_args(OutputShape))
    if not isinstance(axis, Integral):
        raise ValueError(f"axis must be an int, not {axis!r}.")
    if output_shape == "auto":
        output_shape = "meta_shape" if t.meta_shape else "concat"
    if output_shape == "meta_shape" and not t.meta_shape:
        raise ValueError(f"'{t.name}' is not a shard, so it has no meta_shape to be gathered to.")
    joins = output_shape == "concat" and (t.rank > 0 or axis not in (0, -1))
    axis = checked_axis(AllGather.name, t, axis) if joins else 0
    gather = AllGather(grouping_of(group), output_shape, axis, sums_gradients=gradient != "slice")
    return apply(gather, derived_name(t, "all_gathered"), t=t)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Each member's equal part of its own `t` along an axis, which is dropped if one long.

    Over two replicas, `[1, 2, 3, 4]` gives `[1, 2]` and `[3, 4]`. Nothing is communicated.
    """
    grouping = grouping_of(group)
    axis = divided_axis(OwnSlice.name, t, axis, grouping)
    return apply(OwnSlice(grouping, axis), derived_name(t, "replicated_slice"), t=t)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Each member's shard of its own `t`. Nothing is communicated."""
    check_tensors(t=t)
    return apply(ShardSlice(grouping_of(group)), derived_name(t, "shard"), t=t)
