"""Small programs that several test modules run."""

import replicasim as rs
from replicasim import ops
from tests.harness import store


def counter(data=0, replicas=1, **arguments):
    """An Ir that adds 1 to a variable and sends it out; the variable; and the stream."""
    ir = rs.Ir(replicas)
    with ir.main_graph:
        w = rs.variable(data, name="w", **arguments)
        w += 1
        return ir, w, store(w)


def echo(shape, dtype=rs.float32, transfers=1, replicas=1, repeats=None):
    """A session that sends back `repeats` transfers, by default all; and its two streams."""
    ir = rs.Ir(replicas)
    with ir.main_graph:
        source, sink = rs.h2d_stream(shape, dtype, "source"), rs.d2h_stream(shape, dtype, "sink")
        body = ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source)))
        ops.repeat(body, transfers if repeats is None else repeats)
    ir.num_host_transfers = transfers
    return rs.Session(ir, "ipu_model"), source, sink
