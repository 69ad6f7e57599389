"""Tiny models, and three steps of training."""

from dataclasses import replace
from functools import cache

import numpy as np

import replicasim as rs
from replicasim import models

SEQ, BATCH = 8, 8
_SIZES = {"layers": 4, "hidden": 16, "heads": 4, "positions": SEQ}
CONFIGS = {
    # No count of replicas divides the vocabulary.
    "gpt": models.Config(family="gpt", vocab=29, **_SIZES),
    "llama": models.Config(family="llama", vocab=32, kv_heads=2, ffn=24, **_SIZES),
    "experts": models.Config(family="llama", vocab=32, kv_heads=2, ffn=8, experts=4, **_SIZES),
}
CONFIGS["dropout"] = replace(
    CONFIGS["gpt"], dropout=0.1, embedding_dropout=0.2, attention_dropout=0.3
)
# With the usual epsilon, Adam turns a gradient that is all rounding noise into a full step.
OPTIMIZER = models.AdamW(learning_rate=1e-2, epsilon=1e-4, weight_decay=0.1, clip=0.5)
BATCHES = np.random.default_rng(0).integers(29, size=(3, BATCH, SEQ + 1))


def tiny(name):
    return models.Model.random(CONFIGS[name], std=0.2)


def training(model, **plan):
    return models.Training(model, models.Plan(**{"global_batch": BATCH} | plan), SEQ, OPTIMIZER)


def trained(model, batches=BATCHES, **plan):
    """A row of loss and gradient norm for each batch, and the model after them. It checks clean."""
    run = training(model, **plan)
    assert [str(finding) for finding in rs.check(run.ir, options=run.options)] == []
    with run:
        figures = np.array([run.step(batch) for batch in batches])
    return figures, run.model()


@cache
def on_one_replica(name, attention="flash"):
    return trained(tiny(name), micro_batch=BATCH, attention=attention)


def assert_same_training(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found[0], expected[0], rtol=0, atol=tolerance)
    assert found[1].weights.keys() == expected[1].weights.keys()
    for name, weight in expected[1].weights.items():
        np.testing.assert_allclose(
            found[1].weights[name], weight, rtol=0, atol=tolerance, err_msg=name
        )
