"""Bare collectives in replicasim, looped on the replicas so that one command starts many."""

from contextlib import contextmanager

import replicasim as rs
from benchmarks.jobs.bare import Bare
from benchmarks.turns import serve
from replicasim import ops

COLLECTIVES = {
    "all-reduce": ops.collectives.replicated_all_reduce,
    "reduce-scatter": ops.collectives.replicated_reduce_scatter,
    "all-gather": ops.collectives.replicated_all_gather,
}


@contextmanager
def looping(case: Bare):
    def exchange(operands: list[rs.TensorByRef]) -> None:
        # The compiler keeps a collective even if nothing reads its result.
        for operand in operands:
            COLLECTIVES[case.kind](operand)

    ir = rs.Ir(replication=case.replicas)
    with ir.main_graph:
        operands = [rs.variable(case.operand()) for _ in range(case.tensors)]
        ops.repeat(ir.create_graph(exchange, operands), case.repeats - 1, *operands)
        results = [COLLECTIVES[case.kind](operand) for operand in operands]
        last = rs.d2h_stream((1,), rs.float32)
        ops.host_store(last, results[-1][-1:])
    with rs.Session(ir, weights_to_host_on_exit=False) as session:
        yield lambda: session.run()[last].mean()


if __name__ == "__main__":
    serve(looping)
