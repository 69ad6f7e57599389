"""Give each sharding group one reorder, and write it into its collectives and variables."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from replicasim._analysis.element_order import Origin
from replicasim._analysis.layouts import Layouts, itemsize
from replicasim._analysis.shard_placement import (
    GroupedUse,
    Use,
    deciding_use,
    shard_count,
    shard_grouping,
)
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
from replicasim._tiles import PlainOrder, Reorder, TileMapping, linear


@dataclass
class _Members:
    """What belongs to one sharding group, in program order."""

    uses: list[Use] = field(default_factory=list)
    variables: list[GroupedUse] = field(default_factory=list)
    # Those that cut or join its shards, and those that take them for ordinary tensors.
    collectives: list[GroupedUse] = field(default_factory=list)
    plain_collectives: list[GroupedUse] = field(default_factory=list)
    wholes: list[View] = field(default_factory=list)
    views: list[View] = field(default_factory=list)
    remote_buffers: dict[int, RemoteBuffer] = field(default_factory=dict)

    @property
    def meets_collective(self) -> bool:
        return bool(self.collectives or self.plain_collectives)

    def add_remote_buffer(self, buffer: RemoteBuffer) -> None:
        number, spec = buffer.remote_buffer_id, buffer._spec
        if number not in self.remote_buffers:
            self.remote_buffers[number] = buffer
            what = f"remote buffer {number}"
            self.uses.append(Use(what, buffer._source, spec.meta_shape, spec.nelms, buffer._shards))


def assign_reorders(ir: Ir, written: Inlined) -> tuple[Inlined, Bundle]:
    """The program with every reorder filled in, and their registry."""
    program, bundle = written.program, Bundle()
    sharded = {v.name: v for v in ir.main_graph.variables if v._sharded}
    if not sharded and not any(t._spec.meta_shape for t in written.tensors):
        return written, bundle

    tracer, layouts = ShardTracer(program), Layouts(program)
    groups = {}
    by_kind: dict[Hashable, Reorder] = {}
    found = _members(ir, program, sharded, tracer)
    counts = {key: n for key, members in found.items() if (n := shard_count(members.uses))}
    holders = _holders(found, counts, tracer)
    for key, shards in counts.items():
        members = found[key]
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
        group = groups[key := tracer.group(slot.view)]
        bundle.associate(sharded[slot.name].id, group)
        return replace(
            slot, reorder=group.reorder, shard_grouping=shard_grouping(slot.grouping, holders[key])
        )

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
            length, grouping = slot.view.spec.nelms, slot.grouping
            use = Use(what, slot.source, meta_shape, length, variable._shard_over, grouping)
            members.uses.append(use)
            members.variables.append(GroupedUse(what, slot.source, grouping))

    for step in walk(program.steps):
        op = step.op
        if sides := whole_and_shard(step):
            assert op.over
            members, spec = found[tracer.group(sides[1])], sides[1].spec
            members.wholes.append(sides[0])
            what, grouping = f"{op.label} of '{step.inputs[0].name}'", op.over
            use = Use(what, step.source, spec.meta_shape, spec.nelms, grouping.size, grouping)
            members.uses.append(use)
            members.collectives.append(GroupedUse(what, step.source, grouping))
        for view in step.inputs + step.outputs:
            if (key := tracer.group_of(view)) is not None:
                found[key].views.append(view)
                if op.remote_buffer:
                    found[key].add_remote_buffer(ir._remote_buffers[op.remote_buffer - 1])
    for origin, step in tracer.plain_exchanges:
        assert step.op.over
        what = f"{step.op.label} of '{step.inputs[0].name}'"
        found[origin.root].plain_collectives.append(GroupedUse(what, step.source, step.op.over))
    return found


def _holders(
    found: dict[Origin, _Members], counts: dict[Origin, int], tracer: ShardTracer
) -> dict[Origin, Grouping]:
    """For each sharding group, the grouping whose member `k` holds shard `k`."""
    deciders = {}
    # The collectives that draw a variable of each kind away from its default placement.
    moved: defaultdict[Hashable, dict[Grouping, GroupedUse]] = defaultdict(dict)
    hidden = tracer.exchanged_as_shards | tracer.exchanged_without_meta_shape
    for key in sorted(counts, key=lambda key: not found[key].meets_collective):
        members, shards = found[key], counts[key]
        hints = members.plain_collectives
        if not members.meets_collective and (key.kind in hidden or key.length == 1):
            # Such shards may meet others of their kind where their order is not followed.
            hints = list(moved[key.kind].values())
        if not members.variables and not members.collectives:
            continue
        use = deciding_use(members.variables, members.collectives, hints, shards)
        deciders[key] = holders = use.grouping
        if members.meets_collective and any(
            shard_grouping(v.grouping, holders) != v.grouping.runs(shards)
            for v in members.variables
        ):
            moved[key.kind].setdefault(holders, use)
    return deciders


def _reorder(members: _Members, shards: int, layouts: Layouts) -> Reorder:
    """The reorder for the layout of the group's first whole tensor."""
    shape = next(use.meta_shape for use in members.uses if use.meta_shape)
    if members.wholes:
        return Reorder(layouts.of(members.wholes[0]).reshape(shape), shards)
    return Reorder(linear(shape, itemsize(members.views[0].spec), layouts.target), shards)
