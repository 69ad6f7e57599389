"""A seeded sample of the sweep in `benchmarks.mutations.checking`."""

import random

import pytest

import replicasim as rs
from benchmarks.mutations import checking, oracle, plans


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("plan", plans.PLANS)
def test_an_unmutated_plan_is_clean(plan, dtype):
    run = plans.training(plan, dtype=dtype)
    assert rs.check(run.ir, options=run.options) == []


def test_two_thirds_of_the_harmful_mutations_are_found():
    verdicts = oracle.recorded()
    assert {plan: len(plans.listed(plan)) for plan in plans.PLANS} == {
        plan: len(letters) for plan, letters in verdicts.items()
    }, "The plans have changed: run `python -m benchmarks.mutations.oracle`."
    harmful = [
        (plan, number)
        for plan, letters in verdicts.items()
        for number, letter in enumerate(letters)
        if letter == oracle.CHANGES
    ]
    sample = random.Random(0).sample(harmful, 24)
    assert sum(bool(checking.faults(*mutation)) for mutation in sample) >= 16


def test_the_recorded_verdicts_are_those_of_a_run():
    letters, expected = oracle.recorded()["tp-dp"], plans.results("tp-dp")
    for letter in (oracle.CHANGES, oracle.HARMLESS):
        assert oracle.verdict("tp-dp", letters.index(letter), expected) == letter
