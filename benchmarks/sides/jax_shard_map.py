"""A job in JAX: a jitted `shard_map` over forced CPU devices, with the weights donated."""

from contextlib import contextmanager
from functools import partial
from itertools import cycle

import jax
import numpy as np
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.jobs.catalogue import JOBS
from benchmarks.jobs.transformer import BATCH, HEAD_WIDTH, HEADS, SEQUENCE, WIDTH, in_pairs
from benchmarks.turns import serve

AXIS = "replicas"
WHOLE, SPLIT = PartitionSpec(), PartitionSpec(AXIS)


def dense(x, w, b):
    return x @ w + b


def norm(x, w, b):
    return jax.nn.standardize(x, epsilon=1e-5) * w + b


def classifier(x, weights):
    for layer, pair in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = dense(jax.nn.relu(x) if layer else x, *pair)
    return x


def attention(qkv):
    q, k, v = jnp.unstack(qkv.reshape(BATCH, SEQUENCE, 3, HEADS, HEAD_WIDTH), axis=2)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(-1, WIDTH)


def transformer(tokens, weights):
    (table, positions), blocks, last_norm, output = in_pairs(weights)
    x = (table[tokens] + positions).reshape(-1, WIDTH)
    for norm1, qkv, mix, norm2, up, down in blocks:
        x = x + dense(attention(dense(norm(x, *norm1), *qkv)), *mix)
        x = x + dense(jax.nn.gelu(dense(norm(x, *norm2), *up)), *down)
    return dense(norm(x, *last_norm), *output)


def update(network, learning_rate, weights, x, labels):
    """One device's part of a step. Its batch keeps a first axis of length 1."""

    def loss_of(weights):
        log_probabilities = jax.nn.log_softmax(network(x[0], weights))
        return -jnp.take_along_axis(log_probabilities, labels[0, :, None], axis=1).mean()

    loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_of)(weights), AXIS)
    return [w - learning_rate * g for w, g in zip(weights, gradients, strict=True)], loss


@contextmanager
def training(case):
    name, replicas = case
    job = JOBS[name]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", replicas)
    mesh = Mesh(np.array(jax.devices()), (AXIS,))
    on_each_device = jax.shard_map(
        partial(update, transformer if name == "transformer" else classifier, job.learning_rate),
        mesh=mesh,
        in_specs=(WHOLE, SPLIT, SPLIT),
        out_specs=WHOLE,
        # Otherwise differentiation adds a sum of its own for each weight.
        check_vma=False,
    )
    compiled = jax.jit(on_each_device, donate_argnums=0)
    weights = jax.device_put(job.initial_weights(), NamedSharding(mesh, WHOLE))
    # Already on their devices, as each rank of the other peers holds its own batches.
    batches = cycle(jax.device_put(job.stacked_batches(replicas), NamedSharding(mesh, SPLIT)))

    def step():
        nonlocal weights
        weights, loss = compiled(weights, *next(batches))
        return float(loss)

    yield step


if __name__ == "__main__":
    serve(training)
