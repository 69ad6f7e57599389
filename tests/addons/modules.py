"""Small modules and helpers that the tests of the addons share."""

from functools import partial

import numpy as np

import replicasim as rs
from replicasim import addons

SPEC = rs.TensorSpec((2, 3), rs.float32)
X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4 - 0.5
W = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
B = np.array([0.1, -0.2, 0.3], np.float32)
close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def names(tensors):
    return [t.name for t in tensors]


class Dense(addons.Module):
    def build(self, x):
        w = self.add_variable_input("w", lambda: W)
        return rs.ops.tanh(x @ w + self.add_variable_input("b", lambda: B))


def dense(x, w=W):
    return np.tanh(x @ w + B)


def dense_gradients(x, dy, w=W):
    """Those of x, w and b."""
    dz = dy * (1 - dense(x, w) ** 2)
    return dz @ w.T, x.T @ dz, dz.sum(0)
