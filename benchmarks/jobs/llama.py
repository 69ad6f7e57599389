"""The built-in Llama, as small as the transformer job, with AdamW and clipping.

The master weights, the summed gradients and the loss are float32. The rest is in the job's dtype.

replicasim run -n 4 --profile benchmarks/jobs/llama.py llama-bfloat16
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle

import numpy as np

import replicasim as rs
from benchmarks.jobs.job import BATCHES
from benchmarks.jobs.transformer import BATCH, HEADS, LAYERS, SEQUENCE, VOCABULARY, WIDTH, text
from benchmarks.turns import Step
from replicasim import models

DTYPES = {"llama-float32": "fp32", "llama-bfloat16": "bf16"}
CONFIG = models.Config(
    family="llama",
    layers=LAYERS,
    hidden=WIDTH,
    heads=HEADS,
    kv_heads=HEADS // 2,
    ffn=3 * WIDTH,
    vocab=VOCABULARY,
)
MODEL, OPTIMIZER = models.Model.random(CONFIG), models.AdamW()


def batches(replica: int) -> list[np.ndarray]:
    rng = np.random.default_rng([1, replica])
    return [text(rng) for _ in range(BATCHES)]


@contextmanager
def stepping(name: str, replicas: int) -> Iterator[Step]:
    plan = models.Plan(
        global_batch=BATCH * replicas, micro_batch=BATCH, dp=replicas, dtype=DTYPES[name]
    )
    steps = zip(*map(batches, range(replicas)), strict=True)
    tokens = cycle([np.concatenate(step) for step in steps])
    with models.Training(MODEL, plan, SEQUENCE, OPTIMIZER) as training:
        yield lambda: training.step(next(tokens))[0]


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in DTYPES:
        sys.exit(f"Name one of these jobs: {', '.join(DTYPES)}.")
    with stepping(sys.argv[1], rs.available_replicas()) as step:
        losses = [step() for _ in range(BATCHES)]
    print(f"Loss after {BATCHES} steps: {losses[-1]:.4f}")
