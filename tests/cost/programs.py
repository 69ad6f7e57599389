"""Programs whose timelines can be worked out by hand, and a machine with round figures."""

from contextlib import contextmanager

import msgspec
import numpy as np

import replicasim as rs
from replicasim import models, ops
from replicasim._cost.machine import load

# Only products and the bytes on the wire take time.
IDEAL = msgspec.structs.replace(
    load("a100-80gb"),
    fp32_flops=1e12,
    half_flops=1e12,
    measured_bf16_flops=1e12,
    matmul_efficiency=1,
    attention_efficiency=1,
    multiprocessors=1,
    tile_overhead_terms=0,
    memory_bytes_per_s=1e30,
    host_bytes_per_s=1e30,
    launch_seconds=0,
    overlap_slowdown=0,
    allocator_overhead=0,
    runtime_bytes=0,
    devices_per_node=1024,
    intra_node_bytes_per_s=1e9,
    intra_node_efficiency=1,
    intra_node_hop_seconds=0,
    collective_launch_seconds=0,
)
SIDE = 256
MATRIX_BYTES = 4 * SIDE**2
PRODUCT = 2 * SIDE**3 / 1e12


def ideal(**changes):
    return msgspec.structs.replace(IDEAL, **changes)


def reducing_in(products):
    """The machine on which two replicas all-reduce a matrix in the time of so many products."""
    return ideal(intra_node_bytes_per_s=MATRIX_BYTES / (products * PRODUCT))


FREE_NETWORK = ideal(intra_node_bytes_per_s=1e30)


@contextmanager
def building(replicas=2):
    with (ir := rs.Ir(replication=replicas)).main_graph:
        yield ir


def compiled(ir):
    return rs.compile(ir, {"merge": False})


def matrix(name="w"):
    return rs.variable(np.zeros((SIDE, SIDE), np.float32), name=name)


def loaded(name="x", shape=(SIDE, SIDE)):
    return ops.host_load(rs.h2d_stream(shape, rs.float32, name))


def store(t, name):
    ops.host_store(rs.d2h_stream(t.shape, t.dtype, name), t)


def repeat(count, body, *tensors):
    """Run `body` on these tensors, by reference."""
    with rs.gir().create_empty_graph("body") as graph:
        body(*(rs.graph_input(t.shape, t.dtype, t.name, by_ref=True) for t in tensors))
    ops.repeat(graph, count, *tensors)


def transformer(layers=4, hidden=256, vocab=8, seq=64, **plan):
    config = models.Config(family="llama", layers=layers, hidden=hidden, heads=4, vocab=vocab)
    training = models.Training(models.Model.random(config), models.Plan(**plan), seq)
    return rs.compile(training.ir, training.options)
