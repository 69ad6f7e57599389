"""Transfers between a replica's tiles and its remote buffers."""

import operator
from collections.abc import Iterable, Sequence

import numpy as np

from replicasim._ir import cost
from replicasim._ir.context import context
from replicasim._ir.cost import Cost
from replicasim._ir.graph import Graph
from replicasim._ir.ir import Ir
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import Node, add_node, apply, check_tensors
from replicasim._ir.op import Op, bind_copy
from replicasim._ir.remote_buffer import RemoteBuffer
from replicasim._ir.replica import Replica
from replicasim._ir.routes import Route, aligned
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call
from replicasim.errors import ProgramError, RunError


class RemoteTransfer(Op):
    """A transfer of one entry. The compiler makes the buffer an operand.

    With a fixed `offset` that operand is the entry. Otherwise it is the whole buffer, and the last
    input says which entry.
    """

    buffer_id: int
    offset: int | None
    strided = moves_data = True

    def repeated(self) -> None:
        return None

    @property
    def remote_buffer(self) -> int:
        return self.buffer_id

    def prepare(self, ir: Ir, *inputs: TensorSpec) -> Op:
        # Checked late, since a buffer can grow after ops use it.
        buffer = ir._remote_buffers[self.buffer_id - 1]
        if self.offset is not None and not 0 <= self.offset < buffer.entries:
            raise ProgramError(self._no_entry(self.offset, buffer.entries))
        moved = self.spec if isinstance(self, RemoteLoad) else inputs[0]
        if (moved.shape, moved.dtype) != (buffer.tensor_shape, buffer.tensor_dtype):
            raise ProgramError(f"{moved} does not match buffer {buffer}, which has been changed.")
        return self

    def _entry(self, buffer: Array, offset: Array) -> Array:
        if not 0 <= offset.item() < len(buffer):
            raise RunError(self._no_entry(offset.item(), len(buffer)))
        entry: Array = buffer[offset.item(), ...]
        return entry

    def _no_entry(self, offset: int, entries: int) -> str:
        return f"offset {offset} is outside the {entries} entries of buffer {self.buffer_id}."

    def routes(
        self, out: TensorSpec, inputs: Sequence[TensorSpec], constants: Sequence[Array | None]
    ) -> Sequence[Route]:
        return [aligned(out, x, others="opaque") for x in inputs]


class RemoteLoad(RemoteTransfer):
    spec: TensorSpec

    def infer(self, *inputs: TensorSpec) -> TensorSpec:
        return self.spec

    def bind(self, replica: Replica, out: Array, buffer: Array, *offset: Array) -> Iterable[Call]:
        if self.offset is None:
            return [lambda: np.copyto(out, self._entry(buffer, *offset))]
        return [bind_copy(out, buffer)]

    def cost(self, out: TensorSpec, *inputs: TensorSpec) -> Cost:
        return cost.copy(out, out) + Cost(calls=2 * (self.offset is None))

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.HOST_TRANSFER, nbytes=outputs[0].nbytes)


class RemoteLoadInPlace(RemoteLoad):
    name = "remote_load_"
    overwrites = True


class RemoteStore(RemoteTransfer):
    def infer(self, *inputs: TensorSpec) -> tuple[()]:
        return ()

    def bind(self, replica: Replica, buffer: Array, *inputs: Array) -> Iterable[Call]:
        if self.offset is None:
            # The other entries are kept, so the buffer is an input too.
            _, x, offset = inputs
            return [lambda: np.copyto(self._entry(buffer, offset), x)]
        return [bind_copy(buffer, *inputs)]

    def cost(self, buffer: TensorSpec, *inputs: TensorSpec) -> Cost:
        x = inputs[self.offset is None]
        return cost.copy(x, x) + Cost(calls=2 * (self.offset is None))

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.HOST_TRANSFER, nbytes=inputs[self.offset is None].nbytes)


class RemoteCodeLoad(Op):
    def infer(self) -> tuple[()]:
        return ()

    def bind(self, replica: Replica) -> Iterable[Call]:
        return ()


def _address(
    buffer: RemoteBuffer, offset: int | Tensor
) -> tuple[tuple[int, int | None], dict[str, Tensor]]:
    """An entry's address as an op's attributes, and as its inputs."""
    if not isinstance(buffer, RemoteBuffer):
        raise TypeError(f"Expected a RemoteBuffer, not {buffer!r}.")
    if buffer._ir is not context.ir:
        raise ValueError(f"{buffer} belongs to another Ir than the current graph.")
    if not isinstance(offset, Tensor):
        return (buffer.remote_buffer_id, operator.index(offset)), {}
    if offset.nelms != 1 or not offset.dtype.is_int:
        raise ValueError(f"An offset must be one integer, but '{offset.name}' is {offset.spec}.")
    return (buffer.remote_buffer_id, None), {"offset": offset}


def _transfer(op: Op, t: Tensor, offset: dict[str, Tensor], in_place: bool = False) -> Node:
    """Add a transfer of `t`. As in PopXL, the offset may lie on any IPU or tile set."""
    node = add_node(op, {"t": t, **offset}, in_place=in_place, spans_ipus=True)
    t._placement = t._placement or node.placement
    return node


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    """A copy of one entry of this replica's buffer."""
    address, inputs = _address(remote_buffer, offset)
    return apply(RemoteLoad(*address, remote_buffer._spec), name, **inputs)


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Overwrite `t` with one entry of this replica's buffer. Returns an alias of `t`."""
    address, inputs = _address(remote_buffer, offset)
    check_tensors(t=t)
    remote_buffer.validate_tensor_matches_buffer(t)
    op = RemoteLoadInPlace(*address, remote_buffer._spec)
    (result,) = _transfer(op, t, inputs, in_place=True).outputs
    if not t.meta_shape:
        t._spec = result.spec
    return result


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    """Copy `t` into one entry of this replica's buffer."""
    address, inputs = _address(remote_buffer, offset)
    check_tensors(t=t)
    remote_buffer.validate_tensor_matches_buffer(t)
    _transfer(RemoteStore(*address), t, inputs)


def remote_code_load(graph: Graph, destination: str) -> None:
    """Bring a graph's code on chip. Code takes no memory here, so this has no effect."""
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph, not {graph!r}.")
    if graph is context.graph:
        raise ValueError(f"{graph} cannot load the code for itself.")
    if destination != "executable":
        raise NotImplementedError(f"The only destination is 'executable', not {destination!r}.")
    add_node(RemoteCodeLoad(), {})
