"""Train the digits classifier with Adam, each replica keeping only a shard of its state.

    mpirun -n 4 python -m replicasim run examples/digits_sharded.py

The weights and both of Adam's moments are sharded. A step gathers the weights, and scatters the
mean gradients so that each replica updates its own shards: two MPI calls, once they are merged.
"""

import argparse
import math

import numpy as np
from digits import BATCH, initial_weights, loss_and_gradients, predict
from digits_data import PIXELS, batches, load, report_accuracy

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives, var_updates

BETA1, BETA2 = 0.9, 0.999


def adam_step(name, shard, gradient, learning_rate):
    """Update this replica's shard of a weight, from its own gradient of the whole weight."""
    zeros = np.zeros(gradient.shape)
    _, first = rs.replica_sharded_variable(zeros, name=f"{name}_first_moment")
    _, second = rs.replica_sharded_variable(zeros, name=f"{name}_second_moment")
    step = rs.variable(0.0, name=f"{name}_step")

    mean = collectives.replicated_reduce_scatter(
        gradient, "mean", configure_output_for_replicated_tensor_sharding=True
    )
    first = var_updates.accumulate_moving_average_(first, mean, BETA1)
    second = var_updates.accumulate_moving_average_square_(second, mean, BETA2)
    change = var_updates.adam_updater(first, second, time_step=step, beta1=BETA1, beta2=BETA2)
    ops.scaled_add_(shard, change, b=-learning_rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=0.005)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    replicas = rs.available_replicas()
    share = math.ceil(BATCH / replicas)

    ir = rs.Ir(replication=replicas)
    with ir.main_graph:
        # The variable is the host's handle for a whole weight; ops work on its shard.
        shards = dict(
            rs.replica_sharded_variable(data, name=name)
            for name, data in initial_weights(rng).items()
        )
        images = rs.h2d_stream((share, PIXELS), rs.float32, name="images")
        labels = rs.h2d_stream((share,), rs.int32, name="labels")
        losses = rs.d2h_stream((), rs.float32, name="losses")

        weights = [collectives.replicated_all_gather(shard) for shard in shards.values()]
        loss, gradients = loss_and_gradients(ops.host_load(images), ops.host_load(labels), weights)
        ops.host_store(losses, loss)
        for (variable, shard), gradient in zip(shards.items(), gradients, strict=True):
            adam_step(variable.name, shard, gradient, args.learning_rate)

    with rs.Session(ir) as session:
        train, test = load()
        for x, y, show_loss in batches(train, replicas, share, args.epochs, rng):
            show_loss(session.run({images: x, labels: y})[losses].mean())

    trained = session.get_tensors_data(shards).values()
    report_accuracy(predict(trained, test.images), test)


if __name__ == "__main__":
    main()
