"""All-reduce and reduce-scatter."""

from collections.abc import Sequence
from dataclasses import field, replace
from functools import cache

from replicasim import dtypes, ops
from replicasim._ir.grouping import Grouping, ReplicaGrouping, grouping_of
from replicasim._ir.ir import Ir
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.messages import Message
from replicasim._ir.node import apply, apply_in_place, check_tensors, derived_name
from replicasim._ir.op import Op, ViewOp
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import Numbers, Term
from replicasim._ir.traffic import Pattern, Share
from replicasim._tiles import Reorder
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops.collectives._buffers import Split, shard_size
from replicasim.ops.collectives._collective import Collective, Member, divided_axis
from replicasim.ops.collectives._gather import AllGather, OutputShape
from replicasim.ops.collectives._reduction import (
    CollectiveOps,
    Combine,
    Decode,
    Encode,
    Reduction,
    Wire,
    to_collective_op,
    wire_for,
)

LINEAR = (Reduction.ADD, Reduction.MEAN)
# For each reduction, MPICH allocates a buffer as large as the result. From 32 MiB on, glibc maps
# such a block afresh each time, and its page faults take as long as the reduction, or far longer.
LARGEST_RESULT = 30 * 2**20


@cache
def _wire_dtype(reduction: Reduction, dtype: dtypes.dtype) -> dtypes.dtype:
    return dtypes.dtype.as_dtype(wire_for(reduction, dtype.as_numpy(), False).dtype)


class Reducing(Collective):
    """A collective that reduces. Its `exchange` is `encode`, a `message`, and then `decode`."""

    reduction: Reduction
    # The op that the user wrote, if autodiff made this one as its gradient.
    written: str | None = field(default=None, kw_only=True, compare=False)

    @property
    def gradient_of(self) -> str | None:
        return self.written

    @property
    def reduces_by(self) -> str:
        return self.reduction.value

    def wire_dtype(self, dtype: dtypes.dtype) -> dtypes.dtype:
        return _wire_dtype(self.reduction, dtype)

    def overwrites_sent(self, dtype: dtypes.dtype) -> bool:
        return wire_for(self.reduction, dtype.as_numpy(), False).needs_encoding

    def encode(self, lowering: Lowering, sent: Operand) -> Wire:
        """Make the values ready for MPI to reduce."""
        wire = wire_for(self.reduction, sent.spec.dtype.as_numpy(), lowering.reproducible)
        if wire.needs_encoding:
            lowering.run(Encode(wire), [sent], [sent])
        return wire

    def decode(self, lowering: Lowering, wire: Wire, values: Operand) -> None:
        if wire.decodes(self.grouping.size):
            lowering.run(Decode(wire, self.grouping.size), [values], [values])

    def message(self, function: str, pattern: Pattern, wire: Wire) -> Message:
        return Message(function, pattern, self.grouping, wire.native, wire.carrier_dtype)

    def _scatter(self, lowering: Lowering, wire: Wire, out: Operand, rows: Operand) -> None:
        """Reduce each member's row of encoded values onto that member."""
        # Pieces of the rows would have to be packed, which costs as much as the page faults.
        if (wire.ordered or out.spec.nbytes > LARGEST_RESULT) and self.grouping.size > 1:
            arrived = lowering.scratch(rows.spec.shape, rows.spec.dtype)
            Message("Alltoall", Pattern.ALL_TO_ALL, self.grouping).send(lowering, arrived, rows)
            lowering.run(Combine(wire), [out], [arrived])
        else:
            scatter = self.message("Reduce_scatter_block", Pattern.REDUCE_SCATTER, wire)
            scatter.send(lowering, out, rows)

    def terms(self, inputs: Sequence[TensorSpec], numbers: Numbers) -> Sequence[Term]:
        scale = 1 / self.grouping.size if self.reduction is Reduction.MEAN else 1
        return [Term((0,), scale=scale)] if self.reduction in LINEAR else []


class AllReduce(Reducing):
    # No group was given, so it spans however many replicas the Ir comes to have.
    spans_ir: bool
    # False for a mean whose division the compiler has left to its reader.
    divides: bool = True
    name = "replicated_all_reduce"
    kind, pattern = "all-reduce", Pattern.ALL_REDUCE
    per_tensor = "spans_ir", "divides"
    in_place = True

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        if self.spans_ir and self.grouping.replicas != ir.replication_factor:
            return replace(self, grouping=Grouping.strided(ir.replication_factor))
        return super().prepare(ir, *inputs)

    def exchange(
        self, lowering: Lowering, received: Operand, sent: Operand, members: Sequence[Member]
    ) -> None:
        wire, size = self.encode(lowering, sent), self.grouping.size
        if wire.ordered and size > 1:
            # Each member reduces one part, so that no replica holds every other's whole tensor.
            length, dtype = shard_size(sent.spec.nelms, size), sent.spec.dtype
            part, rows = (
                lowering.scratch((1, length), dtype),
                lowering.scratch((size, length), dtype),
            )
            Split(size).pack(lowering, rows, sent)
            self._scatter(lowering, wire, part, rows)
            Message("Allgather", Pattern.ALL_GATHER, self.grouping).send(lowering, rows, part)
            lowering.copy(received, rows.reshape((1, size * length))[:, : sent.spec.nelms])
        else:
            message = self.message("Allreduce", self.pattern, wire)
            message.send(lowering, received, sent, LARGEST_RESULT)
        unfinished = [values for member, values in members if member.divides]
        for values in [received] if len(unfinished) == len(members) else unfinished:
            self.decode(lowering, wire, values)

    def made_from(self, position: int) -> Share:
        return Share(range(self.grouping.size))

    def without_scaling(self, dtype: dtypes.dtype) -> tuple[Op, float] | None:
        size = self.grouping.size
        exact = size.bit_count() == 1 and dtype in (dtypes.float32, dtypes.float64)
        if exact and self.reduction is Reduction.MEAN:
            return replace(self, divides=False), 1 / size
        return None

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor | None:
        return apply(replace(self, written=self.name), g=g) if self.reduction in LINEAR else None


class AllReduceOfPartials(AllReduce):
    """The all-reduce that ends a tensor-parallel block."""

    name = "replicated_all_reduce_identical_grad_inputs"

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g


class SharedInput(ViewOp):
    """The identity that starts a tensor-parallel block."""

    backward: AllReduce
    name = "replicated_all_reduce_identical_inputs"

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return apply(self.backward, g=g)


class ReduceScatter(Reducing):
    makes_shard: bool
    # The axis that it cuts. With None, it cuts the flattened tensor and pads it.
    axis: int | None = None
    # Which elements each member gets; the compiler sets it where the result is a shard.
    reorder: Reorder | None = None
    name = "replicated_reduce_scatter"
    kind, pattern = "reduce-scatter", Pattern.REDUCE_SCATTER
    per_tensor = "makes_shard", "axis", "reorder"
    cuts = True

    def infer(self, x: TensorSpec) -> TensorSpec:
        if self.axis is not None:
            shape = list(x.shape)
            shape[self.axis] //= self.grouping.size
            return TensorSpec(shape, x.dtype)
        meta_shape = (x.shape or (1,)) if self.makes_shard else ()
        return TensorSpec((shard_size(x.nelms, self.grouping.size),), x.dtype, meta_shape)

    @property
    def splits(self) -> tuple[Split, Split]:
        return Split(self.grouping.size, self.axis or 0, self.reorder), Split()

    def exchange(
        self, lowering: Lowering, received: Operand, sent: Operand, members: Sequence[Member]
    ) -> None:
        wire = self.encode(lowering, sent)
        self._scatter(lowering, wire, received, sent)
        self.decode(lowering, wire, received)

    def made_from(self, position: int) -> Share:
        return Share(range(self.grouping.size), position)

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor | None:
        if self.reduction not in LINEAR:
            return None
        if self.reduction is Reduction.MEAN:
            g = g / self.grouping.size
        form: OutputShape = "meta_shape" if self.makes_shard else "concat"
        whole = apply(AllGather(self.grouping, form, self.axis or 0, sums_gradients=True), g=g)
        return reshaped(whole if whole.nelms == x.nelms else ops.slice(whole, 0, x.nelms), x.shape)

    @property
    def cuts_shard(self) -> bool:
        return self.makes_shard

    @property
    def cut_axis(self) -> int:
        return self.axis or 0


def reduction_of(t: Tensor, op: CollectiveOps) -> Reduction:
    check_tensors(t=t)
    reduction = to_collective_op(op)
    if t.dtype._is_float8:
        raise TypeError(f"'{t.name}' is {t.dtype.name}, which can be gathered but not reduced.")
    return reduction


def _all_reduce(
    t: Tensor, op: CollectiveOps, group: ReplicaGrouping | None, kind: type[AllReduce] = AllReduce
) -> AllReduce:
    return kind(grouping_of(group), reduction_of(t, op), group is None)


def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The reduction of `t` over each group, on every member. By default all replicas are one group.

    Over two replicas, `[1, 2]` and `[10, 20]` give `[11, 22]` on both.
    """
    return apply(_all_reduce(t, op, group), derived_name(t, "all_reduce"), t=t)


def replicated_all_reduce_(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """As `replicated_all_reduce`, but overwrites `t` and returns an alias of it."""
    return apply_in_place(_all_reduce(t, op, group), derived_name(t, "all_reduce"), t=t)


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """`t` unchanged, with an all-reduce as its gradient: the way into a tensor-parallel block."""
    return apply(SharedInput(_all_reduce(t, op, group)), derived_name(t, "shared"), t=t)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """An all-reduce whose gradient passes unchanged: the way out of a tensor-parallel block."""
    return apply(_all_reduce(t, op, group, AllReduceOfPartials), derived_name(t, "all_reduce"), t=t)


def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
    *,
    axis: int | None = None,
) -> Tensor:
    """Each member's part of the reduction of `t`: along `axis`, or else of `t` flattened.

    Over two replicas, `[1, 2, 3]` and `[10, 20, 30]` give `[11, 22]` and `[33, 0]`: zeros pad the
    parts of a flattened tensor. An `axis` must divide evenly, and the parts keep the rank of `t`.
    With `configure_output_for_replicated_tensor_sharding`, the parts are shards, whose elements the
    balanced reorder chooses.
    """
    makes_shard = bool(configure_output_for_replicated_tensor_sharding)
    grouping, reduction = grouping_of(group), reduction_of(t, op)
    if axis is not None:
        if makes_shard:
            raise ValueError(
                "A shard is flat, so it cannot be cut along an axis. Drop one of the two."
            )
        axis = divided_axis(ReduceScatter.name, t, axis, grouping)
    scatter = ReduceScatter(grouping, reduction, makes_shard, axis)
    return apply(scatter, derived_name(t, "reduce_scattered"), t=t)
