"""Small programs that each stress one part of a machine. None is a model's training step."""

import os
import socket
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

from replicasim import dtypes, ops
from replicasim._ir.ir import Ir
from replicasim._ir.node import apply
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.streams import d2h_stream, h2d_stream
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import variable
from replicasim._native.processor import instruction_set
from replicasim._program.options import Options
from replicasim._support.arrays import Array
from replicasim.ops import collectives
from replicasim.ops._needed import needed
from replicasim.session import Session

_MOST_CORES = 4096


class Probe(NamedTuple):
    name: str
    # Adds the ops to the main graph.
    build: Callable[[], object]
    options: Options = Options(merge=False, native_kernels=False)

    def ir(self, replicas: int) -> Ir:
        ir = Ir(replication=replicas)
        with ir.main_graph:
            self.build()
        return ir


class Whereabouts(Op):
    """A number for the rank's machine, then a flag for each core that the rank may use."""

    def infer(self) -> TensorSpec:
        return TensorSpec((1 + _MOST_CORES,), dtypes.uint32)

    def compute(self) -> Array:
        process = psutil.Process()
        has_affinity = hasattr(process, "cpu_affinity")
        cores = process.cpu_affinity() if has_affinity else range(os.cpu_count() or 1)
        flags = np.isin(np.arange(_MOST_CORES), cores)
        return np.array([zlib.crc32(socket.gethostname().encode()), *flags])


def first_node(replicas: int) -> tuple[int, int]:
    """How many of the replicas share the first one's machine, and how many cores they have."""
    ir = Ir(replication=replicas)
    with ir.main_graph:
        found = apply(Whereabouts())
        stream = d2h_stream(found.shape, found.dtype)
        ops.host_store(stream, found)
    with Session(ir) as session:
        rows = session.run()[stream].reshape(replicas, -1)
    local = rows[rows[:, 0] == rows[0, 0], 1:]
    return len(local), int(local.any(axis=0).sum())


def _data(*shape: int) -> Tensor:
    return variable(np.full(shape, 0.5, np.float32))


def _repeated(count: int, op: Callable[..., Tensor], *shapes: tuple[int, ...]) -> None:
    operands = [_data(*shape) for shape in shapes]
    for _ in range(count):
        needed(op(*operands))


def _probe(name: str, count: int, op: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Probe:
    label = " ".join([name, *("x".join(map(str, shape)) for shape in shapes)])
    return Probe(label, partial(_repeated, count, op, *shapes))


def _assorted(a: Tensor, b: Tensor) -> Tensor:
    return ops.sqrt(ops.abs(ops.scaled_add(-a * b, a / b, 0.5, 2.0) - b))


def _medley(
    count: int, rows: int, columns: int, exchange: Callable[[Tensor], Tensor] = lambda x: x
) -> None:
    """Many kinds of kernel in turn, each on data of its own, as programs have them."""
    for _ in range(count):
        a, b, vector = _data(rows, columns), _data(columns, columns), _data(columns)
        x = ops.tanh(ops.layer_norm(a, vector, vector) @ b) * vector
        x = ops.softmax(ops.maximum(x, ops.swish(a)), 1) - ops.mean(a, 0)
        x = ops.where(ops.greater(x, a), ops.exp(exchange(x)), ops.clip(a, 0, 1))
        needed(ops.sum(ops.concat([x, a]), 1))


def _between_kernels(op: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A collective whose input has just been written, and whose result is read."""
    return ops.abs(op(-x))


def _sweep(mebibytes: int) -> None:
    """Passes over more and more memory, which show the size of the cache."""
    arrays = [_data(2**17) for _ in range(2 * mebibytes)]
    for _ in range(max(1, 16 // mebibytes)):
        for a, b in zip(arrays[::2], arrays[1::2], strict=True):
            ops.add_(a, b)


def _transposed(x: Tensor) -> Tensor:
    return -ops.transpose_(x, (1, 0))


def _through_half(x: Tensor) -> Tensor:
    return ops.cast(ops.cast(x, dtypes.float16), dtypes.float32)


def compute_probes() -> Iterator[Probe]:
    for count, rows, columns in ((1, 6, 12), (12, 6, 12), (1, 24, 56), (12, 24, 56)):
        yield Probe(f"medley {count} of {rows}x{columns}", partial(_medley, count, rows, columns))
    yield _probe("passes", 50, _assorted, (32, 64), (32, 64))
    yield _probe("passes", 20, _assorted, (128, 256), (128, 256))
    yield _probe("rows", 60, ops.add, (2048, 16), (16,))
    yield _probe("rows", 60, ops.mul, (512, 96), (512, 1))
    yield _probe("exp", 30, ops.exp, (2**16,))
    yield _probe("transpose", 30, _transposed, (240, 200))
    yield _probe("float16", 10, _through_half, (2**16,))
    for mebibytes in (2, 6, 16, 48):
        yield Probe(f"sweep {mebibytes} MiB", partial(_sweep, mebibytes))
    for count, rows, inner, columns in (
        (300, 24, 40, 24),
        (60, 96, 96, 96),
        (20, 12, 640, 384),
        (20, 640, 12, 384),
        (10, 80, 384, 320),
        (2, 448, 448, 448),
    ):
        yield _probe("matmul", count, ops.matmul, (rows, inner), (inner, columns))
    if instruction_set():
        native = Options(merge=False, native_kernels=True)
        yield from (Probe(f"native {name}", build, native) for name, build, _ in _native_probes())


def _native_probes() -> Iterator[Probe]:
    for count, rows, columns in ((12, 6, 16), (12, 32, 64), (4, 256, 128)):
        yield Probe(f"medley {count} of {rows}x{columns}", partial(_medley, count, rows, columns))
    yield _probe("passes", 60, ops.add, (128, 256), (128, 256))
    yield _probe("gelu", 30, ops.gelu, (2**16,))
    yield _probe("softmax", 30, partial(ops.softmax, axis=1), (512, 128))
    yield _probe("float16", 30, _through_half, (2**16,))
    for mebibytes in (6, 48):
        yield Probe(f"sweep {mebibytes} MiB", partial(_sweep, mebibytes))
    for side in (192, 640) if multiplies_bfloat16() else ():
        yield Probe(f"bfloat16 matmul {side}", partial(_bfloat16_products, side))


def multiplies_bfloat16() -> bool:
    return instruction_set().multiplies_bfloat16


def _bfloat16_products(side: int) -> None:
    a, b = (variable(np.full((side, side), 0.5), dtypes.bfloat16) for _ in range(2))
    for _ in range(4):
        needed(a @ b)


def _transfers(streams: int, elements: int) -> None:
    for _ in range(streams):
        x = ops.host_load(h2d_stream((elements,), dtypes.float32))
        ops.host_store(d2h_stream((1,), dtypes.float32), x[:1])


def host_probes() -> Iterator[Probe]:
    yield _probe("run", 1, ops.negate, (1,))
    for streams, elements in ((1, 4), (6, 4), (1, 12_000), (1, 100_000)):
        yield Probe(f"streams {streams} of {elements}", partial(_transfers, streams, elements))


def collective_probes(replicas: int) -> Iterator[Probe]:
    kinds: dict[str, Any] = {
        "all-reduce": collectives.replicated_all_reduce,
        "reduce-scatter": collectives.replicated_reduce_scatter,
        "all-gather": collectives.replicated_all_gather,
    }
    # Amid other work, MPI's code is cold and the replicas arrive apart.
    for count, rows, columns in (
        (1, 24, 56),
        (1, 112, 80),
        (4, 24, 56),
        (4, 112, 80),
        (1, 720, 192),
    ):
        build = partial(_medley, count, rows, columns, collectives.replicated_all_reduce)
        yield Probe(f"medley {count} of {rows}x{columns}, reduced", build)
    for name, op in kinds.items():
        for count, elements in ((1, 64), (20, 64), (1, 12_000), (3, 100_000), (1, 1_500_000)):
            share = -(-elements // replicas) if name == "all-gather" else elements
            repeats = max(1, count * 4 // max(4, replicas))
            yield _probe(name, repeats, partial(_between_kernels, op), (share,))
