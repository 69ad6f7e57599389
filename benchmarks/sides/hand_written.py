"""A dense job in mpi4py and NumPy: one flat gradient buffer, and arrays allocated once."""

from contextlib import contextmanager
from itertools import cycle

import numpy as np
import psutil

# At the default thread level: only there does MPICH yield when cores are short.
from mpi4py import MPI
from threadpoolctl import threadpool_limits

from benchmarks.jobs.catalogue import JOBS
from benchmarks.jobs.dense import Dense
from benchmarks.turns import serve

WORLD = MPI.COMM_WORLD


class Trainer:
    def __init__(self, job: Dense) -> None:
        initial = job.initial_weights()
        self.weights = np.concatenate([weight.ravel() for weight in initial])
        self.gradients = np.empty_like(self.weights)
        self.layers = _by_layer(self.weights, initial)
        self.layer_gradients = _by_layer(self.gradients, initial)
        self.outputs = [np.empty((job.batch, width), np.float32) for width in job.widths[1:]]
        self.deltas = [np.empty_like(output) for output in self.outputs[:-1]]
        self.masks = [np.empty(delta.shape, bool) for delta in self.deltas]
        self.rows, self.column = np.arange(job.batch), np.empty((job.batch, 1), np.float32)
        self.rate = np.float32(job.learning_rate / (job.batch * WORLD.size))

    def step(self, x: np.ndarray, labels: np.ndarray) -> float:
        loss, delta = self._loss_and_delta(self._forward(x), labels)
        self._backward(x, delta)
        WORLD.Allreduce(MPI.IN_PLACE, self.gradients)
        self.gradients *= self.rate
        self.weights -= self.gradients
        return loss

    def _forward(self, x: np.ndarray) -> np.ndarray:
        for layer, ((w, b), out) in enumerate(zip(self.layers, self.outputs, strict=True)):
            if layer:
                np.maximum(x, 0, out=x)
            x = np.matmul(x, w, out=out)
            x += b
        return x

    def _loss_and_delta(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """Overwrites the logits with their gradient. `rate` holds the division by the batch."""
        logits -= logits.max(axis=1, keepdims=True, out=self.column)
        probabilities = np.exp(logits, out=logits)
        probabilities /= probabilities.sum(axis=1, keepdims=True, out=self.column)
        loss = -float(np.log(probabilities[self.rows, labels]).mean())
        probabilities[self.rows, labels] -= 1
        return loss, probabilities

    def _backward(self, x: np.ndarray, delta: np.ndarray) -> None:
        for layer in reversed(range(len(self.layers))):
            below = self.outputs[layer - 1] if layer else x
            d_w, d_b = self.layer_gradients[layer]
            np.matmul(below.T, delta, out=d_w)
            np.add.reduce(delta, axis=0, out=d_b)
            if layer:
                delta = np.matmul(delta, self.layers[layer][0].T, out=self.deltas[layer - 1])
                delta *= np.greater(below, 0, out=self.masks[layer - 1])


def _by_layer(flat: np.ndarray, weights: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    parts = np.split(flat, np.cumsum([weight.size for weight in weights[:-1]]))
    views = [part.reshape(weight.shape) for part, weight in zip(parts, weights, strict=True)]
    return list(zip(views[::2], views[1::2], strict=True))


@contextmanager
def training(case):
    name, replicas = case
    trainer, batches = Trainer(JOBS[name]), cycle(JOBS[name].batches(WORLD.rank))
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if psutil.LINUX else psutil.cpu_count()
    with threadpool_limits(max(1, cores // replicas)):
        yield lambda: trainer.step(*next(batches))


if __name__ == "__main__":
    serve(training)
