"""A program that makes one all-reduce, on the number of replicas in its argument."""

import sys

import numpy as np

import replicasim as rs
from replicasim import ops

replicas = int(sys.argv[1])
ir = rs.Ir(replication=replicas)
with ir.main_graph:
    parts, total = rs.h2d_stream((3,), rs.float32), rs.d2h_stream((3,), rs.float32)
    ops.host_store(total, ops.collectives.replicated_all_reduce(ops.host_load(parts)))

with rs.Session(ir) as session:
    ranks = np.arange(replicas, dtype=np.float32)
    outputs = session.run({parts: np.repeat(ranks[:, None], 3, axis=1)})
assert (outputs[total] == sum(range(replicas))).all()
