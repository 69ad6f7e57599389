"""Give each sharding group one reorder, and write it into its collectives and variables."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from replicasim._analysis.element_order import Origin
from replicasim._analysis.layouts import Layouts, itemsize
from replicasim._analysis.shard_tracer import ShardTracer, whole_and_shard
from replicasim._ir.grouping import Grouping
from replicasim._ir.ir import Ir
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Variable
from replicasim._program.bundle import Bundle
from replicasim._program.inlined import Inlined
from replicasim._program.program import Program, Step, VariableSlot, walk
from replicasim._program.storage import View
from replicasim._support.arrays import Shape
from replicasim._support.source import Source
from replicasim._support.words import counted
from replicasim._tiles import SMALL_TENSOR, PlainOrder, Reorder, TileMapping, linear
from replicasim.errors import ProgramError
from replicasim.ops._transfers.remote import RemoteTransfer
from replicasim.ops.collectives._exchange import Grouped, shard_size


class _Use(NamedTuple):
    """What one op, variable or remote buffer says of the shards in its group."""

    what: str
    source: Source
    meta_shape: Shape
    # The elements that it has room for.
    length: int
    shards: int | None = None
    # A replica holds the shard that its position in this grouping, modulo the shard count, gives.
    grouping: Grouping | None = None


@dataclass
class _Members:
    """What belongs to one sharding group, in program order."""

    uses: list[_Use] = field(default_factory=list)
    wholes: list[View] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    remote_buffers: dict[int, RemoteBuffer] = field(default_factory=dict)

    def add_remote_buffer(self, buffer: RemoteBuffer) -> None:
        number, spec = buffer.remote_buffer_id, buffer._spec
        if number not in self.remote_buffers:
            self.remote_buffers[number] = buffer
            what = f"remote buffer {number}"
            self.uses.append(
                _Use(what, buffer._source, spec.meta_shape, spec.nelms, buffer._shards)
            )


def assign_reorders(ir: Ir, written: Inlined) -> tuple[Inlined, Bundle]:
    """The program with every reorder filled in, and their registry."""
    program, bundle = written.program, Bundle()
    sharded = {v.name: v for v in ir.main_graph.variables if v._sharded}
    if not sharded and not any(t.meta_shape for t in written.tensors):
        return written, bundle

    tracer, layouts = ShardTracer(program), Layouts(program)
    groups = {}
    by_kind: dict[Hashable, Reorder] = {}
    for key, members in _members(ir, program, sharded, tracer).items():
        if (shards := _shard_count(members.uses)) is None:
            continue
        reorder = _reorder(members, shards, layouts)
        # A collective hides which shards its result will meet, so all of the kind must line up.
        if key.kind in tracer.exchanged_without_meta_shape:
            reorder = PlainOrder(reorder.mapping, shards)
        elif key.kind in tracer.exchanged_as_shards or key.length == 1:
            reorder = by_kind.setdefault((key.kind, shards), reorder)
        group = groups[key] = bundle.add(reorder)
        group.buffers.update(view.buffer for view in members.views if view.is_whole)
        for number in members.remote_buffers:
            bundle.associate_remote_buffer(number, group)
    if tracer.faults:
        raise tracer.faults[0]

    def filled_slot(slot: VariableSlot) -> VariableSlot:
        if slot.name not in sharded:
            return slot
        group = groups[tracer.group(slot.view)]
        bundle.associate(sharded[slot.name].id, group)
        return replace(slot, reorder=group.reorder)

    def filled(step: Step) -> Step:
        if not (sides := whole_and_shard(step)):
            return step
        reorder = groups[tracer.group(sides[1])].reorder
        return replace(step, op=replace(step.op, reorder=reorder))  # type: ignore[type-var]

    variables = tuple(map(filled_slot, program.variables))
    for t, value in written.tensors.items():
        if isinstance(value, View) and (origin := tracer.group_of(value)) in groups:
            bundle.associate(t.id, groups[origin])
    program = replace(program.with_steps(filled), variables=variables)
    return written._replace(program=program), bundle


def mapping_of(t: Tensor, written: Inlined, bundle: Bundle, layouts: Layouts) -> TileMapping:
    """A tensor's mapping; for a sharded variable, the one that its shards are cut from."""
    if isinstance(t, Variable) and t._sharded:
        return bundle[t].reorder.mapping.reshape(t.shape)
    if isinstance(t, Variable) and t._remote:
        raise ValueError(f"'{t.id}' is on no tile: it lives in a remote buffer.")
    if t not in written.tensors:
        raise ValueError(f"'{t.id}' is on no tile: the main graph never uses it.")
    return layouts.of(written.tensors[t])


def _members(
    ir: Ir, program: Program, sharded: dict[str, Variable], tracer: ShardTracer
) -> dict[Origin, _Members]:
    found: defaultdict[Origin, _Members] = defaultdict(_Members)
    for slot in program.variables:
        if (variable := sharded.get(slot.name)) is not None:
            members = found[tracer.group(slot.view)]
            members.views.append(slot.view)
            if variable._remote:
                members.add_remote_buffer(variable._remote[0])
            what, meta_shape = f"variable '{slot.name}'", slot.spec.shape or (1,)
            length, within = slot.view.spec.nelms, slot.grouping.strided_part
            use = _Use(what, slot.source, meta_shape, length, variable._shard_over, within)
            members.uses.append(use)

    for step in walk(program.steps):
        op = step.op
        if sides := whole_and_shard(step):
            assert isinstance(op, Grouped)
            members, spec = found[tracer.group(sides[1])], sides[1].spec
            members.wholes.append(sides[0])
            what, grouping = f"{op.label} of '{step.inputs[0].name}'", op.grouping
            use = _Use(what, step.source, spec.meta_shape, spec.nelms, grouping.size, grouping)
            members.uses.append(use)
        for view in step.inputs + step.outputs:
            if (key := tracer.group_of(view)) is not None:
                found[key].views.append(view)
                if isinstance(op, RemoteTransfer):
                    found[key].add_remote_buffer(ir._remote_buffers[op.buffer_id - 1])
    return found


def _shard_count(uses: list[_Use]) -> int | None:
    """The number of shards on which a group's uses agree; None if nothing ever cuts or joins it."""
    shaped = [use for use in uses if use.meta_shape]
    for use in shaped:
        if use.meta_shape != shaped[0].meta_shape:
            raise _conflict(
                (use, f"has shards of a tensor of shape {use.meta_shape}"),
                (shaped[0], f"has shards of one of shape {shaped[0].meta_shape}"),
                "Shards that meet, in an op or a remote buffer, must come from one shape.",
            )

    stated = [use for use in uses if use.shards]
    placed = [use for use in uses if use.grouping]
    if not stated and not placed:
        return None
    elements = prod(shaped[0].meta_shape)
    decider = (stated or placed)[0]
    shards = decider.shards or _fewest_that_fit(decider, elements)
    for use in stated:
        if use.shards != shards:
            raise _conflict(
                (use, f"is over {counted(use.shards or 0, 'replica')}"),
                (decider, f"has {counted(shards, 'shard')} of the same data"),
                f"Shards that meet must be equal in number: use groups of {shards} for both.",
            )
    for use in uses:
        if use.length < (needed := shard_size(elements, shards)):
            needs = next((other for other in stated + placed if other is not use), use)
            raise _conflict(
                (use, f"is too short: it holds {counted(use.length, 'element')}"),
                (needs, f"needs {needed:,} for each of {shards} shards of {shaped[0].meta_shape}"),
                "replica_sharded_buffer makes a buffer of the right length.",
            )
    _check_holders(placed, decider, shards)
    return shards


def _fewest_that_fit(variable: _Use, elements: int) -> int:
    assert variable.grouping is not None
    size = variable.grouping.size
    fitting = (n for n in range(1, size) if size % n == 0 and n * variable.length >= elements)
    return next(fitting, size)


def _check_holders(placed: list[_Use], decider: _Use, shards: int) -> None:
    """Raise unless all these uses expect each shard on the same replicas."""
    by_grouping = {use.grouping: use for use in reversed(placed) if use.grouping}
    for grouping, use in reversed(by_grouping.items()):
        if grouping.size % shards:
            raise _conflict(
                (use, f"is kept in groups of {grouping.size}"),
                (decider, f"has {shards} shards of it"),
                "The number of shards must divide the variable's group size.",
            )
        first = placed[0].grouping
        assert first is not None
        if grouping.stride is not None and grouping.stride == first.stride:
            continue
        for replica in range(grouping.replicas):
            here, there = (g.position_of(replica) % shards for g in (grouping, first))
            if here != there:
                raise _conflict(
                    (use, f"has shard {here} on replica {replica}"),
                    (placed[0], f"has shard {there} of the same data there"),
                    "Give both groupings the same stride.",
                )


def _conflict(one: tuple[_Use, str], other: tuple[_Use, str], advice: str) -> ProgramError:
    (use, claim), (other_use, other_claim) = one, other
    return ProgramError.at(
        f"{use.what} {claim}, but {other_use.what} ({other_use.source}) {other_claim}.\n  {advice}",
        use.source,
    )


def _reorder(members: _Members, shards: int, layouts: Layouts) -> Reorder:
    """The reorder for the layout of the group's first whole tensor."""
    shape = next(use.meta_shape for use in members.uses if use.meta_shape)
    if members.wholes:
        reorder = Reorder(layouts.of(members.wholes[0]).reshape(shape), shards)
        # A big, ragged layout would be reordered hundreds of times more slowly than it is copied.
        if prod(shape) <= SMALL_TENSOR or reorder.is_strided:
            return reorder
    return Reorder(linear(shape, itemsize(members.views[0].spec), layouts.target), shards)
