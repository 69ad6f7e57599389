"""Which values are pieces of one tensor: along which axis, and cut by which groupings in turn.

A piece starts at an op that cuts, at a sharded variable, or where an equal tensor is multiplied by
each member's own weight, as in a column-parallel layer. It follows the ops' routes.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from replicasim._analysis.equality import Equality
from replicasim._analysis.linearity import may_be_product, routes_of
from replicasim._analysis.ssa import SsaValue
from replicasim._analysis.updates import Updates
from replicasim._ir.grouping import Grouping
from replicasim._program.storage import View
from replicasim._support.source import Source


class Cut(NamedTuple):
    grouping: Grouping
    # The op or variable that made it.
    label: str
    source: Source
    # The distance in storage at which the next member's piece would follow this one's.
    span: int
    # It comes from a weight, and the members' weights might be whole layers rather than pieces.
    is_guess: bool = False


class Along(NamedTuple):
    """A cut as one view sees it. Each `run` of elements along the axis has a gap after it."""

    cut: Cut
    axis: int
    run: int


class Pieces:
    def __init__(self, equality: Equality, updates: Updates) -> None:
        self._equality, self._updates = equality, updates
        self._cuts: dict[SsaValue, tuple[Cut, ...]] = {}
        # The steps that pair the elements of several pieces, with the cuts of each.
        self.meetings: dict[SsaValue, list[list[Along]]] = {}
        for value in equality.ssa.all:
            is_cut = value.variable or (value.step and value.step.op.cut_axis is not None)
            if is_cut or may_be_product(value) or not self._cuts.keys().isdisjoint(value.inputs):
                cuts = self._of_step(value) if value.step else self._of_join(value)
                if differing := tuple(cut for cut in cuts if self._differs(value, cut)):
                    self._cuts[value] = differing

    def read(self, value: SsaValue, view: View, guesses: bool = False) -> list[Along]:
        """The cuts of an operand, in the order made."""
        if value not in self._cuts:
            return []
        axes = list(enumerate(zip(view.window.shape, view.window.strides, strict=True)))
        return [
            Along(cut, axis, cut.span // stride)
            for cut in self._cuts[value]
            if guesses or not cut.is_guess
            for axis, (extent, stride) in axes
            if stride < cut.span <= stride * extent and cut.span % stride == 0
            if view.covers_buffer or cut.span == stride * extent
        ]

    def gathered(self, value: SsaValue) -> list[Along]:
        """The cuts across the axis that a step gathers."""
        assert value.step
        view, axis = value.reads[0], value.step.op.gathered_axis
        found = self.read(value.inputs[0], view)
        return [a for a in found if a.axis == axis and a.run == view.spec.shape[a.axis]]

    def _differs(self, value: SsaValue, cut: Cut) -> bool:
        return not self._equality.holds(value, self._equality.partitions.of(cut.grouping))

    def _of_join(self, value: SsaValue) -> Sequence[Cut]:
        if (slot := value.variable) and slot.shard_grouping and slot.view.spec.nelms > 1:
            return [Cut(slot.shard_grouping, f"'{slot.name}'", slot.source, slot.view.spec.nelms)]
        if value.patches or value.variable:
            return []
        first, *others = (self._cuts.get(side, ()) for side in value.sides)
        # What enters a loop as a piece is taken to stay one.
        return [] if value.branch and others != [first] else first

    def _of_step(self, value: SsaValue) -> Iterator[Cut]:
        assert value.step and value.view
        if not value.view.is_whole or value.step.op.remote_buffer:
            return
        shape = value.view.spec.shape
        kept = self._exchanged(value) if value.step.op.over else self._routed(value)
        for cut, axis, run in {along.cut.grouping: along for along in kept}.values():
            if run > 1:
                yield cut._replace(span=run * prod(shape[axis + 1 :]))

    def _routed(self, value: SsaValue) -> Iterator[Along]:
        assert value.step and value.view
        cuts = [self.read(given, view, guesses=True) for view, given in value.operands]
        if may_be_product(value):
            cuts = [own or self._of_weight(value, index) for index, own in enumerate(cuts)]
        if not any(cuts):
            return
        shape, routes = value.view.spec.shape, routes_of(value)
        # A fused op, such as a norm or attention, that gives no axes but keeps an input's shape.
        is_fused = not value.step.op.moves_data and all(set(r.axes) <= {None} for r in routes)
        carried = []
        for view, own, route in zip(value.reads, cuts, routes, strict=True):
            axes = range(len(shape)) if is_fused and view.spec.shape == shape else route.axes
            moved = ((along, axes[along.axis]) for along in own)
            carried.append(
                [
                    along._replace(axis=axis)
                    for along, axis in moved
                    if axis is not None and shape[axis] == view.spec.shape[along.axis]
                ]
            )
            yield from carried[-1]
        if len(known := [own for own in carried if own]) > 1:
            self.meetings[value] = known

    def _of_weight(self, product: SsaValue, index: int) -> list[Along]:
        """The other operand is whole along the axis that is contracted, so the cut is across it."""
        view, slot = product.reads[index], self._updates.variable_behind(product.inputs[index])
        if slot is None or slot.grouping.count == 1 or view.spec.rank != 2:
            return []
        cut = Cut(slot.grouping.transpose(), f"'{slot.name}'", slot.source, 0, is_guess=True)
        if self._differs(product.inputs[1 - index], cut):
            return []
        return [Along(cut, axis, extent) for axis, extent in enumerate(view.spec.shape)]

    def _exchanged(self, value: SsaValue) -> Iterator[Along]:
        step, out = value.step, value.view
        assert step and out and step.op.over
        op, grouping, view = step.op, step.op.over, value.reads[0]
        of = self._equality.partitions.of
        if op.gathered_axis is not None or op.cut_axis is not None or op.keeps_positions:
            for along in (
                self.read(value.inputs[0], view) if out.spec.rank == view.spec.rank else ()
            ):
                if op.traffic and of(along.cut.grouping).overlaps(of(grouping)):
                    continue
                if along.axis not in (op.cut_axis, op.gathered_axis):
                    yield along
                elif along.run == view.spec.shape[along.axis]:
                    yield along._replace(run=out.spec.shape[along.axis])
        # An axis that is left one long may have been dropped.
        if (axis := op.cut_axis) is not None and (
            op.traffic or out.spec.rank == view.spec.rank or op.cuts_shard
        ):
            yield Along(Cut(grouping, op.label, step.source, 0), axis, out.spec.shape[axis])
