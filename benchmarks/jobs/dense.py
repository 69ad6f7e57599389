"""A classifier of dense layers with ReLU between them."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from benchmarks.jobs.job import Job
from replicasim import ops


@dataclass(frozen=True)
class Dense(Job):
    # From the input's to the number of classes.
    widths: tuple[int, ...]
    batch: int
    learning_rate: float

    def initial_weights(self):
        """Each layer's matrix and then its bias."""
        rng = np.random.default_rng(0)
        weights = []
        for fan_in, fan_out in pairwise(self.widths):
            weights += [rng.normal(0, math.sqrt(2 / fan_in), (fan_in, fan_out)), np.zeros(fan_out)]
        return [weight.astype(np.float32) for weight in weights]

    def draw(self, rng):
        x = rng.standard_normal((self.batch, self.widths[0]), np.float32)
        # Labels that can be learnt, so that a wrong update shows in the loss.
        return x, x[:, : self.widths[-1]].argmax(axis=1).astype(np.int32)

    def network(self, x, *weights):
        for layer, (w, b) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
            x = (ops.relu(x) if layer else x) @ w + b
        return x
