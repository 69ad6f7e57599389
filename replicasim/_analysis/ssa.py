"""Every value that each storage takes, and what it is made from: the program in SSA form.

Loops, branches and repeated runs all become edges of one graph. An analysis then only follows
edges, so its cost does not multiply with the depth of the loops.
"""

from __future__ import annotations

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field

from replicasim._program.program import Block, Loop, Program, Step, VariableSlot, walk
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim.ops._transfers.host import HostLoad
from replicasim.ops._transfers.remote import RemoteStore

# A buffer; an entry of a remote buffer, or None for its other entries; or a stream's position.
Cell = Buffer | tuple[Buffer, int | None] | str
State = MutableMapping[Cell, "SsaValue"]

# A transfer at a computed offset touches every entry. Past this many touches, entries are lumped.
_MOST_ENTRY_TOUCHES = 100_000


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

    def add_input(self, source: SsaValue) -> None:
        if source is not self:
            self.inputs.append(source)
            source.users.append(self)


class SsaForm:
    def __init__(self, program: Program) -> None:
        self.program = program
        # In program order: only a join comes before any of its inputs.
        self.all: list[SsaValue] = []
        self.conditions: dict[Step, SsaValue] = {}
        self._entries = _separate_entries(program)
        self._constants: dict[Buffer, SsaValue] = {}
        # Memory starts as zeros, and streams at their first slice.
        self.blank = self._new([])

        lasting = self._first_values()
        streams: State = {slot.name: self.blank for slot in program.inputs}
        # The host may push, run and fetch in any order once it has pushed.
        before_push = {cell: self._new(values) for cell, values in lasting.items()}
        pushed = self._block(program.push, {**streams, **before_push})
        idle: State = {cell: self._new([pushed[cell]]) for cell in lasting}
        ran = self._block(program.run, {**streams, **idle})
        fetched = self._block(program.fetch, {**streams, **idle})
        for cell in lasting:
            idle[cell].add_input(ran[cell])
            idle[cell].add_input(fetched[cell])
            before_push[cell].add_input(idle[cell])
        # What the host reads of each variable.
        self.fetched = {slot.name: self._read(slot.view, fetched) for slot in program.variables}

    def _new(
        self,
        inputs: list[SsaValue],
        step: Step | None = None,
        view: View | None = None,
        reads: tuple[View, ...] = (),
    ) -> SsaValue:
        version = SsaValue(inputs, step, view, reads)
        for source in inputs:
            source.users.append(version)
        self.all.append(version)
        return version

    def _first_values(self) -> dict[Cell, list[SsaValue]]:
        values: dict[Cell, list[SsaValue]] = {}
        for slot in self.program.variables:
            first = self._new([])
            first.variable = slot
            for cell in self._cells(slot.view):
                values.setdefault(cell, []).append(first)
        written = (view.buffer for step in walk(self.program.steps) for view in step.outputs)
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
                self._constants[buffer] = self._new([], view=buffer.whole())
            return self._constants[buffer]
        if buffer not in self._entries:
            return state.get(buffer, self.blank)
        versions = [state[cell] for cell in self._cells(view)]
        return versions[0] if len(versions) == 1 else self._new(versions)

    def _write(self, view: View, version: SsaValue, state: State) -> None:
        buffer = view.buffer
        if buffer in self._entries:
            entry = _entry_of(view)
            replaces = entry is not None and entry in self._entries[buffer]
        else:
            replaces = math.prod(view.window.shape) == buffer.spec.nelms
        for cell in self._cells(view):
            state[cell] = version if replaces else self._new([version, state.get(cell, self.blank)])
            state[cell].patches = not replaces

    def _block(self, block: Block, state: State) -> State:
        for step in block:
            if not step.blocks:
                self._kernel(step, state)
            elif isinstance(step.op, Loop):
                self._loop(step.blocks[0], step.op.count, state)
            else:
                self._branch(step, state)
        return state

    def _kernel(self, step: Step, state: State) -> None:
        op, reads = step.op, step.inputs
        if isinstance(op, RemoteStore) and op.offset is None:
            # It reads the buffer only to keep the other entries, as every partial write does.
            reads = reads[1:]
        inputs = [self._read(view, state) for view in reads]
        if isinstance(op, HostLoad):
            # Replicas that took different branches may be at different slices of a stream.
            inputs.append(state[op.stream])
            state[op.stream] = self._new([state[op.stream]])
        for view in step.outputs:
            self._write(view, self._new(inputs, step, view, reads), state)

    def _loop(self, body: Block, count: int, state: State) -> None:
        carried = [cell for cell in self._written(body) if cell in state] if count > 1 else []
        heads = {cell: self._new([state[cell]]) for cell in carried}
        state.update(heads)
        if count:
            self._block(body, state)
        for cell, head in heads.items():
            head.add_input(state[cell])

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
            if isinstance(step.op, HostLoad):
                cells.append(step.op.stream)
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
