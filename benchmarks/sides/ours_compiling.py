"""Compiling a long program. The case is its number of ops, of which a tenth are collectives."""

from contextlib import contextmanager

import numpy as np

import replicasim as rs
from benchmarks.turns import serve
from replicasim import ops


def long_program(op_count: int) -> rs.Ir:
    ir = rs.Ir(replication=4)
    with ir.main_graph:
        x = rs.variable(np.ones((8, 8), np.float32))
        # Ten ops a layer. All feed a variable, so none can be dropped, and the collectives merge.
        for _ in range(op_count // 10):
            w = rs.variable(np.eye(8, dtype=np.float32))
            hidden = ops.relu(x @ w + x)
            gate = ops.tanh(hidden)
            gradient = x.T @ (gate * hidden - x)
            ops.scaled_add_(w, ops.collectives.replicated_all_reduce(gradient, "mean"), b=-0.1)
            x = gate
    return ir


@contextmanager
def compiling(op_count: int):
    ir = long_program(op_count)
    # Making a session compiles. It starts no replica until it is entered.
    yield lambda: rs.Session(ir).ir.replication_factor


if __name__ == "__main__":
    serve(compiling)
