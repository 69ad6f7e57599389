"""Every value that each storage takes, and what it is made from: the program in SSA form.

Loops, branches and repeated runs all become edges of one graph. An analysis then only follows
edges, so its cost does not multiply with the depth of the loops.
"""

from __future__ import annotations

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, field

from replicasim._analysis.regions import Region
from replicasim._program.program import Block, Program, Step, VariableSlot, walk
from replicasim._program.storage import Buffer, Lifetime, View

# A buffer; an entry of a remote buffer, or None for its other entries; or a stream's position.
Cell = Buffer | tuple[Buffer, int | None] | str
State = MutableMapping[Cell, "SsaValue"]

# A transfer at a computed offset touches every entry. Past this many touches, entries are lumped.
_MOST_ENTRY_TOUCHES = 100_000
# A read looks back through this many writes to parts of its buffer.
_MOST_PATCHES = 256


@dataclass(eq=False, slots=True)
class SsaValue:
    """What a storage holds at one point: a step's result, a first value, or a join.

    A join has inputs but no step, and each of its elements is that of one of its inputs.
    """

    inputs: list[SsaValue]
    step: Step | None = None
    # What the step writes, or where a constant lies.
    view: View | None = None
    # The views through which the step reads its inputs.
    reads: tuple[View, ...] = ()
    # The variable that it is the host's value of.
    variable: VariableSlot | None = None
    # The branch whose two sides it joins. The condition is then its last input.
    branch: Step | None = None
    # It joins a step's write to a part of the storage with what was there before, in that order.
    patches: bool = False
    users: list[SsaValue] = field(default_factory=list)
    # The replicas that have it, in a program with roles, and the loops that it is computed in.
    members: frozenset[int] | None = None
    loops: tuple[Step, ...] = ()
    # For a join, what chooses between its inputs.
    kind: Hashable = None
    # It is a join of what its members bring to another role, and says nothing of other replicas.
    restricts: bool = False

    @property
    def operands(self) -> Iterator[tuple[View, SsaValue]]:
        """The views that a step reads, each with its value."""
        return zip(self.reads, self.inputs, strict=False)

    @property
    def sides(self) -> list[SsaValue]:
        """The values that a join takes its elements from."""
        return self.inputs[:-1] if self.branch else self.inputs

    def add_input(self, source: SsaValue) -> None:
        if source is not self:
            self.inputs.append(source)
            source.users.append(self)


class SsaForm:
    """With `by_region`, a read leaves out whatever the latest writes to those elements replaced."""

    def __init__(self, program: Program, by_region: bool = False) -> None:
        self.program, self._by_region = program, by_region
        # In program order: only a join comes before any of its inputs.
        self.all: list[SsaValue] = []
        self.conditions: dict[Step, SsaValue] = {}
        self._constants: dict[Buffer, SsaValue] = {}
        self._members: frozenset[int] | None = None
        self._loops: tuple[Step, ...] = ()
        # Memory starts as zeros, and streams at their first slice.
        self.blank = self._new([])

        # What the host reads of each variable: from each role that holds it, and in all.
        self.fetched_by_role: defaultdict[str, list[SsaValue]] = defaultdict(list)
        # What each variable holds when a run starts, in each role.
        self.between_runs: defaultdict[str, list[SsaValue]] = defaultdict(list)
        for part in program.by_role():
            self._members = frozenset(part.members) if program.roles else None
            self._add_role(part)
        self.fetched = {name: values[0] for name, values in self.fetched_by_role.items()}

    def join(self, inputs: list[SsaValue], members: frozenset[int], restricts: bool) -> SsaValue:
        """A new value that joins those of several roles."""
        value = self._new(inputs)
        value.members, value.restricts = members, restricts
        return value

    def _add_role(self, program: Program) -> None:
        self._entries = _separate_entries(program)
        lasting = self._first_values(program)
        streams: State = {slot.name: self.blank for slot in program.inputs}
        # The host may push, run and fetch in any order once it has pushed.
        before_push = {cell: self._new(values, kind="pushed") for cell, values in lasting.items()}
        pushed = self._block(program.push, {**streams, **before_push})
        idle: State = {cell: self._new([pushed[cell]]) for cell in lasting}
        started: State = {cell: self._new([idle[cell]], kind="run") for cell in lasting}
        ran = self._block(program.run, {**streams, **started})
        fetched = self._block(program.fetch, {**streams, **idle})
        for cell in lasting:
            idle[cell].kind = "idle", ran[cell] is started[cell]
            idle[cell].add_input(ran[cell])
            idle[cell].add_input(fetched[cell])
            before_push[cell].add_input(idle[cell])
        for slot in program.variables:
            self.fetched_by_role[slot.name].append(self._read(slot.view, fetched))
            self.between_runs[slot.name] += (started[cell] for cell in self._cells(slot.view))

    def _new(
        self,
        inputs: list[SsaValue],
        step: Step | None = None,
        view: View | None = None,
        reads: tuple[View, ...] = (),
        kind: Hashable = None,
    ) -> SsaValue:
        value = SsaValue(inputs, step, view, reads)
        value.members, value.loops, value.kind = self._members, self._loops, kind
        for source in inputs:
            source.users.append(value)
        self.all.append(value)
        return value

    def _first_values(self, program: Program) -> dict[Cell, list[SsaValue]]:
        values: dict[Cell, list[SsaValue]] = {}
        for slot in program.variables:
            first = self._new([])
            first.variable = slot
            for cell in self._cells(slot.view):
                values.setdefault(cell, []).append(first)
        written = (view.buffer for step in walk(program.steps) for view in step.outputs)
        persistent = (buffer for buffer in written if buffer.lifetime is Lifetime.PERSISTENT)
        for buffer in dict.fromkeys([*self._entries, *persistent]):
            for cell in self._cells(buffer.whole()):
                values.setdefault(cell, [self.blank])
        return values

    def _cells(self, view: View) -> list[Cell]:
        buffer = view.buffer
        if buffer not in self._entries:
            return [buffer]
        entry = _entry_of(view)
        if entry is None:
            return [(buffer, entry) for entry in self._entries[buffer]]
        return [(buffer, entry if entry in self._entries[buffer] else None)]

    def _read(self, view: View, state: State) -> SsaValue:
        buffer = view.buffer
        if buffer.lifetime is Lifetime.CONSTANT:
            if buffer not in self._constants:
                constant = self._constants[buffer] = self._new([], view=buffer.whole())
                constant.members, constant.loops = None, ()
            return self._constants[buffer]
        if buffer not in self._entries:
            value = state.get(buffer, self.blank)
            return self._region(view, value) if value.patches and self._by_region else value
        values = [state[cell] for cell in self._cells(view)]
        if len(values) == 1:
            return values[0]
        return self._new(values, kind=tuple(self._entries[buffer]))

    def _region(self, view: View, latest: SsaValue) -> SsaValue:
        """The value of a buffer that was written in parts, as far as one view can see."""
        unwritten, value = Region(view.window), latest
        patches, passed = [], 0
        while value.patches and unwritten and passed < _MOST_PATCHES:
            patch, value = value.inputs
            assert patch.view
            passed += 1
            if unwritten.remove(patch.view.window):
                patches.append(patch)
        if unwritten and len(patches) == passed:
            return latest
        value = value if unwritten else self.blank
        for patch in reversed(patches):
            value = self._new([patch, value])
            value.patches = True
        return value

    def _write(self, view: View, value: SsaValue, state: State) -> None:
        buffer = view.buffer
        if buffer in self._entries:
            entry = _entry_of(view)
            replaces = entry is not None and entry in self._entries[buffer]
        else:
            replaces = view.covers_buffer
        for cell in self._cells(view):
            state[cell] = value if replaces else self._new([value, state.get(cell, self.blank)])
            state[cell].patches = not replaces

    def _block(self, block: Block, state: State) -> State:
        for step in block:
            if not step.blocks:
                self._kernel(step, state)
            elif step.op.repeats is not None:
                self._loop(step, step.op.repeats, state)
            else:
                self._branch(step, state)
        return state

    def _kernel(self, step: Step, state: State) -> None:
        op, reads = step.op, step.inputs
        if reads and reads[0].buffer.lifetime is Lifetime.REMOTE and reads[0] in step.outputs:
            # It reads the buffer only to keep the other entries, as every partial write does.
            reads = reads[1:]
        inputs = [self._read(view, state) for view in reads]
        if op.stream_read:
            # Replicas that took different branches may be at different slices of a stream.
            inputs.append(state[op.stream_read])
            state[op.stream_read] = self._new([state[op.stream_read]], kind="next slice")
        for view in step.outputs:
            self._write(view, self._new(inputs, step, view, reads), state)

    def _loop(self, step: Step, count: int, state: State) -> None:
        body, outer = step.blocks[0], self._loops
        # Only roles need the loops, and a tuple for each of a deep nest would be quadratic.
        self._loops = (*outer, step) if self._members else ()
        carried = [cell for cell in self._written(body) if cell in state] if count > 1 else []
        heads = {cell: self._new([state[cell]], kind="loop") for cell in carried}
        state.update(heads)
        if count:
            self._block(body, state)
        for cell, head in heads.items():
            head.add_input(state[cell])
        self._loops = outer

    def _branch(self, step: Step, state: State) -> None:
        condition = self.conditions[step] = self._read(step.inputs[0], state)
        changes: list[dict[Cell, SsaValue]] = [{}, {}]
        for block, changed in zip(step.blocks, changes, strict=True):
            self._block(block, ChainMap(changed, state))
        for cell in changes[0] | changes[1]:
            sides = [side for changed in changes if (side := changed.get(cell) or state.get(cell))]
            # What only one side defines is that side's own temporary.
            if len(sides) == 2:
                state[cell] = self._new([*sides, condition])
                state[cell].branch = step

    def _written(self, block: Block) -> Iterable[Cell]:
        cells: list[Cell] = []
        for step in walk(block):
            if step.op.stream_read:
                cells.append(step.op.stream_read)
            for view in step.outputs:
                cells += self._cells(view)
        return dict.fromkeys(cells)


def _entry_of(view: View) -> int | None:
    """The one entry of a remote buffer that a view is, or None if it is the whole buffer."""
    shape = view.buffer.spec.shape
    if len(view.window.shape) == len(shape):
        return None
    return view.window.offset // max(1, math.prod(shape[1:]))


def _separate_entries(program: Program) -> dict[Buffer, dict[int | None, None]]:
    """For each remote buffer, the entries that are followed one by one, then None for the rest."""
    views = [slot.view for slot in program.variables]
    views += [view for step in walk(program.steps) for view in step.inputs + step.outputs]
    uses: defaultdict[Buffer, Counter[int | None]] = defaultdict(Counter)
    for view in views:
        if view.buffer.lifetime is Lifetime.REMOTE:
            uses[view.buffer][_entry_of(view)] += 1
    return {
        buffer: dict.fromkeys(
            [*counts, None] if counts[None] * len(counts) <= _MOST_ENTRY_TOUCHES else [None]
        )
        for buffer, counts in uses.items()
    }
