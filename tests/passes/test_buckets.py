"""Merging stays within its bound on peak memory."""

import gc

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._cost.work import workload
from replicasim._passes import buckets, finish
from replicasim._passes.memory import peak_bytes
from replicasim._passes.pipeline import compile_ir
from replicasim._program.program import Step, walk
from replicasim._reports.explain import explain
from replicasim._support.garbage import collector_paused
from replicasim.ops.collectives import replicated_all_gather as all_gather
from replicasim.ops.collectives import replicated_all_reduce as all_reduce
from tests.harness import store
from tests.passes.programs import compiled, exchanges, load, weight
from tests.random_programs import Recipe, for_all, recipes

MIB = 2**20
SQUARE = (256, 256)


def shards(count):
    return [rs.replica_sharded_variable(np.zeros(SQUARE, "f"))[1] for _ in range(count)]


def layers(h, *shards):
    for shard in shards:
        h = h @ all_gather(shard)
    return h


def sharded():
    store(layers(load(shape=(4, 256)), *shards(32)))


def sharded_in_a_loop():
    inputs = load(shape=(4, 256)), *shards(32)
    store(ops.repeat(rs.gir().create_graph(layers, *inputs), 3, *inputs)[0])


def neighbours():
    for _ in range(32):
        all_reduce(weight(shape=SQUARE))


def data_parallel(batch=4, decay=False):
    weights = [weight(shape=SQUARE) for _ in range(16)]
    activations = [load(shape=(batch, 256))]
    for w in weights:
        activations.append(activations[-1] @ w)
    g, gradients = activations.pop(), []
    for w in reversed(weights):
        gradients.append((w, activations.pop().T @ g))
        g = g @ w.T
    for w, gradient in gradients:
        total = all_reduce(gradient)
        ops.add_(w, total + w * 0.1 if decay else total)


def recomputed():
    """Each block's backward pass waits for an all-reduce, and its recomputation does not."""
    checkpoints = [load(shape=(256, 1)) for _ in range(16)]
    g, row = load(shape=(256, 1)), weight(shape=(1, 1024))
    for x in checkpoints:
        g = all_reduce(ops.sum(ops.relu(x @ row) * g, 1, keepdims=True))
    store(g)
    for name in "ab":
        store(all_reduce(load(name), "max"))


def growth(build, **options):
    """What merging adds to the estimate's peak, the default bound, and the size of each call."""
    program = compiled(build, 8, **options)
    before = workload(compiled(build, 8, merge=False)).peak_bytes
    added = workload(program).peak_bytes - before
    return added, max(MIB, before // 4), [len(names) for names in exchanges(program)]


@pytest.mark.parametrize("build", [sharded, sharded_in_a_loop])
def test_a_sharded_model_is_gathered_in_buckets(build):
    added, bound, calls = growth(build)
    assert added <= bound
    assert sum(calls) == 32
    assert len(calls) <= 16


def test_the_option_sets_the_bound():
    counts = []
    for allowed in (0, 2 * MIB, 8 * MIB, 32 * MIB):
        added, _, calls = growth(sharded, merge_memory=allowed)
        assert added <= allowed
        counts.append(len(calls))
    assert 32 == counts[0] > counts[1] > counts[2] > counts[3] == 1


@pytest.mark.parametrize("options", [{}, {"schedule": "serial"}], ids=str)
def test_neighbours_merge_only_within_the_bound(options):
    added, bound, calls = growth(neighbours, **options)
    assert added <= bound
    assert 1 < len(calls) <= 8


@pytest.mark.parametrize("decay", [False, True])
def test_data_parallel_gradients_take_one_call(decay):
    added, bound, calls = growth(lambda: data_parallel(decay=decay))
    assert added <= bound
    assert calls == [16]


def test_a_buffer_for_all_gradients_is_not_held_beside_all_activations():
    added, bound, calls = growth(lambda: data_parallel(batch=256))
    assert added <= bound
    assert 1 < len(calls) <= 4


def test_recomputation_stays_where_it_is_written():
    added, _, calls = growth(recomputed)
    assert added < 1024
    assert sorted(calls) == [1] * 16 + [2]


def test_the_late_order_is_tried_where_the_limit_makes_other_calls():
    def build():
        w, u = weight("w", (1500,)), weight("u", (1000,))
        ops.collectives.replicated_all_reduce_(w)
        # The limit cuts this one off. In the early order it joins the next, which takes more room.
        all_reduce(u)
        store(u)
        total = ops.sum(all_reduce(ops.slice_(w, 0, 1000)))
        parts = [all_reduce(total * np.ones(100, np.float32), "max") for _ in range(6)]
        for part in parts:
            store(part)

    program = compiled(build, merge_limit=8000, merge_memory=256)
    assert [len(names) for names in exchanges(program)] == [1, 1, 1, 6]


def test_remote_buffers_do_not_widen_the_bound():
    def build():
        buffer = rs.remote_buffer(SQUARE, rs.float32, 1024)
        ops.remote_store(buffer, 0, weight(shape=SQUARE))
        store(ops.remote_load(buffer, 1))
        sharded()

    assert len(exchanges(compiled(build, 8))) >= 8


@pytest.mark.parametrize("build, options", [(sharded, {}), (neighbours, {"contiguate": False})])
def test_memory_is_given_as_the_reason(build, options):
    reasons = explain(compiled(build, 8, merge_memory=MIB, **options)).values()
    assert {reason.split("): ")[1] for reason in reasons} == {
        "merging more would raise peak memory by over 1.0 MiB (merge_memory)"
    }


@pytest.mark.parametrize("contiguate", [None, False])
def test_the_bound_holds_on_generated_programs(contiguate):
    cut_and_merged = []

    def check(recipe):
        ir = recipe.build().ir
        baseline = peak_bytes(compile_ir(ir, rs.Options(merge=False)).program)
        for allowed in (0, 128):
            options = rs.Options(merge_memory=allowed, contiguate=contiguate)
            program = compile_ir(ir, options).program
            assert peak_bytes(program) <= baseline + allowed
            cut_and_merged.extend(s for s in walk(program.steps) if s.bucket and s.merged)

    for_all(recipes(4, shards=True), check, 20)
    # Without contiguation, few programs have a run of collectives to cut. This one does.
    check(Recipe(4, 1, [("collective", seed) for seed in range(12)]))
    assert cut_and_merged


@pytest.fixture
def planned(monkeypatch):
    """The number of steps in each program that is given a memory plan."""
    sizes, plan = [], finish.plan_memory
    monkeypatch.setattr(finish, "plan_memory", lambda p, t: sizes.append(len(p.run)) or plan(p, t))
    return sizes


def test_a_program_that_is_only_measured_has_the_peak_of_the_finished_one():
    scratch = []

    def check(recipe):
        for reproducible in (False, True):
            stages = compile_ir(recipe.build().ir, rs.Options(reproducible=reproducible))
            for part in stages.unmerged.by_role():
                finished = finish.finish(part)
                assert finish.finished_peak(part) == peak_bytes(finished)
                scratch.append(finished.memory.scratch_bytes)

    for_all(recipes(4, shards=True), check, 20)
    assert any(scratch)


def test_calls_that_cannot_fit_are_not_planned(planned):
    steps = len(compiled(neighbours, 8, merge=False).run)
    planned.clear()
    program = compiled(neighbours, 8)
    assert len(program.run) > 1
    assert planned[0] == steps


def test_the_search_leaves_nothing_for_the_garbage_collector():
    gc.collect()
    with collector_paused():
        before = sum(type(thing) is Step for thing in gc.get_objects())
        assert len(exchanges(compiled(lambda: data_parallel(batch=256), 8))) > 1
        assert sum(type(thing) is Step for thing in gc.get_objects()) == before


def test_the_search_plans_each_step_only_a_few_times(planned):
    def build():
        # No two layers are alike.
        (shard,) = shards(1)
        for rows in range(1, 301):
            store(ops.sum(layers(ops.init((rows, 256), rs.float32), shard)))

    steps = len(compiled(build, 8).run)
    assert steps < sum(planned) < 25 * steps


def test_a_large_bucket_is_measured_in_parts(planned, monkeypatch):
    monkeypatch.setattr(buckets, "_MOST_MEASURED", 8)

    def build():
        x = load(shape=(16,))
        for _ in range(400):
            x = ops.tanh(x)
            ops.add_(weight(shape=(16,)), all_reduce(x * x))

    program = compiled(build, 8, merge_memory=100 * 64)
    sizes = [len(names) for names in exchanges(program)]
    assert sum(sizes) == 400 and 50 <= max(sizes) <= 101
    assert sum(steps for steps in planned if steps < 1000) < 400
