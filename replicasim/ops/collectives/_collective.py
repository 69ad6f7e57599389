"""What all collectives share. Each one says what it moves, and the rest follows from here."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import fields
from functools import cache
from numbers import Integral
from typing import Any, ClassVar

from replicasim._ir.grouping import Grouping
from replicasim._ir.ir import Ir
from replicasim._ir.lowering import Lowering, Operand
from replicasim._ir.op import Op
from replicasim._ir.routes import Route, aligned, unaligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.traffic import Pattern, Share, Traffic
from replicasim._support.arrays import Array
from replicasim.dtypes import dtype
from replicasim.errors import ProgramError
from replicasim.ops._axes import checked_axis
from replicasim.ops.collectives._buffers import Split, columns

# Every pass asks for it.
_traffic = cache(Traffic)


class Grouped(Op):
    """An op whose result depends on the replica's group."""

    grouping: Grouping
    widens_half = False

    @property
    def over(self) -> Grouping:
        return self.grouping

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
        return [
            aligned(out, x) if self.keeps_positions else unaligned(x, "exchanged") for x in inputs
        ]


class Collective(Grouped):
    """A collective of one tensor.

    A new one gives `kind`, `pattern`, `exchange`, `made_from` and `grad`. One that cuts its input
    or joins its result also gives `splits` and `infer`. Merging, packing, MPI calls, costs and
    what every command shows follow from those.
    """

    # What users call it, as in `--merge-kinds`.
    kind: ClassVar[str]
    # How its tensor would cross an accelerator's network.
    pattern: ClassVar[Pattern]
    # Its MPI call can receive into the buffer that it sends.
    in_place: ClassVar[bool] = False
    # The attributes in which merged collectives may differ. `exchange` is called on the first of
    # them only, so all other attributes must match.
    per_tensor: ClassVar[tuple[str, ...]] = ()
    # Every kind that is defined.
    kinds: ClassVar[list[str]] = []
    _common: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            Collective.kinds.append(cls.kind)
        cls._common = [f.name for f in fields(cls) if f.compare and f.name not in cls.per_tensor]

    @property
    def splits(self) -> tuple[Split, Split]:
        """How its input is cut into the rows that it sends, and its result into those received."""
        return Split(), Split()

    def exchange(
        self, lowering: Lowering, received: Operand, sent: Operand, members: Sequence[Member]
    ) -> None:
        """Add the calls that fill one buffer from the other, for one or more merged `members`."""
        raise NotImplementedError(f"{self.name} has no exchange.")

    def wire_dtype(self, dtype: dtype) -> dtype:
        """The dtype in which its values travel."""
        return dtype

    def overwrites_sent(self, dtype: dtype) -> bool:
        """Whether `exchange` changes the buffer that it sends, which then must be a copy."""
        return False

    @property
    def traffic(self) -> Traffic:
        return _traffic(self.kind, self.pattern)

    @property
    def group_settings(self) -> dict[str, Any]:
        # These concern only the member itself, or the gradient.
        own = ("pairs", "spans_ir", "sums_gradients", "output_shape", "written")
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in own}

    @property
    def keeps_positions(self) -> bool:
        # Shards are reordered even in a group of one.
        return not (self.cuts or self.joins_shards) and self.splits == (Split(), Split())

    @property
    def merge_key(self) -> Hashable:
        return self.kind, *[getattr(self, name) for name in self._common]

    def merged(self, ops: Sequence[Any]) -> Op:
        return Merged(self.grouping, tuple(ops))

    def staged(self, dtype: dtype) -> tuple[bool, bool]:
        if self.wire_dtype(dtype) is not dtype:
            return False, False
        sends_whole, receives_whole = (split == Split() for split in self.splits)
        return sends_whole, receives_whole and (self.in_place or not sends_whole)

    def lower(self, lowering: Lowering, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        _lower_together(lowering, [self], outputs, inputs)


# One of the collectives in a call, and its columns of the buffer that is received.
Member = tuple[Any, Operand]


class Merged(Grouped):
    """Independent collectives that match, as one MPI call."""

    members: tuple[Collective, ...]

    @property
    def label(self) -> str:
        return "MultiReplicated" + self.members[0].kind.title().replace("-", "")

    @property
    def traffic(self) -> Traffic:
        return self.members[0].traffic

    @property
    def reduces_by(self) -> str | None:
        return self.members[0].reduces_by

    @property
    def rounds(self) -> Sequence[Sequence[tuple[int, int]]] | None:
        return self.members[0].rounds

    def made_from(self, position: int) -> Share:
        return self.members[0].made_from(position)

    def staged(self, dtype: dtype) -> tuple[bool, bool]:
        return self.members[0].staged(dtype)

    def lower(self, lowering: Lowering, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        _lower_together(lowering, self.members, outputs, inputs)


def _lower_together(
    lowering: Lowering,
    ops: Sequence[Collective],
    outputs: Sequence[Operand],
    inputs: Sequence[Operand],
) -> None:
    """Pack, exchange and unpack. A lone tensor that is already in form is its own buffer."""
    first, dtype = ops[0], inputs[0].spec.dtype
    wire, (stages_inputs, stages_outputs) = first.wire_dtype(dtype), first.staged(dtype)
    sends, receives = zip(*[op.splits for op in ops], strict=True)
    widths = [split.width(x.spec) for split, x in zip(sends, inputs, strict=True)]

    def itself(split: Split, tensor: Operand) -> Operand | None:
        shape = split.rows, widths[0]
        fits = split.is_reshape(tensor.spec) and split.width(tensor.spec) == widths[0]
        return tensor.reshape(shape) if len(ops) == 1 and wire is dtype and fits else None

    def separate(split: Split, is_staged: bool) -> Operand:
        shape, staging = (split.rows, sum(widths)), lowering.staging
        return staging.reshape(shape) if staging and is_staged else lowering.scratch(shape, wire)

    received = itself(receives[0], outputs[0]) or separate(receives[0], stages_outputs)
    sent = None if first.overwrites_sent(dtype) else itself(sends[0], inputs[0])
    sent = sent or (received if first.in_place else separate(sends[0], stages_inputs))
    arriving = list(columns(received, widths))
    leaving = arriving if sent is received else columns(sent, widths)
    for split, rows, x in zip(sends, leaving, inputs, strict=True):
        split.pack(lowering, rows, x)
    first.exchange(lowering, received, sent, list(zip(ops, arriving, strict=True)))
    for split, out, rows in zip(receives, outputs, arriving, strict=True):
        split.unpack(lowering, out, rows)


def divided_axis(name: str, t: Tensor, axis: int, grouping: Grouping) -> int:
    """An axis of `t` that can be cut into an equal piece for each member."""
    axis = checked_axis(name, t, axis)
    if t.shape[axis] % grouping.size:
        raise ValueError(f"Axis {axis} of {t.shape} does not divide among {grouping.size} members.")
    return axis


def checked_position(what: str, position: object, grouping: Grouping) -> int:
    if not isinstance(position, Integral) or not 0 <= int(position) < grouping.size:
        raise ValueError(
            f"In groups of {grouping.size}, {what} must be a position from 0 to "
            f"{grouping.size - 1}, not {position!r}."
        )
    return int(position)
