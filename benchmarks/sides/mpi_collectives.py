"""Bare collectives in mpi4py."""

from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

from benchmarks.jobs.bare import Bare
from benchmarks.turns import serve

WORLD = MPI.COMM_WORLD


@contextmanager
def looping(case: Bare):
    operand = case.operand()
    collective, length = {
        "all-reduce": (WORLD.Allreduce, operand.size),
        "reduce-scatter": (WORLD.Reduce_scatter_block, operand.size // WORLD.size),
        "all-gather": (WORLD.Allgather, operand.size * WORLD.size),
    }[case.kind]
    result = np.zeros(length, np.float32)

    def step():
        for _ in range(case.repeats * case.tensors):
            collective(operand, result)
        return result[-1]

    yield step


if __name__ == "__main__":
    serve(looping)
