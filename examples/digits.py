"""Train a classifier of handwritten digits, data parallel over any number of replicas.

    mpirun -n 4 python -m replicasim run examples/digits.py

Each replica takes a share of the batch. The program all-reduces each gradient by itself, and the
compiler merges them into one MPI call a step.
"""

import argparse
import math
from itertools import pairwise

import numpy as np
from digits_data import CLASSES, PIXELS, batches, load, report_accuracy

import replicasim as rs
from replicasim import ops

WIDTHS = (PIXELS, 128, 64, CLASSES)
BATCH = 64


def initial_weights(rng):
    weights = {}
    for layer, (fan_in, fan_out) in enumerate(pairwise(WIDTHS)):
        weights[f"w{layer}"] = rng.normal(0, math.sqrt(2 / fan_in), (fan_in, fan_out))
        weights[f"b{layer}"] = np.zeros(fan_out)
    return weights


def network(x, *weights):
    for layer, (w, b) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = (ops.relu(x) if layer else x) @ w + b
    return x


def loss_and_gradients(images, labels, weights):
    """This replica's loss on its own images, and the gradient of each weight."""
    forward = rs.gir().create_graph(network, images, *weights)
    backward = rs.transforms.autodiff(forward, grads_required=forward.inputs[1:])
    call = ops.call_with_info(forward, images, *weights)
    loss, d_logits = ops.nll_loss_with_softmax_grad(ops.softmax(call.outputs[0], axis=-1), labels)
    return loss, ops.call(backward.graph, d_logits, inputs_dict=backward.inputs_dict(call))


def predict(weights, images):
    """The classes that trained weights give the images, from a program of one replica."""
    ir = rs.Ir()
    with ir.main_graph:
        logits = network(rs.constant(images), *map(rs.constant, weights))
        classes = rs.d2h_stream((len(images),), rs.int32)
        ops.host_store(classes, ops.argmax(logits, dim=1))
    with rs.Session(ir) as session:
        return session.run()[classes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=0.2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    replicas = rs.available_replicas()
    share = math.ceil(BATCH / replicas)

    ir = rs.Ir(replication=replicas)
    with ir.main_graph:
        weights = [rs.variable(data, name=name) for name, data in initial_weights(rng).items()]
        images = rs.h2d_stream((share, PIXELS), rs.float32, name="images")
        labels = rs.h2d_stream((share,), rs.int32, name="labels")
        losses = rs.d2h_stream((), rs.float32, name="losses")

        loss, gradients = loss_and_gradients(ops.host_load(images), ops.host_load(labels), weights)
        ops.host_store(losses, loss)
        for weight, gradient in zip(weights, gradients, strict=True):
            mean = ops.collectives.replicated_all_reduce(gradient, "mean")
            ops.scaled_add_(weight, mean, b=-args.learning_rate)

    with rs.Session(ir) as session:
        train, test = load()
        for x, y, show_loss in batches(train, replicas, share, args.epochs, rng):
            show_loss(session.run({images: x, labels: y})[losses].mean())

    trained = session.get_tensors_data(weights).values()
    report_accuracy(predict(trained, test.images), test)


if __name__ == "__main__":
    main()
