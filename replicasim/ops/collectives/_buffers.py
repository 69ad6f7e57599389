"""How tensors get into an MPI buffer and out of it.

A buffer is a matrix: one row, or a row for each member, and a run of columns for each tensor.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from replicasim._ir.cost import Cost, copy
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.op import Activity, Op, bind_copy
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Array, Call
from replicasim._tiles import Reorder
from replicasim.dtypes import dtype


class Split(NamedTuple):
    """How a tensor is cut into rows: along an axis, or else by the balanced reorder.

    Along axis 0 it is cut as if flat, and zeros pad the last rows.
    """

    rows: int = 1
    axis: int = 0
    reorder: Reorder | None = None

    def width(self, spec: TensorSpec) -> int:
        return shard_size(spec.nelms, self.rows)

    def is_reshape(self, spec: TensorSpec) -> bool:
        """Whether the tensor's own memory is already those rows."""
        in_order = self.rows == 1 or math.prod(spec.shape[: self.axis]) == 1
        return in_order and self.reorder is None and spec.nelms % self.rows == 0

    def pack(self, lowering: Lowering, rows: Operand, x: Operand) -> None:
        if self.is_reshape(x.spec):
            lowering.copy(rows, x.reshape(rows.spec.shape))
        else:
            lowering.run(Pack(self, rows.spec.dtype), [rows], [x])

    def unpack(self, lowering: Lowering, out: Operand, rows: Operand) -> None:
        # A remote buffer may be longer than the shards that it holds.
        if (width := self.width(out.spec)) < rows.spec.shape[1]:
            rows = rows[:, :width]
        if self.is_reshape(out.spec):
            lowering.copy(out.reshape(rows.spec.shape), rows)
        else:
            lowering.run(Unpack(self, rows.spec.dtype), [out], [rows])

    def cost(self, whole: TensorSpec) -> Cost:
        if self.reorder is None:
            return copy(whole, whole) + Cost(rows=self.rows * math.prod(whole.shape[: self.axis]))
        return reorder_cost(self.reorder, whole, range(self.rows))


class Pack(Op):
    split: Split
    wire: dtype
    strided = True
    activity = Activity.REORDER

    def kernel_dtype(self, dtype: dtype) -> dtype:
        # The balanced reorder moves bits, so it cannot convert them on the way.
        return self.wire if self.split.reorder else dtype

    def bind(self, replica: Replica, rows: Array, whole: Array, /) -> Iterator[Call]:
        if self.split.reorder:
            yield from self.split.reorder.bind_rearrange(whole, rows, replica.scratch)
        elif whole.size == rows.size:
            yield bind_copy(*self._matched(rows, whole))
        else:
            flat, (full, rest) = whole.reshape(-1), divmod(whole.size, rows.shape[1])
            yield bind_copy(rows[:full], flat[: whole.size - rest].reshape(full, -1))
            yield bind_copy(rows[full:], np.zeros((), rows.dtype))
            yield bind_copy(rows[full, :rest], flat[whole.size - rest :])

    def cost(self, rows: TensorSpec, whole: TensorSpec, /) -> Cost:
        return self.split.cost(whole)

    def _matched(self, rows: Array, whole: Array) -> tuple[Array, Array]:
        """Views of the two that hold each element at the same index."""
        outer = math.prod(whole.shape[: self.split.axis])
        inner = rows.shape[1] // max(1, outer)
        pieces = whole.reshape(outer, len(rows), inner, copy=False).swapaxes(0, 1)
        return rows.reshape(pieces.shape, copy=False), pieces


class Unpack(Pack):
    def bind(self, replica: Replica, whole: Array, rows: Array, /) -> Iterator[Call]:
        if self.split.reorder:
            yield from self.split.reorder.bind_undo(rows, whole, replica.scratch)
        else:
            yield bind_copy(*self._matched(rows, whole)[::-1])

    def cost(self, whole: TensorSpec, rows: TensorSpec, /) -> Cost:
        return self.split.cost(whole)


def reorder_cost(reorder: Reorder, whole: TensorSpec, members: range) -> Cost:
    """Moving these members' shards into `whole` or out of it."""
    plan, fraction = reorder.plan(members), len(members) / reorder.shards
    if plan is None:
        return Cost(calls=1, elements=whole.nelms * fraction)
    cost = Cost(calls=len(plan.copies), streamed=2 * whole.nbytes * fraction, rows=plan.runs)
    if plan.listing:
        cost += Cost(calls=plan.listing, elements=whole.nelms, scratch=whole.nbytes)
    return cost


def columns(buffer: Operand, widths: Iterable[int]) -> Iterator[Operand]:
    start = 0
    for width in widths:
        yield buffer if 0 < width == buffer.spec.shape[1] else buffer[:, start : start + width]
        start += width


def shard_size(elements: int, shards: int) -> int:
    return -(-elements // shards)
