"""Transfers between the host and a replica."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from replicasim._ir.context import context
from replicasim._ir.cost import Cost
from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.node import add_node, apply, check_tensors
from replicasim._ir.op import Op
from replicasim._ir.replica import Replica
from replicasim._ir.spec import TensorSpec
from replicasim._ir.streams import DeviceToHostStream, HostToDeviceStream, Stream
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Array, Call


class Transfer(Op):
    stream: str
    strided = moves_data = True

    @property
    def effect(self) -> Hashable:
        return "stream", self.stream

    def repeated(self) -> None:
        return None

    def cost(self, x: TensorSpec) -> Cost:
        return Cost(calls=2, streamed=2 * x.nbytes)

    def work(self, outputs: Sequence[TensorSpec], inputs: Sequence[TensorSpec]) -> LogicalWork:
        return LogicalWork(KernelKind.HOST_TRANSFER)


class HostLoad(Transfer):
    spec: TensorSpec

    @property
    def stream_read(self) -> str:
        return self.stream

    def infer(self) -> TensorSpec:
        return self.spec

    def bind(self, replica: Replica, out: Array) -> Iterable[Call]:
        yield lambda: np.copyto(out, replica.next_transfer(self.stream))


class HostStore(Transfer):
    @property
    def stream_written(self) -> str:
        return self.stream

    def infer(self, t: TensorSpec) -> tuple[()]:
        return ()

    def bind(self, replica: Replica, x: Array) -> Iterable[Call]:
        yield lambda: np.copyto(replica.next_transfer(self.stream), x)


def _check_stream(stream: object, kind: type[Stream]) -> None:
    if not isinstance(stream, kind):
        raise TypeError(f"Expected a {kind.__name__}, not {stream!r}.")
    if stream._graph is not context.main_graph:
        raise ValueError(f"{stream} belongs to another Ir than the current graph.")


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    """This replica's next slice of the stream's data."""
    _check_stream(h2d_stream, HostToDeviceStream)
    stream = h2d_stream.tensor_id
    return apply(HostLoad(stream, h2d_stream.spec), name or f"{stream}_hostload")


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    """Send `t`, as it is now, to the stream's next slice on the host."""
    _check_stream(d2h_stream, DeviceToHostStream)
    check_tensors(t=t)
    if t.shape != d2h_stream.shape or t.dtype != d2h_stream.dtype:
        raise ValueError(
            f"Stream '{d2h_stream.tensor_id}' carries {d2h_stream.spec}, "
            f"but '{t.name}' is {t.spec}."
        )
    add_node(HostStore(d2h_stream.tensor_id), {"t": t})
