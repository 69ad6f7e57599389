"""Compiling small programs, to look at their steps."""

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim._program.program import walk


def compiled(build, replicas=4, **options):
    """The program of what `build` adds to a main graph."""
    ir = rs.Ir(replicas)
    with ir.main_graph:
        build()
    return compile_ir(ir, rs.Options(**options)).program


def load(name="x", shape=(4,), dtype=rs.float32):
    return ops.host_load(rs.h2d_stream(shape, dtype), name)


def weight(name="w", shape=(4,)):
    return rs.variable(np.ones(shape, np.float32), name=name)


def labels(program):
    return [step.op.label for step in walk(program.run)]


def exchanges(program):
    """For each step that calls MPI, the names of its inputs."""
    return [[view.name for view in step.inputs] for step in walk(program.run) if step.grouping]
