"""What the collectives that call MPI share, alone or merged."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from replicasim._ir.context import context
from replicasim._ir.cost import Cost, copy
from replicasim._ir.grouping import Grouping, ReplicaGrouping, plain_grouping
from replicasim._ir.ir import Ir
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica, pieces
from replicasim._ir.routes import Route, unaligned
from replicasim._ir.spec import TensorSpec
from replicasim._support.arrays import Array, Call
from replicasim.dtypes import dtype
from replicasim.errors import ProgramError


class MpiCall(NamedTuple):
    name: str
    # The size of the larger of its two buffers on one replica.
    nbytes: int


class Operands(NamedTuple):
    """The arrays of the members of one exchange."""

    outputs: Sequence[Array]
    inputs: Sequence[Array]
    # Room for the members end to end, where the compiler has placed some of them already.
    staging: Array | None

    def flat(self, replica: Replica, parts: Sequence[Array], dtype: np.dtype[Any]) -> Array:
        """An array to hold these operands end to end."""
        if self.staging is not None:
            return self.staging
        if len(parts) == 1 and parts[0].dtype == dtype:
            return parts[0].reshape(-1)
        return replica.scratch((sum(part.size for part in parts),), dtype)


class Placed(NamedTuple):
    """An operand, and whether the compiler has put it in the MPI buffer."""

    spec: TensorSpec
    staged: bool


class Grouped(Op):
    """An op whose result depends on the replica's group."""

    grouping: Grouping
    widens_half = False

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        if self.grouping.replicas != ir.replication_factor:
            raise ProgramError(
                f"it was built for {self.grouping.replicas} replicas, but the Ir now has "
                f"{ir.replication_factor}. Set the replication factor first."
            )
        return super().prepare(ir, *inputs)

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        return [unaligned(x, "exchanged") for x in inputs]


class Exchange(Grouped):
    """One MPI call: a single collective, or several merged."""

    @property
    def members(self) -> tuple[Collective, ...]:
        raise NotImplementedError

    def bind(self, replica: Replica, *arrays: Array) -> Iterable[Call]:
        count = len(self.members)
        staging = arrays[2 * count] if len(arrays) > 2 * count else None
        operands = Operands(arrays[:count], arrays[count : 2 * count], staging)
        return self.members[0].bind_together(replica, self.members, operands)

    def mpi_calls(
        self, inputs: Sequence[TensorSpec], reproducible: bool, limit: int
    ) -> list[MpiCall]:
        """The calls that `bind` makes, when no message may pass `limit` bytes."""
        if self.grouping.size == 1:
            return []
        return [
            MpiCall(name, (piece.stop - piece.start) * width)
            for name, length, width in self.members[0].traffic(inputs, reproducible)
            for piece in pieces(length, width, limit)
        ]


class Collective(Exchange):
    """A collective of one tensor. It also knows how to run several of its kind as one."""

    kind: ClassVar[str]
    merged_name: ClassVar[str]
    # Which operands lie end to end in the MPI buffer, so that the compiler may place them there.
    stages_inputs: ClassVar[bool] = False
    stages_outputs: ClassVar[bool] = False

    @property
    def members(self) -> tuple[Collective, ...]:
        return (self,)

    @property
    def merge_key(self) -> Hashable:
        """What it must have in common with another collective of the same dtype to merge."""
        return self.kind, self.grouping

    def wire_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which its values travel."""
        return dtype

    def bind_together(
        self, replica: Replica, members: Sequence[Any], operands: Operands
    ) -> Iterable[Call]:
        raise NotImplementedError

    def cost_together(
        self,
        members: Sequence[Any],
        outputs: Sequence[Placed],
        inputs: Sequence[Placed],
        reproducible: bool,
    ) -> Cost:
        """What `bind_together` does besides calling MPI."""
        raise NotImplementedError

    def traffic(
        self, inputs: Sequence[TensorSpec], reproducible: bool
    ) -> Iterable[tuple[str, int, int]]:
        """For each MPI call: its name, the length of a row, and the bytes in a column."""
        raise NotImplementedError


class Merged(Exchange):
    """Independent collectives that match, as one MPI call."""

    parts: tuple[Collective, ...]

    @property
    def members(self) -> tuple[Collective, ...]:
        return self.parts

    @property
    def label(self) -> str:
        return self.parts[0].merged_name


def grouping_of(group: ReplicaGrouping | None) -> Grouping:
    ir = context.ir
    return plain_grouping(ir, group) or Grouping.strided(ir.replication_factor)


def columns(array: Array, parts: Iterable[Array]) -> Iterator[Array]:
    """The last axis of `array`, cut into a run for each part."""
    for start, stop in pairwise(accumulate((part.size for part in parts), initial=0)):
        yield array[..., start:stop]


def packing_cost(operands: Sequence[Placed], wire: np.dtype[Any]) -> Cost:
    """Copies between the MPI buffer and the operands that are not in it."""
    travels = dtype.as_dtype(wire)
    moved = (spec for spec, staged in operands if not staged or spec.dtype is not travels)
    return sum((copy(TensorSpec(spec.shape, travels), spec) for spec in moved), Cost())


def buffer_cost(operands: Sequence[Placed], wire: np.dtype[Any]) -> Cost:
    """The scratch that `Operands.flat` takes."""
    alone = len(operands) == 1 and operands[0].spec.dtype.as_numpy() == wire
    if alone or any(staged for _, staged in operands):
        return Cost()
    return Cost(scratch=sum(spec.nelms for spec, _ in operands) * wire.itemsize)


def shard_size(elements: int, shards: int) -> int:
    return -(-elements // shards)
