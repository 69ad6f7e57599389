"""Every plan trains as one replica does, on real ranks, and checks clean."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replicasim import models
from tests.models.support import (
    BATCH,
    BATCHES,
    CONFIGS,
    SEQ,
    assert_same_training,
    on_one_replica,
    tiny,
    trained,
)

ALONE = [
    ("llama", {"micro_batch": 2}),
    ("dropout", {"recompute": "full"}),
    ("llama", {"recompute": "selective"}),
    ("dropout", {"recompute": "selective", "kernels": "fused", "attention": "plain"}),
    ("dropout", {"tp": 2}),
    ("dropout", {"tp": 2, "sequence_parallel": True}),
    ("experts", {"tp": 2, "sequence_parallel": True, "kernels": "fused"}),
    ("dropout", {"cp": 2}),
    ("llama", {"pp": 2}),
    ("dropout", {"pp": 2, "virtual_stages": 2, "micro_batch": 1}),
    *(("gpt", {"dp": 2, "zero": zero, "micro_batch": 2}) for zero in range(4)),
    ("experts", {"dp": 2, "ep": 2}),
    ("gpt", {"tp": 2, "fused_loss": True, "recompute": "full", "kernels": "fused"}),
    # Uneven stages, and an odd number of them between the two uses of a tied table.
    ("gpt", {"pp": 3, "micro_batch": 2}),
    # More members than heads of keys.
    ("llama", {"cp": 4}),
]


def assert_trains_as_one_replica(name, plan):
    expected = on_one_replica(name, plan.get("attention", "flash"))
    assert_same_training(trained(tiny(name), **{"micro_batch": 4} | plan), expected)


@pytest.mark.parametrize(("name", "plan"), ALONE, ids=str)
def test_each_kind_alone(name, plan):
    assert_trains_as_one_replica(name, plan)


def fits(name, plan):
    try:
        plan = models.Plan(global_batch=BATCH, **plan)
        plan.check(CONFIGS[name], SEQ)
    except models.PlanError:
        return False
    return 4 <= plan.replicas <= 8


@st.composite
def mixtures(draw):
    random = draw(st.randoms(use_true_random=True))
    name = random.choice(list(CONFIGS))
    sizes = dict.fromkeys(("tp", "cp", "dp", "ep"), (1, 2, 4))
    sizes |= {"pp": (1, 2, 3, 4), "virtual_stages": (1, 2), "micro_batch": (1, 2)}
    plans = (dict(zip(sizes, row, strict=True)) for row in itertools.product(*sizes.values()))
    choices = {
        "zero": range(4),
        "sequence_parallel": (False, True),
        "recompute": ("none", "selective", "full"),
        "attention": ("flash", "plain"),
        "kernels": ("eager", "fused"),
    }
    chosen = {key: random.choice(values) for key, values in choices.items()}
    return name, random.choice([plan | chosen for plan in plans if fits(name, plan | chosen)])


@settings(max_examples=6)
@given(mixtures())
def test_generated_mixtures(mixture):
    assert_trains_as_one_replica(*mixture)


def test_a_ring_of_three_stages():
    model = models.Model.random(replace(CONFIGS["gpt"], layers=7), std=0.2)
    found = trained(model, BATCHES[:, :6], global_batch=6, pp=3, virtual_stages=2)
    assert_same_training(found, trained(model, BATCHES[:, :6], global_batch=6, micro_batch=6))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 0.05), ("fp16", 0.01)])
def test_half_precision_stays_near_float32(dtype, tolerance):
    found = trained(tiny("llama"), dtype=dtype, dp=2, zero=3, micro_batch=4)
    assert_same_training(found, on_one_replica("llama"), tolerance)
    assert np.abs(found[0] - on_one_replica("llama")[0]).max() > 1e-5


def test_dropout_differs_between_samples_steps_and_seeds():
    def losses(seed, batch):
        plan, still = models.Plan(global_batch=batch), models.AdamW(learning_rate=0)
        with models.Training(tiny("dropout"), plan, SEQ, still, seed=seed) as training:
            return [training.step(BATCHES[0, [0] * batch])[0] for _ in range(2)]

    first, second = losses(0, 1)
    assert len({first, second, *losses(1, 1)}) == 4
    assert losses(0, 2)[0] == pytest.approx((first + second) / 2)


def test_a_full_expert_drops_the_later_tokens():
    def logits(capacity_factor):
        plan = models.Plan(capacity_factor=capacity_factor)
        with models.Prediction(tiny("experts"), plan, SEQ, window=SEQ) as prediction:
            return prediction.logits(BATCHES[0, 0, :SEQ])

    # Each expert has 2 seats, and the 8 tokens want 16 in all.
    differences = np.abs(logits(0.5) - logits(None)).max(axis=1)
    assert differences[:2].max() < 1e-5
    assert differences[4:].min() > 1e-3


@pytest.mark.parametrize("name", ["dropout", "experts"])
def test_prediction_in_stages_equals_one_replicas(name):
    def logits(**plan):
        with models.Prediction(tiny(name), models.Plan(**plan), SEQ, window=3) as prediction:
            return prediction.logits(BATCHES[0, 0, :5])

    expected = logits()
    assert expected.shape == (3, CONFIGS[name].vocab)
    np.testing.assert_allclose(logits(tp=2, pp=2), expected, atol=1e-5)
