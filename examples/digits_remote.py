"""Train the digits classifier with its weights in remote buffers, sharded over the replicas.

    replicasim run -n 4 examples/digits_remote.py

A step loads the shards and gathers them. Each replica then updates and stores only its own.
"""

import math

from digits_accumulated import mean_gradients
from digits_addons import Stack, train

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import NamedTensors, rts
from replicasim.addons.named_replica_grouping import NamedReplicaGrouping


def shard_groups(factories):
    """For each weight, the largest groups of replicas among which it divides evenly."""
    ir = rs.gir()
    sizes = factories.map(lambda f: math.gcd(math.prod(f.shape), ir.replication_factor)).to_dict()
    groups = {path: ir.replica_grouping(group_size=size) for path, size in sizes.items()}
    return NamedReplicaGrouping.from_dict(groups)


def build(layers, inputs, outputs, learning_rate):
    factories, forward = Stack(layers).create_graph(inputs.images.spec)
    groups = shard_groups(factories)
    shard_counts = groups.map(lambda group: group.group_size).to_dict()
    buffers = addons.named_variable_buffers(factories, shard_over_dict=shard_counts)
    variables = factories.init_remote(buffers)

    load, paths = addons.load_remote_graph(buffers)
    shards = NamedTensors.pack(paths, load.call(0))
    gather, paths = rts.all_gather_replica_sharded_graph(shards, replica_groups=groups)
    weights = NamedTensors.pack(paths, gather.bind(shards).call())

    gradients = mean_gradients(forward, weights, inputs, outputs)
    reduce, paths = rts.reduce_replica_sharded_graph(gradients, "mean", shard_groups=groups)
    for path, mean in zip(paths, reduce.bind(gradients).call(), strict=True):
        ops.scaled_add_(shards[path], mean, b=-learning_rate)
    addons.store_remote_graph(buffers).bind(shards).call(0)
    return [variables[path] for path in factories.keys_flat()]


if __name__ == "__main__":
    trained = train(build, __doc__)
