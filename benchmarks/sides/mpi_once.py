"""A bare mpi4py script that makes one all-reduce."""

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
total = np.empty(3, np.float32)
world.Allreduce(np.full(3, world.rank, np.float32), total)
assert (total == sum(range(world.size))).all()
