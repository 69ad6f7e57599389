"""Small pieces of programs to check."""

import linecache

import numpy as np

import replicasim as rs
from replicasim import ops


def built(build, replicas=4):
    ir = rs.Ir(replicas)
    with ir.main_graph:
        build()
    return ir


def findings(build, replicas=4, **how):
    return rs.check(built(build, replicas), **how)


def summary(build, replicas=4, **how):
    return [(finding.code, finding.tensor) for finding in findings(build, replicas, **how)]


def line_of(finding):
    return linecache.getline(finding.file, finding.line).strip()


def load(name="images", shape=(4,), dtype=rs.float32, within=None):
    return ops.host_load(rs.h2d_stream(shape, dtype, name, equal_within=within), name + "_in")


def weight(name="w", shape=(4,), **how):
    return rs.variable(np.ones(shape, np.float32), name=name, **how)


def pairs():
    return rs.gir().replica_grouping(group_size=2)


def alternate():
    return rs.gir().replica_grouping(stride=2)


def graph_of(function, *inputs):
    return rs.gir().create_graph(function, *inputs)


def codes(build, replicas=4):
    return [finding.code for finding in findings(build, replicas)]


def everyone():
    return rs.gir().replica_grouping()


def piece(name, shape, holders):
    """A variable of which each of the groups `holders` has another piece."""
    return weight(name, (holders.num_groups, *shape), replica_grouping=holders)


def gradients(loss, weights, *data):
    graph = graph_of(loss, *weights, *data)
    backward = rs.transforms.autodiff(graph, grads_required=graph.inputs[: len(weights)])
    call = ops.call_with_info(graph, *weights, *data)
    return ops.call(backward.graph, rs.constant(1.0), inputs_dict=backward.inputs_dict(call))


def descend(w, gradient, rate=0.1):
    ops.scaled_add_(w, gradient, b=-rate)
