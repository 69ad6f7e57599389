"""What all sides share of a training job, and its step as a replicasim program."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

import replicasim as rs
from replicasim import ops

# Batches are drawn beforehand and then cycled through, so that drawing them is not timed.
BATCHES = 64


class Training(NamedTuple):
    """One SGD step. Each replica gives the loss on its own batch."""

    ir: rs.Ir
    inputs: rs.HostToDeviceStream
    labels: rs.HostToDeviceStream
    losses: rs.DeviceToHostStream


class Job(ABC):
    learning_rate: float

    @abstractmethod
    def initial_weights(self) -> list[np.ndarray]:
        """The same float32 arrays on every call."""

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One replica's inputs, and a label for each row of the logits."""

    @abstractmethod
    def network(self, x: rs.Tensor, *weights: rs.Tensor) -> rs.Tensor:
        """The logits, as a matrix."""

    def batches(self, replica: int) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng([1, replica])
        return [self.draw(rng) for _ in range(BATCHES)]

    def stacked_batches(self, replicas: int) -> list[tuple[np.ndarray, ...]]:
        """Every replica's batches, along a first axis."""
        steps = zip(*map(self.batches, range(replicas)), strict=True)
        return [tuple(map(np.stack, zip(*step, strict=True))) for step in steps]

    def build(self, replicas: int) -> Training:
        x, y = self.draw(np.random.default_rng(0))
        ir = rs.Ir(replication=replicas)
        with ir.main_graph:
            weights = [rs.variable(w, name=f"w{i}") for i, w in enumerate(self.initial_weights())]
            inputs = rs.h2d_stream(x.shape, rs.dtype.as_dtype(x), name="inputs")
            labels = rs.h2d_stream(y.shape, rs.int32, name="labels")
            losses = rs.d2h_stream((), rs.float32, name="losses")

            batch = ops.host_load(inputs), ops.host_load(labels)
            loss, gradients = self.loss_and_gradients(*batch, weights)
            ops.host_store(losses, loss)
            for weight, gradient in zip(weights, gradients, strict=True):
                mean = ops.collectives.replicated_all_reduce(gradient, "mean")
                ops.scaled_add_(weight, mean, b=-self.learning_rate)
        return Training(ir, inputs, labels, losses)

    def loss_and_gradients(
        self, x: rs.Tensor, labels: rs.Tensor, weights: list[rs.Tensor]
    ) -> tuple[rs.Tensor, tuple[rs.Tensor, ...]]:
        forward = rs.gir().create_graph(self.network, x, *weights)
        backward = rs.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        call = ops.call_with_info(forward, x, *weights)
        probabilities = ops.softmax(call.outputs[0], axis=-1)
        loss, d_logits = ops.nll_loss_with_softmax_grad(probabilities, labels)
        return loss, ops.call(backward.graph, d_logits, inputs_dict=backward.inputs_dict(call))

    def train(self) -> None:
        """Go through the batches once, on the replicas that this script was given."""
        replicas = rs.available_replicas()
        ir, inputs, labels, losses = self.build(replicas)
        with rs.Session(ir) as session:
            for x, y in self.stacked_batches(replicas) if replicas > 1 else self.batches(0):
                loss = session.run({inputs: x, labels: y})[losses].mean()
        print(f"Loss after {BATCHES} steps on {replicas} replicas: {loss:.4f}")
