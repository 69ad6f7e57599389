"""The wide job trained with Adam, whose weights and moments are either whole or sharded."""

import numpy as np

import replicasim as rs
from benchmarks.jobs.job import Training
from benchmarks.jobs.wide import JOB
from replicasim import ops
from replicasim.ops import collectives, var_updates

LEARNING_RATE, BETA1, BETA2 = 1e-3, 0.9, 0.999


def build(replicas: int, sharded: bool) -> Training:
    def state(data):
        return rs.replica_sharded_variable(data)[1] if sharded else rs.variable(data)

    def mean_of(gradient):
        if not sharded:
            return collectives.replicated_all_reduce(gradient, "mean")
        return collectives.replicated_reduce_scatter(
            gradient, "mean", configure_output_for_replicated_tensor_sharding=True
        )

    ir = rs.Ir(replication=replicas)
    with ir.main_graph:
        inputs = rs.h2d_stream((JOB.batch, JOB.widths[0]), rs.float32, name="inputs")
        labels = rs.h2d_stream((JOB.batch,), rs.int32, name="labels")
        losses = rs.d2h_stream((), rs.float32, name="losses")

        kept = [state(weight) for weight in JOB.initial_weights()]
        weights = [collectives.replicated_all_gather(t) for t in kept] if sharded else kept
        batch = ops.host_load(inputs), ops.host_load(labels)
        loss, gradients = JOB.loss_and_gradients(*batch, weights)
        ops.host_store(losses, loss)
        for weight, gradient in zip(kept, gradients, strict=True):
            first, second = (state(np.zeros(gradient.shape, np.float32)) for _ in range(2))
            mean = mean_of(gradient)
            first = var_updates.accumulate_moving_average_(first, mean, BETA1)
            second = var_updates.accumulate_moving_average_square_(second, mean, BETA2)
            change = var_updates.adam_updater(
                first, second, time_step=rs.variable(0.0), beta1=BETA1, beta2=BETA2
            )
            ops.scaled_add_(weight, change, b=-LEARNING_RATE)
    return Training(ir, inputs, labels, losses)
