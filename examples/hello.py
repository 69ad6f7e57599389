import numpy as np

import replicasim as rs
from replicasim import ops

ir = rs.Ir(replication=rs.available_replicas(default=4))
with ir.main_graph:
    w = rs.variable(np.zeros(3), name="w")
    samples = rs.h2d_stream((3,), rs.float32, name="samples")
    gradient = w - ops.host_load(samples)  # differs from replica to replica
    gradient = ops.collectives.replicated_all_reduce(gradient, "mean")  # one MPI call
    ops.scaled_add_(w, gradient, b=-0.1)

with rs.Session(ir) as session:
    for _ in range(200):
        noise = np.random.normal(0, 0.01, (ir.replication_factor, 3)).squeeze()
        session.run({samples: noise + np.array([1, 2, 3])})
print(session.get_tensor_data(w).round(1))  # [1. 2. 3.]
