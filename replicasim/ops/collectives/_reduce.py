"""All-reduce and reduce-scatter."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replicasim import ops
from replicasim._ir.cost import Cost
from replicasim._ir.grouping import Grouping, ReplicaGrouping
from replicasim._ir.ir import Ir
from replicasim._ir.node import apply, apply_in_place, check_tensors, derived_name
from replicasim._ir.op import Op, ViewOp, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim._tiles import Reorder
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops.collectives._exchange import (
    Collective,
    Operands,
    Placed,
    buffer_cost,
    columns,
    grouping_of,
    packing_cost,
    shard_size,
)
from replicasim.ops.collectives._gather import AllGather, bind_scatter, scatter_cost
from replicasim.ops.collectives._reduction import (
    CollectiveOps,
    Reduction,
    Wire,
    bind_move,
    to_collective_op,
    wire_for,
)

LINEAR = (Reduction.ADD, Reduction.MEAN)


class Reducing(Collective):
    reduction: Reduction
    stages_outputs = True

    @property
    def merge_key(self) -> Hashable:
        return self.kind, self.grouping, self.reduction

    def wire_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return wire_for(self.reduction, dtype, False).dtype

    def _scatter(self, replica: Replica, wire: Wire, out: Array, rows: Array) -> Iterator[Call]:
        """Reduce each member's row of encoded values onto that member."""
        if self.grouping.size == 1:
            yield bind_copy(out, rows[0])
        elif wire.ordered:
            received = replica.scratch(rows.shape, rows.dtype)
            yield from replica.group(self.grouping).all_to_all(received, rows)
            yield from wire.combine(out, received)
        else:
            group = replica.group(self.grouping)
            yield from group.reduce_scatter(wire.carrier(out), wire.carrier(rows), wire.native)


class AllReduce(Reducing):
    # No group was given, so it spans however many replicas the Ir comes to have.
    spans_ir: bool
    # False for a mean whose division the compiler has left to its reader.
    divides: bool = True
    name = "replicated_all_reduce"
    kind, merged_name = "all-reduce", "MultiReplicatedAllReduce"
    stages_inputs = True

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        if self.spans_ir and self.grouping.replicas != ir.replication_factor:
            return replace(self, grouping=Grouping.strided(ir.replication_factor))
        return super().prepare(ir, *inputs)

    def bind_together(
        self, replica: Replica, members: Sequence["AllReduce"], operands: Operands
    ) -> Iterator[Call]:
        outputs, inputs, _ = operands
        wire = wire_for(self.reduction, inputs[0].dtype, replica.reproducible)
        flat = source = operands.flat(replica, outputs, wire.dtype)
        slots = list(columns(flat, inputs))
        native = self.grouping.size > 1 and not wire.ordered
        if (
            len(inputs) == 1
            and native
            and inputs[0].dtype == wire.dtype
            and not wire.needs_encoding
        ):
            source = inputs[0].reshape(-1)
        else:
            for slot, x in zip(slots, inputs, strict=True):
                yield from bind_move(slot, x.reshape(-1))
            yield from wire.encode(flat)

        if native:
            group = replica.group(self.grouping)
            yield from group.all_reduce(wire.carrier(flat), wire.carrier(source), wire.native)
        elif self.grouping.size > 1:
            yield from self._reduce_in_order(replica, wire, flat)

        unfinished = [slot for slot, member in zip(slots, members, strict=True) if member.divides]
        for values in [flat] if len(unfinished) == len(slots) else unfinished:
            yield from wire.decode(replica, values, self.grouping.size)
        for slot, out in zip(slots, outputs, strict=True):
            yield from bind_move(out.reshape(-1), slot)

    def _reduce_in_order(self, replica: Replica, wire: Wire, flat: Array) -> Iterator[Call]:
        # Each member reduces one part, so that no replica holds every other's whole tensor.
        part = replica.scratch((shard_size(flat.size, self.grouping.size),), flat.dtype)
        rows = replica.scratch((self.grouping.size, part.size), flat.dtype)
        yield from bind_scatter(rows, flat, None)
        yield from self._scatter(replica, wire, part, rows)
        yield from replica.group(self.grouping).all_gather(rows, part)
        yield bind_copy(flat, rows.reshape(-1)[: flat.size])

    def cost_together(
        self,
        members: Sequence["AllReduce"],
        outputs: Sequence[Placed],
        inputs: Sequence[Placed],
        reproducible: bool,
    ) -> Cost:
        wire = wire_for(self.reduction, inputs[0].spec.dtype.as_numpy(), reproducible)
        length = sum(spec.nelms for spec, _ in inputs)
        divided = sum(x.spec.nelms for x, m in zip(inputs, members, strict=True) if m.divides)
        total = wire.cost(length, divided, self.grouping.size) + buffer_cost(outputs, wire.dtype)
        if wire.ordered:
            nbytes = length * wire.dtype.itemsize
            total += Cost(calls=2, streamed=4 * nbytes, scratch=nbytes)
        if len(inputs) == 1 and inputs[0].spec.dtype.as_numpy() == wire.dtype:
            return total
        return total + packing_cost([*inputs, *outputs], wire.dtype)

    def traffic(
        self, inputs: Sequence[TensorSpec], reproducible: bool
    ) -> Iterable[tuple[str, int, int]]:
        wire = wire_for(self.reduction, inputs[0].dtype.as_numpy(), reproducible)
        length, size = sum(spec.nelms for spec in inputs), self.grouping.size
        if not wire.ordered:
            return [("Allreduce", length, wire.dtype.itemsize)]
        rows = shard_size(length, size), size * wire.dtype.itemsize
        return [("Alltoall", *rows), ("Allgather", *rows)]

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor | None:
        return apply(self, g=g) if self.reduction in LINEAR else None

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        return [aligned(out, x) for x in inputs]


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
    # Which elements each member gets; the compiler sets it where the result is a shard.
    reorder: Reorder | None = None
    name = "replicated_reduce_scatter"
    kind, merged_name = "reduce-scatter", "MultiReplicatedReduceScatter"

    def infer(self, x: TensorSpec) -> TensorSpec:
        meta_shape = (x.shape or (1,)) if self.makes_shard else ()
        return TensorSpec((shard_size(x.nelms, self.grouping.size),), x.dtype, meta_shape)

    def bind_together(
        self, replica: Replica, members: Sequence["ReduceScatter"], operands: Operands
    ) -> Iterator[Call]:
        outputs, inputs, _ = operands
        first, size = inputs[0], self.grouping.size
        wire = wire_for(self.reduction, first.dtype, replica.reproducible)
        flat = operands.flat(replica, outputs, wire.dtype)

        as_it_is = len(members) == 1 and self.reorder is None and not wire.needs_encoding
        if as_it_is and first.size == size * flat.size:
            rows = first.reshape(size, flat.size)
        else:
            rows = replica.scratch((size, flat.size), first.dtype)
            for member, x, block in zip(members, inputs, columns(rows, outputs), strict=True):
                yield from bind_scatter(block, x, member.reorder)
        if rows.dtype != wire.dtype:
            narrow, rows = rows, replica.scratch(rows.shape, wire.dtype)
            yield bind_copy(rows, narrow)

        yield from wire.encode(rows)
        yield from self._scatter(replica, wire, flat, rows)
        yield from wire.decode(replica, flat, size)
        for slot, out in zip(columns(flat, outputs), outputs, strict=True):
            yield from bind_move(out, slot)

    def cost_together(
        self,
        members: Sequence["ReduceScatter"],
        outputs: Sequence[Placed],
        inputs: Sequence[Placed],
        reproducible: bool,
    ) -> Cost:
        first, size = inputs[0].spec, self.grouping.size
        wire = wire_for(self.reduction, first.dtype.as_numpy(), reproducible)
        length = sum(spec.nelms for spec, _ in outputs)
        total = wire.cost(size * length, length, size) + buffer_cost(outputs, wire.dtype)
        if len(members) > 1 or self.reorder is not None or first.nelms != size * length:
            for member, (x, _) in zip(members, inputs, strict=True):
                total += scatter_cost(x, size, member.reorder) + Cost(scratch=x.nbytes)
        if first.dtype.as_numpy() != wire.dtype:
            total += packing_cost(inputs, wire.dtype)
            total += Cost(scratch=size * length * wire.dtype.itemsize)
        elif len(members) == 1:
            return total
        return total + packing_cost(outputs, wire.dtype)

    def traffic(
        self, inputs: Sequence[TensorSpec], reproducible: bool
    ) -> Iterable[tuple[str, int, int]]:
        wire = wire_for(self.reduction, inputs[0].dtype.as_numpy(), reproducible)
        size = self.grouping.size
        length = sum(shard_size(spec.nelms, size) for spec in inputs)
        name = "Alltoall" if wire.ordered else "Reduce_scatter_block"
        return [(name, length, size * wire.dtype.itemsize)]

    def grad(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor | None:
        if self.reduction not in LINEAR:
            return None
        if self.reduction is Reduction.MEAN:
            g = g / self.grouping.size
        whole = apply(AllGather(self.grouping, "meta_shape" if self.makes_shard else "concat"), g=g)
        return reshaped(whole if whole.nelms == x.nelms else ops.slice(whole, 0, x.nelms), x.shape)

    @property
    def cuts_shard(self) -> bool:
        return self.makes_shard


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
) -> Tensor:
    """Each member's part of the flattened reduction of `t`, padded with zeros to equal lengths.

    Over two replicas, `[1, 2, 3]` and `[10, 20, 30]` give `[11, 22]` and `[33, 0]`. With the last
    argument set, the parts are shards, whose elements the balanced reorder chooses.
    """
    makes_shard = bool(configure_output_for_replicated_tensor_sharding)
    scatter = ReduceScatter(grouping_of(group), reduction_of(t, op), makes_shard)
    return apply(scatter, derived_name(t, "reduce_scattered"), t=t)
