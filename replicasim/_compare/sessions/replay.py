"""Giving a journal's commands again, to the three forms of its program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from replicasim._analysis.accumulators import local_accumulators
from replicasim._compare.capture import (
    FLOAT32_ROUNDOFF,
    Capture,
    Captured,
    NotComparable,
    Values,
    Variable,
    check_memory,
    nudged,
)
from replicasim._compare.sessions.dataflow import Dataflow, Kept, roundoff_of
from replicasim._compare.sessions.instrument import Tapped, Widened, is_float
from replicasim._compare.sessions.journal import Command, Journal
from replicasim._passes.finish import finish
from replicasim._program.program import Program, VariableSlot, groupings_in, walk
from replicasim._runtime.control.controller import Controller, Loaded
from replicasim._runtime.execute.report import failure_in
from replicasim._runtime.execute.staging import StreamStaging
from replicasim._runtime.host.streams import HostStaging, HostStreams
from replicasim._runtime.launch.start import controller_for
from replicasim._support.arrays import Array, as_float64
from replicasim._support.garbage import collector_paused
from replicasim.dtypes import dtype, uint32

# Each replica's variables, by their positions in the program.
Held = list[dict[int, Array]]


class _Replicas:
    """Real replicas that hold a program. Loading costs most, so two runs may take turns on them."""

    def __init__(self, controller: Controller, loaded: Loaded, journal: Journal) -> None:
        self.controller, self.loaded = controller, loaded
        self.staging = HostStaging(HostStreams(journal.ir, loaded.program), loaded.program)
        self.turn: object = None


class _Run:
    """One of the three runs. It has `constants` if it shares its replicas with another."""

    def __init__(
        self,
        replicas: _Replicas,
        cast: Callable[..., Array],
        constants: Mapping[str, Array] | None = None,
    ) -> None:
        self._replicas, self._cast, self._constants = replicas, cast, constants
        self._program = replicas.loaded.program

    def write(self, held: Held) -> None:
        floats = [is_float(slot.spec.dtype) for slot in self._program.variables]
        rows = [{p: self._cast(a) if floats[p] else a for p, a in own.items()} for own in held]
        self._command("write", [[row] for row in rows])

    def read(self) -> Held:
        holders = self._program.replicas_holding()
        everyone = range(self._program.replicas)
        rows = [[[p for p, h in enumerate(holders) if r in h]] for r in everyone]
        # A replica in this process hands over its own memory, which the next turn overwrites.
        return [{p: a.copy() for p, a in own.items()} for own in self._command("read", rows)]

    def run(self, command: Command) -> list[Kept]:
        if command.name == "step":
            replicas = self._in_turn()
            replicas.staging.inboxes[:] = command.rows[:, 0]
            reports = replicas.controller.run(replicas.loaded, replicas.staging)
        else:
            reports = self._command("run", command.rows)
        if failure := failure_in(reports):
            raise NotComparable(f"A step failed when it was run again in float64.\n{failure}")
        return self._command("take_kept")

    def _command(self, name: str, rows: Sequence[Sequence[Any]] = ()) -> list[Any]:
        replicas = self._in_turn()
        return replicas.controller.command(replicas.loaded, name, rows)

    def _in_turn(self) -> _Replicas:
        if self._constants is not None and self._replicas.turn is not self:
            self._replicas.turn = self
            self._command("switch", [[self._constants]] * self._program.replicas)
        return self._replicas


@contextmanager
def _loaded(program: Program, journal: Journal) -> Iterator[_Replicas]:
    program = program.in_each_role(finish)
    controller = controller_for(program)
    loaded = controller.load(program)
    try:
        yield _Replicas(controller, loaded, journal)
    finally:
        controller.close(loaded)


def capture(journal: Journal, other: Journal, steps: int, dropout: bool) -> Capture:
    """The tensors of its first steps. `other` is the journal that it will be compared with."""
    _check_memory(journal.compiled.program, steps)
    with ExitStack() as stack, collector_paused():
        tapped = Tapped(journal.compiled.written.program, steps, dropout)
        constant = partial(_nudged_constant, shared=_half_mantissas(other.compiled.unmerged))
        widened = Widened(tapped.program, constant)
        wide = stack.enter_context(_loaded(widened.program, journal))
        forms = [
            _Run(wide, as_float64, widened.exact),
            _Run(wide, nudged, widened.nudged),
            _Run(stack.enter_context(_loaded(tapped.program, journal)), np.asarray),
        ]
        flow, states = _replay(journal.steps[:steps], forms, tapped)
    program = tapped.plain
    local = local_accumulators(program)
    exchanged = {
        view.buffer for step in walk(program.run) if step.op.reduces_by for view in step.inputs
    }
    variables = [
        Variable(
            own,
            {r: r if slot.all_replicas else slot.grouping.group_of(r) for r in own[0].values},
            accumulates=slot.name in local,
            is_exchanged=slot.view.buffer in exchanged,
            is_seed=slot.spec.dtype is uint32 and slot.spec.shape[-1:] == (2,),
        )
        for slot, *own in zip(program.variables, *states, strict=True)
    ]
    groupings = [*groupings_in(program.steps), *(slot.grouping for slot in program.variables)]
    found = Capture(program.replicas, steps, flow.tensors, variables, [*dict.fromkeys(groupings)])
    staging = StreamStaging(program.inputs, program.host_transfers)
    for step, commands in enumerate(journal.steps[:steps], 1):
        for name, slices in staging.views(commands[-1].rows[:, 0]).items():
            found.offered[step, name] = [as_float64(part) for row in slices for part in row]
    if tapped.largest is not None:
        found.notes.append(
            f"To save memory, intermediate tensors of over {tapped.largest:,} elements were left "
            "out."
        )
    return found


def _replay(
    steps: Sequence[Sequence[Command]], forms: Sequence[_Run], tapped: Tapped
) -> tuple[Dataflow, list[list[Captured]]]:
    program, native = tapped.plain, forms[-1]
    flow, states = Dataflow(tapped), list[list[Captured]]()
    places = list(map(_places_in_shards, program.variables))

    def wholes() -> Iterator[tuple[VariableSlot, list[Values]]]:
        held = [form.read() for form in forms]
        for position, slot in enumerate(program.variables):
            yield slot, [_whole(slot, places[position], position, own) for own in held]

    def run(command: Command, step: int) -> None:
        flow.add_block(step, *(form.run(command) for form in forms))

    for step, commands in enumerate(steps, 1):
        for command in commands:
            if command.name == "write":
                # Writing back what was fetched must not round the float64 values.
                new = _changed([row for (row,) in command.rows], native.read())
                for form in forms:
                    form.write(new)
                written = {program.variables[position].name for own in new for position in own}
                for slot, values in wholes() if states and written else ():
                    if slot.name in written:
                        flow.add_written(step, slot, values)
                continue
            if not states:
                states.append([flow.add_state(0, *pair) for pair in wholes()])
            run(command, step)
        if program.fetch:
            run(Command("run", [["fetch"]] * program.replicas), step)
        states.append([flow.add_state(step, *pair) for pair in wholes()])
    return flow, states


def _changed(new: Held, present: Held) -> Held:
    def differs(array: Array, old: Array) -> bool:
        return array.tobytes() != old.reshape(-1)[: array.size].tobytes()

    changed = {p for a, b in zip(new, present, strict=True) for p in a if differs(a[p], b[p])}
    return [{p: array for p, array in own.items() if p in changed} for own in new]


def _places_in_shards(slot: VariableSlot) -> Array | None:
    """Where each element of a sharded variable lies, if its shards are put end to end."""
    if not (order := slot.reorder):
        return None
    return order.undo(np.arange(order.shards * order.shard_size).reshape(order.shards, -1))


def _whole(slot: VariableSlot, places: Array | None, position: int, held: Held) -> Values:
    """The variable on each replica that has it, with its shards put together."""
    values: Values = {}
    for replica in (r for r, own in enumerate(held) if position in own and r not in values):
        holders = slot.holders(replica)
        whole = held[replica][position]
        if slot.reorder:
            shards = [held[h][position].reshape(-1)[: slot.reorder.shard_size] for h in holders]
            whole = np.concatenate(shards)[places]
        values |= dict.fromkeys(holders, as_float64(whole.reshape(slot.spec.shape)))
    return dict(sorted(values.items()))


def _half_mantissas(program: Program) -> Array:
    """Those of its 16-bit constants."""
    buffers = {view.buffer for step in walk(program.steps) for view in step.inputs}
    halves = [b.data.reshape(-1) for b in buffers if b.data is not None and b.spec.dtype._is_half]
    return np.unique(np.frexp(np.concatenate([[], *map(as_float64, halves)]))[0])


def _nudged_constant(data: Array, shared: Array) -> Array:
    """A 16-bit constant that the other program lacks, such as 1 / replicas, is rounded already."""
    is_shared = np.isin(np.frexp(as_float64(data))[0], shared)
    # A tolerance is many nudges wide, and a few roundings are enough here.
    coarse = max(roundoff_of(dtype.as_dtype(data.dtype)) / 4, FLOAT32_ROUNDOFF)
    return np.where(is_shared, nudged(data), nudged(data, coarse))


def _check_memory(program: Program, steps: int) -> None:
    holders = zip(program.variables, program.replicas_holding(), strict=True)
    values = sum(slot.view.spec.nelms * len(replicas) for slot, replicas in holders)
    check_memory(values, steps)
