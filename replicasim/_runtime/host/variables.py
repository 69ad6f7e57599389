"""Moving variables between their host copies and the replicas."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from replicasim._analysis.accumulators import local_accumulators
from replicasim._ir.host_data import to_numpy
from replicasim._ir.ir import Ir
from replicasim._ir.variables import Variable
from replicasim._program.program import Program, VariableSlot
from replicasim._program.storage import Buffer
from replicasim._runtime.control.locks import lock_of
from replicasim._support.arrays import Array, from_torch
from replicasim._support.words import replica_list
from replicasim.errors import RunError

# Sends a command to every replica, with a row of arguments for each, and returns their results.
Command = Callable[[str, Sequence[Sequence[Any]]], list[Any]]

# Variables travel in batches of about this size on each replica, to bound the copies in flight.
_BATCH_BYTES = 2**24


class HostVariables:
    def __init__(self, ir: Ir, program: Program) -> None:
        self._replicas, self._slots = program.replicas, program.variables
        by_name = {variable.name: variable for variable in ir.main_graph.variables}
        self._variables = [by_name[slot.name] for slot in self._slots]
        self._positions = {variable: index for index, variable in enumerate(self._variables)}
        self._holders = program.replicas_holding()
        self._may_differ = local_accumulators(program) if program.options.verify else set()

    @property
    def read_only(self) -> Variable | None:
        """A variable that a fetch could not write to, if there is one."""
        return next((v for v in self._variables if not v._host.is_writeable), None)

    def held_in(self, buffers: Container[Buffer]) -> set[Variable]:
        pairs = zip(self._variables, self._slots, strict=True)
        return {variable for variable, slot in pairs if slot.view.buffer in buffers}

    def push(self, command: Command, variables: Iterable[Variable] | None = None) -> None:
        for batch in self._batches(self._variables if variables is None else variables):
            values: list[dict[int, Array]] = [{} for _ in range(self._replicas)]
            for position in batch:
                parts = self._scattered(position)
                for replica in self._holders[position]:
                    values[replica][position] = parts[replica]
            command("write", [[own] for own in values])
            for position in batch:
                self._variables[position]._replica_data = None

    def fetch(self, command: Command, variables: Iterable[Variable] | None = None) -> None:
        for batch in self._batches(self._variables if variables is None else variables):
            wanted: list[list[int]] = [[] for _ in range(self._replicas)]
            for position in batch:
                slot = self._slots[position]
                for holder in {h for r in self._read_from(position) for h in slot.holders(r)}:
                    wanted[holder].append(position)
            replies = command("read", [[positions] for positions in wanted])
            for position in batch:
                self._store(position, replies)

    def verify(self, checksums: Sequence[Mapping[int, int]], run: int) -> None:
        """Raise for the first variable that differs between replicas that should agree on it."""
        for position, slot in enumerate(self._slots):
            if slot.all_replicas or slot.name in self._may_differ:
                continue
            peers: defaultdict[tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
            for replica in self._holders[position]:
                values = peers[slot.grouping.group_of(replica), slot.shard_of(replica)]
                values.setdefault(checksums[replica][position], []).append(replica)
            for values in peers.values():
                if len(values) > 1:
                    sides = " | ".join(map(replica_list, values.values()))
                    raise RunError(
                        f"{slot.source}: variable '{slot.name}' should be equal within its group, "
                        f"but after run {run} it has {len(values)} values: {sides}.\n"
                        "  `replicasim check` shows where the difference starts."
                    )

    def _batches(self, variables: Iterable[Variable]) -> Iterator[list[int]]:
        batch: list[int] = []
        size = 0
        for position in sorted(self._positions[v] for v in variables if v in self._positions):
            batch.append(position)
            size += self._slots[position].spec.nbytes
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _scattered(self, position: int) -> list[Array]:
        """What each replica holds of a variable."""
        slot = self._slots[position]
        rows = _group_rows(self._variables[position], slot)
        parts = [slot.reorder.rearrange(row) if slot.reorder else row[None] for row in rows]
        return [parts[slot.grouping.group_of(r)][slot.shard_of(r)] for r in range(self._replicas)]

    def _read_from(self, position: int) -> Iterable[int]:
        every = self._slots[position].all_replicas
        return self._holders[position] if every else self._first_holders(position).values()

    def _first_holders(self, position: int) -> dict[int, int]:
        """For each of a variable's groups in which some replica holds it, the first that does."""
        grouping = self._slots[position].grouping
        return {grouping.group_of(r): r for r in reversed(self._holders[position])}

    def _store(self, position: int, replies: Sequence[dict[int, Array]]) -> None:
        variable, slot = self._variables[position], self._slots[position]

        def value_on(replica: int) -> Array:
            if slot.reorder is None:
                return replies[replica][position].reshape(slot.spec.shape)
            shards = [
                replies[h][position].reshape(-1)[: slot.reorder.shard_size]
                for h in slot.holders(replica)
            ]
            return slot.reorder.undo(np.stack(shards)).reshape(slot.spec.shape)

        rows = _group_rows(variable, slot)
        for group, replica in self._first_holders(position).items():
            rows[group] = value_on(replica).reshape(-1)
        if slot.all_replicas and slot.grouping.size > 1:
            # A replica that does not hold it is given its group's value.
            data = rows[list(slot.grouping.assignment)].reshape(self._replicas, *slot.spec.shape)
            for replica in self._holders[position]:
                data[replica] = value_on(replica)
            variable._replica_data = data
        if isinstance(variable._data, np.memmap):
            variable._data.flush()


def _group_rows(variable: Variable, slot: VariableSlot) -> Array:
    return np.asarray(variable._data).reshape(slot.grouping.count, slot.spec.nelms)


def host_value(variable: Variable) -> Array:
    """A variable as users read it: the live host copy, or a copy with a row for each replica."""
    grouping = variable.replica_grouping
    # Sessions of one Ir share the copy, and only one of them may make it.
    with lock_of(variable.ir):
        data = variable._data
    if variable.retrieval_mode != "all_replicas" or grouping.group_size == 1:
        return data if grouping.is_const else data.copy()
    if variable._replica_data is not None:
        return variable._replica_data.copy()
    return np.asarray(data).reshape(grouping.num_groups, *variable.shape)[grouping.assignment]


def set_host_copies(ir: Ir, arrays: Mapping[Variable, Array]) -> None:
    with lock_of(ir):
        for variable, array in arrays.items():
            variable._host.write(array)


def checked_data(variable: object, data: Any) -> Array:
    """`data` as an array that can replace the variable's host copy."""
    if not isinstance(variable, Variable):
        raise TypeError(f"Tensor {getattr(variable, 'id', variable)} is not of type Variable.")
    what, dtype = f"variable '{variable.name}'", variable.dtype
    if isinstance(data, Number | np.bool) or type(data).__name__ == "bfloat16":
        if dtype._is_float8:
            raise TypeError(f"A number cannot be written to the float8 {what}. Encode it first.")
        data = to_numpy(data, dtype)
    array = np.asarray(from_torch(data))
    if array.dtype != dtype.as_numpy():
        raise TypeError(f"The data is {array.dtype}, but {what} is {dtype.name}. It is not cast.")
    if array.shape != variable.shape_on_host:
        raise ValueError(
            f"The data has shape {array.shape}, "
            f"but on the host {what} has shape {variable.shape_on_host}."
        )
    if variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1:
        raise NotImplementedError(
            f"The {what} is read from all replicas but written by group, so it cannot be written."
        )
    if not variable._host.is_writeable:
        raise ValueError(f"The {what} is a read-only memory map.")
    return array
