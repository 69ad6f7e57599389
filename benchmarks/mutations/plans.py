"""The plans that are mutated, and a numerical test of whether a mutation changes the results."""

from dataclasses import replace

import numpy as np

from benchmarks.mutations.mutate import mutations
from replicasim import models

SEQ, BATCH, STEPS = 8, 8, 2
_SIZES = {"layers": 1, "hidden": 16, "heads": 4, "positions": SEQ, "vocab": 32}
_GPT = models.Config(family="gpt", **_SIZES)
_LLAMA = models.Config(family="llama", kv_heads=2, ffn=24, **_SIZES)
_DROPOUT = replace(_GPT, dropout=0.1, embedding_dropout=0.1, attention_dropout=0.1)

# Each takes four replicas.
PLANS = {
    "dp": (_LLAMA, {"dp": 4}),
    "tp-dp": (_DROPOUT, {"tp": 2, "dp": 2}),
    "tp-sp-zero1": (_LLAMA, {"tp": 2, "dp": 2, "sequence_parallel": True, "zero": 1}),
    "zero3": (_LLAMA, {"dp": 4, "zero": 3}),
    "cp-zero2": (_LLAMA, {"cp": 2, "dp": 2, "zero": 2}),
    "ep-dp": (replace(_LLAMA, experts=4, ffn=8), {"dp": 4, "ep": 2}),
    "pp-tp": (replace(_LLAMA, layers=2), {"pp": 2, "tp": 2}),
    "pp-dp": (replace(_LLAMA, layers=2, tied=True), {"pp": 2, "dp": 2}),
}
REPLICAS = 4
# With the usual epsilon, Adam turns a gradient that is all rounding noise into a full step.
_OPTIMIZER = models.AdamW(learning_rate=1e-2, epsilon=1e-4, clip=0.5)


def training(plan, mutation=None, dtype="fp32", replicas=REPLICAS):
    """A plan, with its mutation of this number if one is given. One replica has neither."""
    config, sizes = PLANS[plan]
    settings = {"global_batch": BATCH, "dtype": dtype} | (sizes if replicas > 1 else {})
    model = models.Model.random(config, std=0.2)
    run = models.Training(model, models.Plan(**settings), SEQ, _OPTIMIZER)
    if mutation is not None and replicas > 1:
        mutations(run.ir)[mutation].apply()
    return run


def listed(plan, dtype="fp32"):
    """A plan's mutations. They have the same numbers in every dtype."""
    return mutations(training(plan, dtype=dtype).ir)


def batches():
    return np.random.default_rng(0).integers(_SIZES["vocab"], size=(STEPS, BATCH, SEQ + 1))


def results(plan, mutation=None):
    """The losses, norms, weights and moments that training gives in float32, on real replicas."""
    with training(plan, mutation) as run:
        figures = np.array([run.step(batch) for batch in batches()])
    model = run.model()
    return {"losses": figures[:, 0], "norms": figures[:, 1], **model.weights, **model.moments}


def differ(found, expected):
    """Whether two `results` are further apart than rounding explains.

    It uses neither `check` nor `compare`, so it can judge both.
    """
    return not all(
        np.abs(found[name] - value).max() <= 1e-3 * np.abs(value).max() + 1e-7
        for name, value in expected.items()
    )
