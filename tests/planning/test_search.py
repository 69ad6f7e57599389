import json
import math

import pytest

import replicasim as rs
from benchmarks.planning import shares
from replicasim import models, planning
from replicasim.planning._search import compiled_trial
from replicasim.planning._space import Job, families
from tests.planning.support import CONFIG, MACHINE, PINS, SIZES, device, ranking, search


def plans_of(job, **pinned):
    return [
        family.plan(job, spread) for family in families(job, pinned) for spread in family.spreads
    ]


def test_it_finds_what_compiling_every_plan_finds():
    job, found = Job(CONFIG, **SIZES), ranking()
    trials = [compiled_trial(job, MACHINE, "all", plan) for plan in plans_of(job, **PINS)]
    fitting = sorted((t for t in trials if t.fits), key=lambda t: t.step_seconds)
    assert found.ranked == fitting[:2]

    counts = found.coverage
    assert counts.too_large > 0
    assert counts.too_slow > 0
    assert counts.undecided == 0
    assert counts.compiled + counts.too_large + counts.too_slow == counts.plans == len(trials)
    assert "No other plan belongs in this ranking." in " ".join(str(found).split())


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 8])
def test_no_bound_exceeds_the_compiled_figure(seed):
    assert max(shares(seed).values()) <= 1


@pytest.mark.parametrize(
    "choices",
    [{"tp": 2, "pp": 2, "sequence_parallel": True, "zero": 1}, {"cp": 2, "dp": 2, "zero": 3}],
)
def test_the_figures_are_those_of_estimate(choices):
    plan = models.Plan(global_batch=4, dtype="bf16", kernels="fused", **choices)
    training = models.Training(models.Model.random(CONFIG), plan, 4096)
    whole = rs.compile(training.ir, training.options).estimate(MACHINE)
    ours = compiled_trial(Job(CONFIG, 4, 4, 4096), MACHINE, "all", plan).estimate
    for figures in (ours, whole):
        figures["roles"] = [role["step_seconds"] for role in figures["roles"]]
    assert ours == {key: whole[key] for key in ours}


def test_a_near_miss_is_faster_and_says_what_fills_the_device():
    found = ranking()
    miss = found.misses[0]
    assert miss.step_seconds < found.best.step_seconds
    memory = miss.estimate["memory"]
    short = (memory["reserved_bytes"] - MACHINE.memory_bytes) / 2**20
    assert miss.reason.startswith(f"Each device is {short:.1f} MiB short. It holds ")
    assert "activations" in miss.reason
    assert json.loads(json.dumps(found.as_json()))["misses"][0]["reason"] == miss.reason


def test_if_nothing_fits_it_shows_the_smallest_plans():
    found = search(device(0.5), sequence_parallel=True, micro_batch=1)
    assert (found.best, found.command) == (None, None)
    assert found.misses[0].plan.recompute == "full"
    assert "Nothing fits." in str(found)


def test_a_limit_leaves_plans_undecided_and_says_so():
    told = []
    found = search(device(80), limit=1, tp=1, progress=lambda *step: told.append(step))
    assert found.coverage.compiled == 1
    assert found.coverage.undecided == found.coverage.plans - 1
    assert "The limit left" in " ".join(str(found).split())
    assert told[-1] == ("Compiling plans", 1, 3)


def test_the_space_has_every_valid_plan_once():
    config = models.Config(family="llama", layers=4, hidden=48, heads=6, vocab=8, experts=2)
    job, expected = Job(config, 6, 12, 18), []
    sizes = [(tp, cp, pp) for tp in range(1, 7) for cp in range(1, 7) for pp in range(1, 7)]
    for tp, cp, pp in (each for each in sizes if 6 % math.prod(each) == 0):
        for micro, virtual, ep in ((m, v, e) for m in range(1, 13) for v in (1, 2) for e in (1, 2)):
            try:
                plan = models.Plan(
                    tp=tp,
                    cp=cp,
                    pp=pp,
                    dp=6 // (tp * cp * pp),
                    ep=ep,
                    global_batch=12,
                    micro_batch=micro,
                    virtual_stages=virtual,
                    dtype="bf16",
                    kernels="fused",
                    capacity_factor=1.0,
                )
                plan.check(config, 18)
            except models.PlanError:
                continue
            expected.append(plan)
    found = plans_of(job, zero=0, recompute="none", sequence_parallel=False)
    assert sorted(found, key=repr) == sorted(expected, key=repr)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tp": 2, "pp": 2}, "tp x cp x pp x dp must be 2, with tp 2, cp 1, pp 2"),
        ({"devices": 8, "tp": 8}, r"tp \(8\) does not divide heads \(4\)"),
        ({"micro_batch": 3}, r"does not divide global_batch \(4\)"),
        ({"seq": 8192}, "exceeds the model's 4096 positions"),
        ({"zero": 4}, "zero must be one of 0, 1, 2, 3, not 4"),
        ({"tp": 0}, "tp must be a whole number of at least 1"),
        ({"tp": []}, "tp is pinned to no value"),
        ({"microbatch": 1}, "no choice 'microbatch'. Did you mean 'micro_batch'"),
        ({"devices": 2**30}, "devices must be at most 131,072"),
        ({"jobs": 0}, "jobs must be a whole number"),
    ],
)
def test_what_allows_no_plan_is_refused_with_its_cause(changes, message):
    with pytest.raises(models.ModelError, match=message):
        search(**changes)


def test_a_sweep_ranks_what_a_function_builds_and_lists_what_it_cannot():
    def build(rows):
        ir = rs.Ir()
        with ir.main_graph:
            x = rs.ops.host_load(rs.h2d_stream((rows, 1024), rs.float32))
            y = x @ x.T
            rs.ops.host_store(rs.d2h_stream(y.shape, y.dtype), y)
        return ir

    found = planning.sweep(build, device(1), {"rows": [4096, 2**15, 64, -1]}, jobs=1)
    assert [trial.choices["rows"] for trial in found.ranked] == [64, 4096]
    assert found.best.step_seconds == rs.compile(build(64)).estimate(device(1))["step_seconds"]
    assert [trial.choices for trial in found.misses] == [{"rows": 2**15}]
    assert "negative" in found.failures[0].reason
    with pytest.raises(ValueError, match="10,000 combinations"):
        planning.sweep(build, "h100", {"a": range(100), "b": range(100)})
