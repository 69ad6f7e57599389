"""What the digits examples in the style of `popxl_addons` share: the layers and the host's loop.

Each splits a batch into micro-batches in its own way, and ends with the weights of digits.py.
"""

import argparse
import math

import numpy as np
from digits import BATCH, initial_weights, predict
from digits_data import PIXELS, batches, load, report_accuracy

import replicasim as rs
from replicasim import addons, ops

MICRO_BATCHES = 8


class Dense(addons.Module):
    def __init__(self, weights, layer):
        super().__init__()
        self.start = weights[f"w{layer}"], weights[f"b{layer}"]
        self.is_first = layer == 0

    def build(self, x):
        w = self.add_variable_input("w", [self.start[0]], x.dtype)
        b = self.add_variable_input("b", [self.start[1]], x.dtype)
        return (x if self.is_first else ops.relu(x)) @ w + b


class Stack(addons.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = addons.Module.from_list(layers)

    def build(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def train(build, description):
    """Train with the program of `build`, which returns the variables: each layer's w and then b."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=0.2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    replicas = rs.available_replicas()
    rows = math.ceil(BATCH / (replicas * MICRO_BATCHES))
    weights = initial_weights(rng)

    ir = rs.Ir(replication=replicas)
    ir.num_host_transfers = MICRO_BATCHES
    with ir.main_graph:
        inputs = addons.InputStreams(
            images=((rows, PIXELS), rs.float32), labels=((rows,), rs.int32)
        )
        outputs = addons.OutputStreams(losses=((), rs.float32))
        layers = [Dense(weights, layer) for layer in range(len(weights) // 2)]
        variables = build(layers, inputs, outputs, args.learning_rate)

    shape = (MICRO_BATCHES, replicas, rows) if replicas > 1 else (MICRO_BATCHES, rows)
    with rs.Session(ir) as session:
        data, test = load()
        for x, y, show_loss in batches(data, replicas, MICRO_BATCHES * rows, args.epochs, rng):
            feed = {inputs.images: x.reshape(*shape, PIXELS), inputs.labels: y.reshape(shape)}
            show_loss(session.run(feed)[outputs.losses].mean())

    trained = list(session.get_tensors_data(variables).values())
    report_accuracy(predict(trained, test.images), test)
    return trained
