"""Repeating a graph over micro-batches, with the data between layers in remote buffers.

A buffer is a table with a column for each step: row `r` of step `i` is entry `r * steps + i`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from replicasim import dtypes, ops
from replicasim._ir.graph import Graph, graph_input, graph_output
from replicasim._ir.grouping import ReplicaGrouping
from replicasim._ir.streams import DeviceToHostStream, HostToDeviceStream
from replicasim._ir.tensor import Tensor
from replicasim._ir.tracing import input_like
from replicasim.addons._building import inside
from replicasim.addons.graph import GraphWithNamedArgs
from replicasim.addons.named_tensors import NamedTensors
from replicasim.addons.transforms._batch_transfers import (
    RemoteHandle,
    Transfers,
    as_handle,
    batch_serial_buffer,
    uses_io_tiles,
)
from replicasim.addons.utils import suffix_graph_name
from replicasim.transforms import ExpectedConnectionType
from replicasim.transforms._grad_info import boundary

__all__ = [
    "BatchSerialResult",
    "RemoteHandle",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
]


@dataclass
class BatchSerialResult:
    """The repeating graph, and the handle that holds each tensor that it was asked to store."""

    graph: GraphWithNamedArgs
    stored_buffers: dict[Tensor, RemoteHandle]
    _inputs: dict[Tensor, Tensor] = field(repr=False)

    def remap_tensors(self, ts: NamedTensors) -> NamedTensors:
        """The new graph's inputs for inputs of the old one that are passed through."""
        return ts.remap(self._inputs)


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Mapping[Tensor, Any],
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Mapping[Tensor, Any],
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> BatchSerialResult:
    """A graph without outputs that calls `graph` `steps` times, loading before and storing after.

    It takes a row's number, a seed if there is a `seed_input`, and the inputs that are not loaded.
    Inputs are loaded from streams or `RemoteHandle`s. Keys of other graphs are ignored. `io_mode`
    is "compute", "io" or "io_overlapped", which give the same values.
    """
    body = graph.graph
    if min(steps, rows) < 1:
        raise ValueError(f"steps and rows must be at least 1, not {steps} and {rows}.")
    use_io_tiles = uses_io_tiles(body.ir, io_mode)
    seeded = [t for t in body.inputs if t is seed_input]
    loads = {
        t: source if isinstance(source, HostToDeviceStream) else as_handle(source)
        for t, source in _own("load_handles", load_handles, body, body.inputs).items()
        if t is not seed_input
    }
    ends = (*body.inputs, *body.outputs)
    streams = _own("store_streams", store_streams, body, ends)
    buffered = {t: source for t, source in loads.items() if isinstance(source, RemoteHandle)}
    with inside(body):
        stored = {
            t: buffered.get(t) or _destination(t, place, steps, rows)
            for t, place in _own("store_buffers", store_buffers, body, ends).items()
        }
    passed = [t for t in body.inputs if t not in loads and t is not seed_input]

    def like(t: Tensor) -> Tensor:
        return input_like(t, t.name, by_ref=t in body._by_ref_inputs)

    with inside(body.ir.create_empty_graph(suffix_graph_name(body.name, "step"))) as step:
        index = graph_input((), dtypes.int32, "batch_step")
        seeds = {t: input_like(t, t.name) for t in seeded}
        row = graph_input((), dtypes.int32, "batch_row")
        values = {t: like(t) for t in passed}
        transfers = Transfers(row, index, steps, rows, use_io_tiles)
        for t, seed in seeds.items():
            values[t], seeds[t] = ops.split_random_seed(seed)
        values |= {t: transfers.load(loads[t], t.name) for t in body.inputs if t in loads}
        arguments = [values[t] for t in body.inputs]
        values = boundary(body, arguments, ops.call(body, arguments))
        for t, stream in streams.items():
            transfers.send(stream, values[t])
        for t, handle in stored.items():
            if t not in buffered:
                transfers.store(handle, values[t])
        for carried in (index + 1, *seeds.values()):
            graph_output(carried)

    with inside(body.ir.create_empty_graph(suffix_graph_name(body.name, "batches"))) as loop:
        row = graph_input((), dtypes.int32, "batch_row")
        first_seed = [input_like(t, t.name) for t in seeded]
        inputs = {t: like(t) for t in passed}
        ops.repeat(step, steps, 0, first_seed, row, inputs.values())
    inputs |= zip(seeded, first_seed, strict=True)
    args = {path: inputs[t] for path, t in graph.args.to_dict().items() if t in inputs}
    return BatchSerialResult(GraphWithNamedArgs(loop, NamedTensors.from_dict(args)), stored, inputs)


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: Mapping[Tensor, Any],
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Mapping[Tensor, Any],
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> tuple[BatchSerialResult, BatchSerialResult]:
    """`batch_serialise` of a graph and its gradient graph, which sees what the first saw in a row.

    The forward inputs in `named_inputs_for_grad_graph` become named arguments of both. Whatever
    else the gradient reads goes through the buffer that holds it, or a new one, which is sharded if
    `store_buffers` gives the tensor a grouping.
    """
    info = gradient_graph.grad_graph_info
    if info.forward_graph is not forward_graph.graph:
        raise ValueError(
            f"'{gradient_graph.graph.name}' is not the gradient of '{forward_graph.graph.name}'."
        )
    paths = {t: path for path, t in named_inputs_for_grad_graph.to_dict().items()}
    named, saved = gradient_graph.copy(), {}
    for t, connection in zip(gradient_graph.graph.inputs, info.expected_inputs, strict=False):
        source = connection.fwd_tensor
        if connection.connection_type is ExpectedConnectionType.FwdGrad:
            if t not in load_handles:
                raise ValueError(f"The gradient of '{source.name}', {t}, needs a load handle.")
        elif source not in paths:
            saved[t] = source
        elif named.args.to_dict().get(paths[source]) is not t:
            named.args._add(paths[source], t)

    stores = {**dict.fromkeys(saved.values()), **store_buffers}
    forward = batch_serialise(
        forward_graph, steps, load_handles, store_streams, stores, seed_input, rows, io_mode
    )
    loads = {**load_handles, **{t: forward.stored_buffers[source] for t, source in saved.items()}}
    gradient = batch_serialise(
        named, steps, loads, store_streams, store_buffers, None, rows, io_mode
    )
    gradient.graph.grad_graph_info = info
    return forward, gradient


def _own(
    name: str, given: Mapping[Tensor, Any], graph: Graph, allowed: tuple[Tensor, ...]
) -> dict[Tensor, Any]:
    own = {t: value for t, value in given.items() if t in graph}
    if inner := [t for t in own if t not in allowed]:
        raise ValueError(
            f"{name} holds {inner[0]}, which does not cross the graph's boundary there."
        )
    return own


def _destination(t: Tensor, place: Any, steps: int, rows: int) -> RemoteHandle:
    if place is None or isinstance(place, ReplicaGrouping):
        return RemoteHandle(batch_serial_buffer(t, steps, rows, place), 0, place)
    return as_handle(place)
