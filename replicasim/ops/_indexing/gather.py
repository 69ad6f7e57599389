"""Ops that look entries up by index. An index out of range, or negative, selects nothing."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from replicasim import dtypes
from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import apply, check_tensor_ipu_and_tile_set, check_tensors, op_error
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.terms import linear_in_first
from replicasim._ir.variables import Constant, Variable
from replicasim._support.arrays import Array, Call, Shape
from replicasim._tiles import Target, TileMapping, columns
from replicasim.errors import ProgramError
from replicasim.ops._axes import checked_axis
from replicasim.ops._indexing.indices import BoundIndices, require_integers
from replicasim.ops._indexing.shape import Reshape, reshaped, transpose
from replicasim.ops._nn.fused import FusedGradient


def gathered_shape(table: Shape, indices: Shape, axis: int) -> Shape:
    return (*table[:axis], *indices, *table[axis + 1 :])


def bind_scatter_add(
    replica: Replica, table: Array, indices: Array, updates: Array, axis: int
) -> Iterator[Call]:
    """Calls that add `updates` to the entries of `table` that `gather` would read them from.

    Both are C-contiguous and of one dtype. Repeated indices accumulate, in order, and those out
    of range are dropped.
    """
    if not table.size or not updates.size:
        return
    before, extent = math.prod(table.shape[:axis]), table.shape[axis]
    flat, updates = table.reshape(-1, copy=False), updates.reshape(before, indices.size, -1)
    # `add.at` is quick only on flat arrays, and pays by the element: so add floats in pairs.
    if table.dtype in (np.float32, np.float64) and updates.shape[2] % 2 == 0:
        pair = np.result_type(table.dtype, np.complex64)
        flat, updates = flat.view(pair), updates.view(pair)
    after = updates.shape[2]
    first_entry = np.arange(before)[:, None, None] * (extent * after) + np.arange(after)
    bound = BoundIndices(replica, indices, extent)
    positions = replica.scratch((updates.size,), np.intp)
    kept_updates = replica.scratch((updates.size,), updates.dtype)

    def call() -> None:
        entries, values = bound.values, updates
        if not bound.load():
            kept = np.flatnonzero(~bound.outside)
            values = kept_updates[: before * len(kept) * after].reshape(before, len(kept), after)
            updates.take(kept, 1, values, "clip")
            entries = entries[kept]
        targets = positions[: values.size]
        np.add(first_entry, (entries * after)[:, None], targets.reshape(values.shape))
        np.add.at(flat, targets, values.reshape(-1))

    yield call


class Gather(Op):
    axis: int
    strided = moves_data = True

    def infer(self, table: TensorSpec, indices: TensorSpec) -> TensorSpec:
        return TensorSpec(gathered_shape(table.shape, indices.shape, self.axis), table.dtype)

    def check(self, table: TensorSpec, indices: TensorSpec) -> None:
        require_integers("indices", indices)

    def layout(self, index: int, spec: TensorSpec, target: Target, tile: int) -> TileMapping | None:
        if index != 0:
            return None
        return columns(spec.shape, spec.dtype.as_numpy().itemsize, target, tile, axis=self.axis)

    def bind(self, replica: Replica, out: Array, table: Array, indices: Array) -> Iterable[Call]:
        axis, zero = self.axis, np.zeros((), out.dtype)
        if not table.size:
            yield bind_copy(out, zero)
            return
        out = out.reshape(gathered_shape(table.shape, (indices.size,), axis), copy=False)
        taken = out
        if not table.flags.c_contiguous:
            # `take` would copy the whole table. A transposed one is read as it lies in memory.
            order = sorted(range(table.ndim), key=lambda a: -table.strides[a])
            table, out, axis = table.transpose(order), out.transpose(order), order.index(axis)
            taken = replica.scratch(out.shape, out.dtype)
        if not table.flags.c_contiguous:
            table, sliced = replica.scratch(table.shape, table.dtype), table
            yield bind_copy(table, sliced)
        bound, by_entry = BoundIndices(replica, indices, table.shape[axis]), taken.swapaxes(0, axis)

        def call() -> None:
            in_range = bound.load()
            table.take(bound.values, axis, taken, "clip")
            if not in_range:
                by_entry[bound.outside] = zero

        yield call
        if taken is not out:
            yield bind_copy(out, taken)

    def cost(self, out: TensorSpec, table: TensorSpec, indices: TensorSpec) -> Cost:
        runs = math.prod(table.shape[: self.axis]) * indices.nelms
        return Cost(calls=5, streamed=2 * out.nbytes, elements=2 * runs)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.OPAQUE, nbytes=2 * outputs[0].nbytes + inputs[1].nbytes)

    def grad(self, g: Tensor, y: Tensor, table: Tensor, indices: Tensor) -> tuple[Tensor, None]:
        return apply(GatherGrad(self.axis, table.shape), g=g, indices=indices), None

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        _, indices = inputs
        after = range(self.axis + indices.rank, out.rank)
        looked_up = Route(tuple(range(self.axis, self.axis + indices.rank)))
        return [Route((*range(self.axis), None, *after)), looked_up]


class GatherGrad(Op):
    axis: int
    shape: Shape

    def infer(self, g: TensorSpec, indices: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, g.dtype)

    def bind(self, replica: Replica, out: Array, g: Array, indices: Array) -> Iterable[Call]:
        yield partial(out.fill, 0)
        yield from bind_scatter_add(replica, out, indices, g, self.axis)

    def cost(self, out: TensorSpec, g: TensorSpec, indices: TensorSpec) -> Cost:
        return Cost(calls=15, streamed=out.nbytes, elements=4 * g.nelms, scratch=3 * g.nbytes)

    def grad(self, g: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> tuple[Tensor, None]:
        return gather(g, indices, self.axis), None

    terms = linear_in_first


class JoinGroupIndices(Op):
    """Each group's indices, as indices into all the groups' tables laid end to end."""

    extent: int
    name = "groupedgather"
    strided = True

    def infer(self, indices: TensorSpec) -> TensorSpec:
        return TensorSpec(indices.shape, dtypes.int64)

    def check(self, indices: TensorSpec) -> None:
        require_integers("indices", indices)

    def compute(self, indices: Array) -> Array:
        starts = np.arange(len(indices)) * self.extent
        joined: Array = (indices.T.astype(np.int64) + starts).T
        joined[(indices < 0) | (indices >= self.extent)] = -1
        return joined


class Onehot(Op):
    classes: int
    axis: int
    strided = moves_data = True

    def infer(self, indices: TensorSpec, values: TensorSpec) -> TensorSpec:
        before, after = indices.shape[: self.axis], indices.shape[self.axis :]
        return TensorSpec((*before, self.classes, *after), values.dtype)

    def check(self, indices: TensorSpec, values: TensorSpec) -> None:
        require_integers("indices", indices)
        if values.nelms != 2:
            raise ProgramError("the values must be two: off, then on.")

    def is_on(self, indices: Array) -> Array:
        by_class: Array = indices[..., None] == np.arange(self.classes)
        return np.moveaxis(by_class, -1, self.axis)

    def compute(self, indices: Array, values: Array) -> Array:
        return values.take(self.is_on(indices).astype(np.intp))

    def grad(self, g: Tensor, y: Tensor, indices: Tensor, values: Tensor) -> tuple[None, Tensor]:
        return None, apply(OnehotGrad(self, values.shape), g=g, indices=indices)


class OnehotGrad(FusedGradient):
    onehot: Onehot
    shape: Shape

    def infer(self, g: TensorSpec, indices: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, g.dtype)

    def compute(self, g: Array, indices: Array) -> Array:
        is_on = self.onehot.is_on(indices)
        return np.reshape([g[~is_on].sum(), g[is_on].sum()], self.shape)


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """The entries of `t` at `indices` along `axis`, as `np.take` gives them.

    An index out of range, or negative, gives zeros. Hardware promises that only with `zero_OOR`.
    """
    check_tensors(t=t, indices=indices)
    return apply(Gather(checked_axis("gather", t, axis)), t=t, indices=indices)


def tied_gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """`gather`, for a table that a `matmul` also uses."""
    return gather(t, indices, axis)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """A `gather` from each `t[g]` at `indices[g]`, for `g` below `group_size`.

    `axis` counts the leading axis of the groups. With a `group_size` of 1 there is no such axis,
    and this is `gather`.
    """
    check_tensors(t=t, indices=indices)
    check_tensor_ipu_and_tile_set(t=t, indices=indices)
    axis, groups = checked_axis("groupedgather", t, axis), operator.index(group_size)
    if groups == 1:
        return gather(t, indices, axis)
    if axis == 0:
        raise op_error("groupedgather", "axis 0 holds the groups. Choose another.", [t, indices])
    if not t.shape[:1] == indices.shape[:1] == (groups,):
        raise op_error("groupedgather", f"both need a leading axis of {groups}.", [t, indices])

    before, extent, after = math.prod(t.shape[1:axis]), t.shape[axis], t.shape[axis + 1 :]
    by_group = reshaped(t, (groups, before, extent, math.prod(after)))
    table = reshaped(transpose(by_group, (1, 0, 2, 3)), (before, groups * extent, *after))
    found = gather(table, apply(JoinGroupIndices(extent), indices=indices), axis=1)
    shape = gathered_shape(t.shape, indices.shape[1:], axis)
    return apply(
        Reshape(shape), "groupedgather_out", t=transpose(found, (1, 0, *range(2, found.rank)))
    )


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """A new `axis` of `num_classes` entries: `values[1]` at the index in `t`, else `values[0]`.

    `num_classes` is read now, so it must be a constant, or a variable whose initial value counts.
    """
    inputs = {"t": t, "num_classes": num_classes, "values": values}
    check_tensors(**inputs)
    check_tensor_ipu_and_tile_set(**inputs)
    if not isinstance(num_classes, Constant | Variable) or num_classes.nelms != 1:
        cause = "num_classes must be a constant or a variable, of one element."
    elif isinstance(num_classes, Variable) and num_classes.replica_grouping.num_groups > 1:
        cause = "num_classes must be the same on every replica."
    elif isinstance(num_classes, Variable) and not num_classes._host.is_made:
        cause = "num_classes is read now, so it cannot have an initialiser."
    elif (classes := int(num_classes._data.item())) < 0:
        cause = f"there cannot be {classes} classes."
    elif not -t.rank - 1 <= operator.index(axis) <= t.rank:
        cause = f"there is no axis {axis} in a result of rank {t.rank + 1}."
    else:
        return apply(Onehot(classes, operator.index(axis) % (t.rank + 1)), t=t, values=values)
    raise op_error("onehot", cause, inputs.values())
