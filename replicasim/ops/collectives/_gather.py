"""All-gather, and the slices that are its mirror image."""

import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Literal, get_args

import numpy as np

from replicasim._ir import cost
from replicasim._ir.cost import Cost
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.node import apply, check_tensors, derived_name
from replicasim._ir.op import bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim._tiles import Reorder
from replicasim.ops._axes import checked_axis
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops.collectives._exchange import (
    Collective,
    Grouped,
    Operands,
    Placed,
    buffer_cost,
    columns,
    grouping_of,
    packing_cost,
    shard_size,
)
from replicasim.ops.collectives._reduction import bind_move

OutputShape = Literal["new_axis", "concat", "meta_shape", "auto"]


def bind_scatter(rows: Array, whole: Array, reorder: Reorder | None) -> Iterator[Call]:
    """Deal a tensor's elements out to `rows`, a row for each member, and zero the padding."""
    if reorder is not None:
        yield from reorder.bind_rearrange(whole, rows)
    elif whole.size:
        flat, zero = whole.reshape(-1), np.zeros((), rows.dtype)
        full, rest = divmod(whole.size, rows.shape[1])
        yield bind_copy(rows[:full], flat[: whole.size - rest].reshape(full, -1))
        if full < len(rows):
            yield bind_copy(rows[full:], zero)
            yield bind_copy(rows[full, :rest], flat[whole.size - rest :])


def scatter_cost(whole: TensorSpec, members: int, reorder: Reorder | None) -> Cost:
    """Dealing a tensor out to its members' rows, or putting it together from them."""
    if reorder is None:
        return cost.copy(whole, whole) + Cost(rows=members)
    copies, runs = reorder.moves()
    if not copies:
        return Cost(calls=members, elements=whole.nelms)
    return Cost(calls=members * copies, streamed=2 * whole.nbytes, rows=members * runs)


class AllGather(Collective):
    output_shape: OutputShape
    axis: int = 0
    # Which elements each member holds; the compiler sets it where shards are put back together.
    reorder: Reorder | None = None
    name = "replicated_all_gather"
    kind, merged_name = "all-gather", "MultiReplicatedAllGather"
    moves_data = stages_inputs = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        if self.output_shape == "meta_shape":
            return TensorSpec(x.meta_shape, x.dtype)
        if self.output_shape == "new_axis":
            return TensorSpec((self.grouping.size, *x.shape), x.dtype)
        shape = list(x.shape or (1,))
        shape[self.axis] *= self.grouping.size
        return TensorSpec(shape, x.dtype)

    def bind_together(
        self, replica: Replica, members: Sequence["AllGather"], operands: Operands
    ) -> Iterator[Call]:
        outputs, inputs, _ = operands
        flat = operands.flat(replica, inputs, inputs[0].dtype)
        for slot, x in zip(columns(flat, inputs), inputs, strict=True):
            yield from bind_move(slot, x.reshape(-1))

        shape = (self.grouping.size, flat.size)
        direct = len(members) == 1 and self.output_shape != "meta_shape" and self.axis == 0
        rows = outputs[0].reshape(shape) if direct else replica.scratch(shape, flat.dtype)
        if self.grouping.size == 1:
            yield bind_copy(rows, flat)
        else:
            yield from replica.group(self.grouping).all_gather(rows, flat)
        if not direct:
            for member, out, block in zip(members, outputs, columns(rows, inputs), strict=True):
                yield from member._unpack(out, block)

    def _unpack(self, out: Array, rows: Array) -> Iterable[Call]:
        if self.reorder is not None:
            # A remote buffer may be longer than the shards that it holds.
            return self.reorder.bind_undo(rows[:, : self.reorder.shard_size], out)
        if not out.size:
            return []
        outer = math.prod(out.shape[: self.axis])
        parts = rows.reshape(len(rows), outer, -1, copy=False)
        return [bind_copy(out.reshape(outer, len(rows), -1), parts.swapaxes(0, 1))]

    def cost_together(
        self,
        members: Sequence["AllGather"],
        outputs: Sequence[Placed],
        inputs: Sequence[Placed],
        reproducible: bool,
    ) -> Cost:
        wire, size = inputs[0].spec.dtype.as_numpy(), self.grouping.size
        total = buffer_cost(inputs, wire)
        if len(members) > 1:
            total += packing_cost(inputs, wire)
        elif self.output_shape != "meta_shape" and self.axis == 0:
            return total if size > 1 else cost.copy(outputs[0].spec, inputs[0].spec)
        for member, (out, _) in zip(members, outputs, strict=True):
            total += scatter_cost(out, size, member.reorder) + Cost(scratch=out.nbytes)
        return total

    def traffic(
        self, inputs: Sequence[TensorSpec], reproducible: bool
    ) -> Iterable[tuple[str, int, int]]:
        column = self.grouping.size * inputs[0].dtype.as_numpy().itemsize
        return [("Allgather", sum(spec.nelms for spec in inputs), column)]

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        if self.output_shape == "meta_shape":
            return apply(ShardSlice(self.grouping), g=g)
        return reshaped(apply(OwnSlice(self.grouping, self.axis), g=g), x.shape)

    @property
    def joins_shards(self) -> bool:
        return self.output_shape == "meta_shape"


class OwnSlice(Grouped):
    axis: int
    name = "replicated_slice"
    moves_data = strided = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        length = x.shape[self.axis] // self.grouping.size
        kept = () if length == 1 else (length,)
        return TensorSpec((*x.shape[: self.axis], *kept, *x.shape[self.axis + 1 :]), x.dtype)

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterator[Call]:
        part = np.split(x, self.grouping.size, self.axis)[self.grouping.position_of(replica.index)]
        yield bind_copy(out, part if part.ndim == out.ndim else part.squeeze(self.axis))

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return cost.copy(out, out)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        shape = list(x.shape)
        shape[self.axis] //= self.grouping.size
        return apply(AllGather(self.grouping, "concat", self.axis), g=reshaped(g, shape))


class ShardSlice(Grouped):
    # Set by the compiler.
    reorder: Reorder | None = None
    name = "replica_sharded_slice"
    moves_data = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec((shard_size(x.nelms, self.grouping.size),), x.dtype, x.shape or (1,))

    def bind(self, replica: Replica, out: Array, x: Array) -> Iterable[Call]:
        assert self.reorder is not None
        return self.reorder.bind_shard(x, self.grouping.position_of(replica.index), out)

    def cost(self, out: TensorSpec, x: TensorSpec) -> Cost:
        return scatter_cost(x, self.grouping.size, self.reorder) * (1 / self.grouping.size)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return reshaped(apply(AllGather(self.grouping, "meta_shape"), g=g), x.shape)

    @property
    def cuts_shard(self) -> bool:
        return True


def replicated_all_gather(
    t: Tensor,
    axis: int = 0,
    group: ReplicaGrouping | None = None,
    output_shape: OutputShape = "auto",
) -> Tensor:
    """The members' tensors together, on every member.

    Over two replicas, `[1, 2]` and `[3, 4]` give `[1, 2, 3, 4]` with `"concat"`, which joins along
    `axis`, and `[[1, 2], [3, 4]]` with `"new_axis"`. `"meta_shape"` puts shards back together.
    `"auto"` does that for a shard, and otherwise joins.
    """
    check_tensors(t=t)
    if output_shape not in get_args(OutputShape):
        raise ValueError(
            f"output_shape must be one of {get_args(OutputShape)}, not {output_shape!r}."
        )
    if not isinstance(axis, Integral):
        raise ValueError(f"axis must be an int, not {axis!r}.")
    if output_shape == "auto":
        output_shape = "meta_shape" if t.meta_shape else "concat"
    if output_shape == "meta_shape" and not t.meta_shape:
        raise ValueError(f"'{t.name}' is not a shard, so it has no meta_shape to be gathered to.")
    joins = output_shape == "concat" and (t.rank > 0 or axis not in (0, -1))
    axis = checked_axis(AllGather.name, t, axis) if joins else 0
    gather = AllGather(grouping_of(group), output_shape, axis)
    return apply(gather, derived_name(t, "all_gathered"), t=t)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Each member's equal part of its own `t` along an axis, which is dropped if one long.

    Over two replicas, `[1, 2, 3, 4]` gives `[1, 2]` and `[3, 4]`. Nothing is communicated.
    """
    axis, grouping = checked_axis(OwnSlice.name, t, axis), grouping_of(group)
    if t.shape[axis] % grouping.size:
        raise ValueError(f"Axis {axis} of {t.shape} does not divide among {grouping.size} members.")
    return apply(OwnSlice(grouping, axis), derived_name(t, "replicated_slice"), t=t)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Each member's shard of its own `t`. Nothing is communicated."""
    check_tensors(t=t)
    return apply(ShardSlice(grouping_of(group)), derived_name(t, "shard"), t=t)
