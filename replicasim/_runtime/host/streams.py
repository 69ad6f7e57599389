"""Checking the arrays of a run, and moving them to and from the replicas' staging buffers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replicasim._ir.grouping import Grouping
from replicasim._ir.host_data import to_numpy
from replicasim._ir.ir import Ir
from replicasim._ir.streams import Stream
from replicasim._program.program import Program
from replicasim._runtime.execute.report import Report
from replicasim._runtime.execute.staging import StreamStaging
from replicasim._support.arrays import Array, Shape, from_torch
from replicasim._support.words import replica_list
from replicasim.errors import ProgramError, RunError

Arrays = Mapping[Any, Any]


class HostStreams:
    """The shapes that a program's streams have on the host."""

    def __init__(self, ir: Ir, program: Program) -> None:
        self.inputs = [ir._streams[slot.name] for slot in program.inputs]
        self.outputs = [ir._streams[slot.name] for slot in program.outputs]
        self.transfers, self.replicas = program.host_transfers, ir.instance_replication_factor
        self._leading = tuple(count for count in (self.transfers, self.replicas) if count > 1)
        self._input_types, self._output_types = (
            {s: (self.full_shape(s.shape), s.dtype.as_numpy()) for s in streams}
            for streams in (self.inputs, self.outputs)
        )

    def full_shape(self, shape: Sequence[int]) -> Shape:
        return (*self._leading, *shape)

    def new_outputs(self) -> dict[Any, Array]:
        return {stream: np.empty(*kind) for stream, kind in self._output_types.items()}

    def check(self, arrays: Arrays, streams: Sequence[Stream], role: str) -> None:
        """Check that there is an array of the right shape for each stream, and no other."""
        if len(arrays) != len(streams) or not all(stream in arrays for stream in streams):
            unexpected = [key for key in arrays if key not in streams]
            missing = [stream for stream in streams if stream not in arrays]
            raise ValueError(
                f"Unexpected/Missing {role}s. Unexpected: {unexpected}. Missing: {missing}."
            )
        for stream in streams:
            shape = tuple(np.shape(arrays[stream]))
            if shape != self._leading + stream.shape and not self._also_fits(shape, stream):
                axes = [("transfers", self.transfers), ("replicas", self.replicas)]
                leading = "".join(f"{count} {name}, then " for name, count in axes if count > 1)
                raise ValueError(
                    f"The {role} for stream '{stream.tensor_id}' has shape {shape}, but must have "
                    f"{self.full_shape(stream.shape)}: {leading}the stream's shape {stream.shape}."
                )

    def _also_fits(self, shape: Shape, stream: Stream) -> bool:
        """There may be more transfers than needed, and one element may have any rank."""
        leading, rest = shape[: len(self._leading)], shape[len(self._leading) :]
        if self.transfers > 1 and leading and leading[0] > self.transfers:
            leading = (self.transfers, *leading[1:])
        one_element = stream.spec.nelms == math.prod(rest) == 1
        return leading == self._leading and (rest == stream.shape or one_element)

    def slices(self, array: Array, stream: Stream) -> Array:
        """A checked array, viewed as `(transfers, replicas, *shape)`."""
        used = array[: self.transfers] if self.transfers > 1 else array
        return used.reshape(self.transfers, self.replicas, *stream.shape)

    def converted_inputs(self, inputs: Arrays, downcast: bool) -> dict[Stream, Array]:
        arrays = {stream: np.asarray(from_torch(value)) for stream, value in inputs.items()}
        # The replicas wait while the host checks, so the usual case takes one comparison.
        if {s: (array.shape, array.dtype) for s, array in arrays.items()} == self._input_types:
            return arrays
        self.check(arrays, self.inputs, "input")
        for stream, array in arrays.items():
            # Data of the stream's own dtype is never downcast, so 64-bit streams take it as it is.
            if array.dtype != stream.dtype.as_numpy():
                arrays[stream] = _converted(array, stream, downcast)
        return arrays

    def checked_outputs(self, outputs: Arrays) -> dict[Stream, Array]:
        arrays = {stream: from_torch(array) for stream, array in outputs.items()}
        self.check(arrays, self.outputs, "output")
        for stream, array in arrays.items():
            what = f"The output for stream '{stream.tensor_id}'"
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise ValueError(f"{what} must be a writable array.")
            if array.dtype != stream.dtype.as_numpy():
                raise ValueError(f"{what} must be {stream.dtype.name}, not {array.dtype}.")
            if not array.flags.c_contiguous:
                raise ProgramError(f"{what} must be C-contiguous.")
        return arrays


def _converted(array: Array, stream: Stream, downcast: bool) -> Array:
    array = to_numpy(array, downcast=downcast, copy=False)
    if array.dtype == stream.dtype.as_numpy():
        return array
    if array.dtype == np.int64 and stream.dtype.name == "int32":
        return array.astype(np.int32)
    if array.dtype == np.uint8 and stream.dtype._is_float8:
        return array.view(stream.dtype.as_numpy())
    raise RunError(
        f"Type discrepancy: stream '{stream.tensor_id}' carries {stream.dtype.name}, but its input "
        f"is {array.dtype}. Inputs are not cast, except that 64-bit types are downcast by default."
    )


def _loading_groups(program: Program, stream: str, grouping: Grouping) -> list[list[int]]:
    """The groups, without the replicas whose role never loads the stream."""
    idle = {r for role in program.roles if not role.uses(stream) for r in role.members}
    groups = ([replica for replica in group if replica not in idle] for group in grouping.groups)
    return [group for group in groups if group]


class HostStaging:
    """The host's copies of the staging buffers, with a row for each replica that it feeds."""

    def __init__(self, streams: HostStreams, program: Program) -> None:
        self._streams = streams
        self._declared_equal = [
            (slot.name, slot.equal_within, _loading_groups(program, slot.name, slot.equal_within))
            for slot in program.inputs
            if slot.equal_within
        ]
        inbox = StreamStaging(program.inputs, program.host_transfers)
        outbox = StreamStaging(program.outputs, program.host_transfers)
        self.inboxes = np.zeros((streams.replicas, inbox.nbytes), np.uint8)
        self.outboxes = np.zeros((streams.replicas, outbox.nbytes), np.uint8)
        self._views = inbox.views(self.inboxes) | outbox.views(self.outboxes)

    def pack(self, inputs: Mapping[Stream, Array]) -> None:
        for stream, array in inputs.items():
            self._views[stream.tensor_id][...] = self._streams.slices(array, stream)

    def equal_inputs(self) -> dict[str, list[bytes]]:
        """Each row's bytes, for the streams that are declared equal within groups."""
        return {
            name: [row.tobytes() for row in self._views[name].swapaxes(0, 1)]
            for name, *_ in self._declared_equal
        }

    def check_equal(self, inputs: Mapping[str, Sequence[bytes]]) -> None:
        """Check those streams, given every replica's bytes or a digest of them."""
        for name, grouping, groups in self._declared_equal:
            data = inputs[name]
            for first, *others in groups:
                if differing := [r for r in others if data[r] != data[first]]:
                    raise ValueError(
                        f"Stream '{name}' is declared equal within its groups ({grouping}), but "
                        f"the data for {replica_list(differing)} differs from replica {first}'s."
                    )

    def unpack(self, outputs: Mapping[Stream, Array], reports: Sequence[Report | None]) -> None:
        """Fill the caller's arrays. Slices that were not stored keep what they held."""
        for stream, array in outputs.items():
            name = stream.tensor_id
            target, stored = self._streams.slices(array, stream), self._views[name]
            if not any(reports):
                target[...] = stored
                continue
            for replica, report in enumerate(reports):
                count = report.short.get(name) if report else None
                target[:count, replica] = stored[:count, replica]
