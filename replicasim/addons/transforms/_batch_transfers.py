"""The loads and stores of one step of a batch-serialised graph."""

from collections.abc import Callable
from dataclasses import dataclass

from replicasim import dtypes, ops
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.ir import Ir
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.streams import DeviceToHostStream, HostToDeviceStream
from replicasim._ir.tensor import Tensor
from replicasim._support.choices import check_choice
from replicasim.addons._building import moved, tiles
from replicasim.addons.remote import create_remote_buffer
from replicasim.ops._casts import in_dtype

RowOffset = int | Callable[[Tensor], Tensor] | None
_IO_MODES = ("compute", "io", "io_overlapped")


@dataclass
class RemoteHandle:
    """Where a batch-serialised graph keeps a tensor, in shards if there is a `shard_group`.

    A call for row `n` uses the buffer's row `n + row_offset`, or `row_offset(n)`, or for None 0.
    """

    buffer: RemoteBuffer
    row_offset: RowOffset = 0
    shard_group: ReplicaGrouping | None = None


def as_handle(value: object) -> RemoteHandle:
    if isinstance(value, tuple) and len(value) in (2, 3):
        value = RemoteHandle(*value)
    if not (isinstance(value, RemoteHandle) and isinstance(value.buffer, RemoteBuffer)):
        raise TypeError(f"Expected a RemoteHandle, or a tuple of its fields, not {value!r}.")
    return value


def batch_serial_buffer(
    t: Tensor, steps: int = 1, rows: int = 1, shard_group: ReplicaGrouping | None = None
) -> RemoteBuffer:
    """A buffer of `steps * rows` entries for tensors like `t`, sharded over `shard_group`."""
    return create_remote_buffer(t, steps * rows, shard_group, None if shard_group else 1)


def uses_io_tiles(ir: Ir, io_mode: str) -> bool:
    check_choice("io_mode", io_mode, _IO_MODES)
    popart_ir = getattr(ir, "_pb_ir", None)
    if io_mode != "compute" and not (popart_ir and popart_ir.getSessionOptions().numIOTiles):
        raise ValueError(
            f"io_mode={io_mode!r} needs IO tiles, but the session option numIOTiles is 0. "
            "Set it, or pass io_mode='compute'."
        )
    return io_mode != "compute"


class Transfers:
    """Adds them to the current graph, in which `row` and `step` are tensors."""

    def __init__(
        self, row: Tensor, step: Tensor, steps: int, rows: int, use_io_tiles: bool
    ) -> None:
        self._row, self._step, self._steps, self._rows = row, step, steps, rows
        self._use_io_tiles = use_io_tiles
        self._entries: dict[RowOffset, Tensor] = {None: step}

    def load(self, source: HostToDeviceStream | RemoteHandle, name: str) -> Tensor:
        if isinstance(source, RemoteHandle):
            entry = self._entry(source)
            with tiles(self._use_io_tiles):
                t = ops.remote_load(source.buffer, entry, name)
                if _is_sharded(source):
                    t = ops.collectives.replicated_all_gather(t, group=source.shard_group)
        else:
            with tiles(self._use_io_tiles):
                t = ops.host_load(source, name)
        return moved(t, "compute", self._use_io_tiles)

    def send(self, stream: DeviceToHostStream, t: Tensor) -> None:
        with tiles(self._use_io_tiles):
            ops.host_store(stream, moved(t, "io", self._use_io_tiles))

    def store(self, handle: RemoteHandle, t: Tensor) -> None:
        entry = self._entry(handle)
        if _is_sharded(handle):
            t = ops.collectives.replica_sharded_slice(t, handle.shard_group)
        with tiles(self._use_io_tiles):
            ops.remote_store(handle.buffer, entry, moved(t, "io", self._use_io_tiles))

    def _entry(self, handle: RemoteHandle) -> Tensor:
        """The entry for this step. The buffer grows to hold those of all rows and steps."""
        offset = handle.row_offset
        rows = 1 if offset is None else self._rows if callable(offset) else offset + self._rows
        handle.buffer.entries = max(handle.buffer.entries, self._steps * rows)
        if offset not in self._entries:
            row = offset(self._row) if callable(offset) else self._row + offset
            self._entries[offset] = in_dtype(row, dtypes.int32) * self._steps + self._step
        return self._entries[offset]


def _is_sharded(handle: RemoteHandle) -> bool:
    return handle.shard_group is not None and handle.shard_group.group_size > 1
