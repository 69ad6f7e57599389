"""Programs to report on, and their pages."""

import json
import re

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim._cost.machine import DEFAULT
from replicasim._reports.page import render
from tests.harness import store

MARKUP = "</script><b>x"
SMALL_TILES = rs.Options(target=rs.Target(tiles=12, tile_memory=1024))


def load(shape, name=None):
    return ops.host_load(rs.h2d_stream(shape, rs.float32), name)


def page_of(ir, options=None, title="model.py", tensor=None):
    return render(title, rs.__version__, rs.compile(ir, options), DEFAULT, tensor)


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])


def varied(replicas=8):
    """Two calls that merge and one that cannot, shards, a fault, and an IPU that is overfull."""
    ir = rs.Ir(replicas)
    pairs = ir.replica_grouping(stride=2, group_size=2)
    with ir.main_graph:
        _, shard = rs.replica_sharded_variable(np.zeros((50, 41)), name="weight")
        store(load((2, 50)) @ ops.collectives.replicated_all_gather(shard))
        first, second = load((4,), "first"), load((6,), "second")
        store(ops.collectives.replicated_all_reduce(first))
        store(ops.collectives.replicated_all_reduce(second))
        store(ops.collectives.replicated_all_reduce(load((5,), "third"), group=pairs))
        drifting = rs.variable(np.zeros(3), name=MARKUP)
        drifting += load((3,))
        with rs.ipu(1):
            store(load((400, 300), "large"))
    return ir


def chain(steps):
    ir = rs.Ir(2)
    with ir.main_graph:
        x = load((4,))
        for _ in range(steps - 2):
            x = -x
        store(x)
    return ir


def spiked(steps, spikes):
    """A long chain, with a wide tensor alive for a moment after each of these counts of steps."""
    ir = rs.Ir(2)
    with ir.main_graph:
        x = load((4,))
        for step in range(steps):
            if step in spikes:
                size = 10**6 // (1 + spikes.index(step))
                x = ops.sum(x * ops.init((size, 1), rs.float32, init_type="zero"), axis=0)
            x = -x
        store(x)
    return ir


def look_alikes():
    """Names that differ only in the middle, and groupings that differ only at the end."""
    ir = rs.Ir(64)
    with ir.main_graph:
        rs.replica_sharded_variable(np.zeros((768, 3072), np.float32), name="wide")
        store(load((2, 3, 40, 500), "deep"))
        for layer in (10, 11, 12):
            x = load(
                (4,), f"gradient.of.transformer.encoder.layers.{layer}.attention.output.weight"
            )
            store(ops.collectives.replicated_all_reduce(x, "mean"))
        groups = [ir.replica_grouping(stride=2, group_size=size) for size in (16, 32)]
        for end in ([0, 1, 1, 0], [1, 0, 0, 1]):
            groups.append(ir.replica_grouping_from_assignments([0, 1] * 30 + end))
        for group in groups:
            store(ops.collectives.replicated_reduce_scatter(load((64,)), "mean", group=group))
    return ir
