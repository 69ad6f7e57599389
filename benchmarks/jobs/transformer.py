"""A small causal, pre-norm transformer that predicts the next token.

replicasim schedule -n 4 benchmarks/jobs/transformer.py
"""

import math

import numpy as np

import replicasim as rs
from benchmarks.jobs.job import Job
from replicasim import ops

LAYERS, WIDTH, HEADS, SEQUENCE, BATCH, VOCABULARY = 2, 128, 4, 64, 8, 256
HEAD_WIDTH = WIDTH // HEADS


def in_pairs(weights):
    """The embeddings of tokens and positions, the blocks, the last norm and the output layer.

    A block is a norm, attention's two dense layers, a norm, and the MLP's two dense layers.
    Each norm and dense layer is a pair of a weight and a bias.
    """
    embeddings, *inner, norm, output = zip(weights[::2], weights[1::2], strict=True)
    return embeddings, [inner[start : start + 6] for start in range(0, len(inner), 6)], norm, output


def text(rng):
    """One replica's sequences. Each token is a little above the last, which can be learnt."""
    strides = rng.integers(1, 4, (BATCH, SEQUENCE + 1))
    return (rng.integers(VOCABULARY, size=(BATCH, 1)) + strides.cumsum(axis=1)) % VOCABULARY


class Transformer(Job):
    learning_rate = 0.05

    def initial_weights(self):
        rng = np.random.default_rng(0)

        def dense(fan_in, fan_out):
            return [rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), np.zeros(fan_out)]

        norm = [np.ones(WIDTH), np.zeros(WIDTH)]
        weights = [rng.normal(0, 1, (rows, WIDTH)) for rows in (VOCABULARY, SEQUENCE)]
        for _ in range(LAYERS):
            weights += norm + dense(WIDTH, 3 * WIDTH) + dense(WIDTH, WIDTH)
            weights += norm + dense(WIDTH, 4 * WIDTH) + dense(4 * WIDTH, WIDTH)
        return [weight.astype(np.float32) for weight in weights + norm + dense(WIDTH, VOCABULARY)]

    def draw(self, rng):
        tokens = text(rng)
        return tokens[:, :-1].astype(np.int32), tokens[:, 1:].astype(np.int32).ravel()

    def network(self, tokens, *weights):
        (table, positions), blocks, last_norm, output = in_pairs(weights)
        x = (ops.gather(table, tokens) + positions).reshape((-1, WIDTH))
        for norm1, qkv, mix, norm2, up, down in blocks:
            x = x + _dense(_attention(_dense(ops.layer_norm(x, *norm1), *qkv)), *mix)
            x = x + _dense(ops.gelu(_dense(ops.layer_norm(x, *norm2), *up)), *down)
        return _dense(ops.layer_norm(x, *last_norm), *output)


def _dense(x, w, b):
    return x @ w + b


def _attention(qkv):
    q, k, v = (
        part.reshape((BATCH, SEQUENCE, HEADS, HEAD_WIDTH)).transpose((0, 2, 1, 3))
        for part in ops.split(qkv, 3, axis=1)
    )
    future = rs.constant(np.triu(np.full((SEQUENCE, SEQUENCE), -1e9, np.float32), 1))
    scores = q @ k.transpose((0, 1, 3, 2)) * (1 / math.sqrt(HEAD_WIDTH)) + future
    return (ops.softmax(scores, axis=-1) @ v).transpose((0, 2, 1, 3)).reshape((-1, WIDTH))


JOB = Transformer()

if __name__ == "__main__":
    JOB.train()
