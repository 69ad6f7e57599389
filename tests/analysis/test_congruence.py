"""`check` across roles."""

import random
from collections import Counter
from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import RunError
from replicasim.ops.collectives import replicated_all_reduce, replicated_permute
from tests.passes.programs import load, weight
from tests.pipelines import Pipeline, on, repeated, where

pytestmark = pytest.mark.timeout(120)

SEEDS = 30


def flagged(ir):
    return sorted(finding.tensor for finding in rs.check(ir) if finding.is_fault)


@pytest.mark.parametrize("logs", [False, True])
def test_a_pipeline_with_data_and_tensor_parallelism_is_clean(logs):
    model = Pipeline(4, 6, dp=2, tp=2)
    if logs:
        with model.ir.main_graph:
            on(0, lambda: ops.print_tensor(rs.constant(1.0)))
    assert rs.check(model.ir) == []


def test_a_missing_reduction_is_found_in_each_stage():
    findings = rs.check(Pipeline(2, 3, dp=2, tp=2, without="dp").ir)
    assert sorted(finding.tensor for finding in findings) == ["down0", "down1", "up0", "up1"]
    assert "starts at stream 'x'" in findings[0].message
    assert any("'up1' should be equal on replicas 4, 6" in f.message for f in findings)


@pytest.mark.parametrize("kept", [0, 1])
def test_what_is_received_is_as_equal_as_what_was_sent(kept):
    ir = rs.Ir(4)
    with ir.main_graph:
        stages, inside = ir.replica_grouping(stride=2), ir.replica_grouping(group_size=2)

        def send():
            x = load()
            for t in (replicated_all_reduce(x, group=inside), x):
                replicated_permute(t, [(0, 1)], stages)

        def receive(w):
            w += [replicated_permute(w, [(0, 1)], stages) for _ in range(2)][kept]

        on(0, lambda: repeated(5, send), group=stages)
        on(1, lambda w: repeated(5, receive, w), weight(), group=stages)
    assert flagged(ir) == ["w"] * kept


def descend(w, m, g):
    ops.scaled_add_(m, g, a=0.9)
    w += m * -0.1


def tied(first, last):
    """Four stages, of which the outer two hold one weight and its momentum."""
    ir = rs.Ir(4)
    with ir.main_graph:
        ends = ir.replica_grouping_from_assignments([0, 1, 1, 0])
        state = weight("w"), weight("m")

        def stage(update):
            def body(w, m):
                own = load() * w
                update(w, m, replicated_all_reduce(own, group=ends), own)

            return body

        on(0, stage(first), *state)
        on(3, stage(last), *state)
    return ir


def right(w, m, g, own):
    descend(w, m, g)


def twice(w, m, g, own):
    repeated(2, descend, w, m, g)


def in_one_loop(w, m, g, own):
    repeated(2, lambda w, m, g: (ops.add_(m, g), ops.add_(w, m)), w, m, g)


def in_two_loops(w, m, g, own):
    repeated(2, ops.add_, m, g)
    repeated(2, ops.add_, w, m)


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        (right, right, []),
        (twice, twice, []),
        (right, lambda w, m, g, own: descend(w, m, own), ["m", "w"]),
        (right, lambda w, m, g, own: descend(w, m, g * 2), ["m", "w"]),
        (right, lambda w, m, g, own: ops.scaled_add_(m, g, a=0.9), ["w"]),
        (twice, lambda w, m, g, own: repeated(3, descend, w, m, g), ["m", "w"]),
        (in_one_loop, in_two_loops, ["w"]),
    ],
)
def test_a_weight_in_two_roles_is_flagged_just_if_a_run_parts_it(first, last, expected):
    ir = tied(first, last)
    assert flagged(ir) == expected
    with rs.Session(ir, options={"verify": True}) as session:
        rng = np.random.default_rng(0)
        data = {s: rng.random((4, 4), np.float32) for s in session.expected_inputs()}
        if expected:
            with pytest.raises(RunError, match=r"replica 0 \| replica 3"):
                session.run(data)
        else:
            session.run(data)


def test_the_finding_says_how_each_role_comes_by_the_weight():
    (finding,) = rs.check(tied(right, lambda w, m, g, own: ops.scaled_add_(m, g, a=0.9)))
    assert "should be equal on replicas 0, 3" in finding.message
    assert "on replica 0, and left as it is on replica 3" in finding.message


@pytest.mark.parametrize("reduced", [False, True])
def test_common_code_after_a_branch(reduced):
    ir = rs.Ir(4)
    with ir.main_graph:
        w = weight()
        sides = [ir.create_graph(f, w) for f in (lambda w: w * 2, lambda w: w * 3)]
        (g,) = ops.conditional(ops.equal(ops.replica_index(), 0), *sides, [w], [w])
        w += replicated_all_reduce(g) if reduced else g
    assert [finding.tensor for finding in rs.check(ir)] == ([] if reduced else ["w"])


def random_roles(seed):
    """Roles that make the same calls, between ops that now and then differ."""
    rng, ir = random.Random(seed), rs.Ir(4)
    groups = [None, ir.replica_grouping(stride=2), ir.replica_grouping(group_size=2)]
    kinds = ["scale", "add", "load", "reduce", "reduce", "permute", "update", "update"]

    def action():
        return rng.choice(kinds), rng.randrange(9), rng.randrange(9), rng.choice(groups)

    def perform(actions, strays, *state):
        values = list(state)
        for kind, i, j, group in actions:
            a, b = values[-1 - (i + (next(strays) < 0.05)) % len(values)], values[j % len(values)]
            if kind == "update":
                ops.scaled_add_(state[j % 2], a * 1, a=0.5, b=0.5)
            elif kind == "permute":
                pairs = [[(0, 1), (1, 0)], [(0, 0), (0, 1)], [(1, 0)]][j % 3]
                values.append(replicated_permute(a * 1, pairs, group))
            elif kind == "reduce":
                values.append(replicated_all_reduce(a, "mean", group))
            else:
                values.append(
                    state[2] * 1 if kind == "load" else a * 0.7 if kind == "scale" else a + b
                )

    with ir.main_graph:
        x = rs.h2d_stream((4,), rs.float32, equal_within=rng.choice(groups[1:]))
        grouping = rng.choice(groups)
        data = np.arange(1.0, 9).reshape(2, 4) if grouping else np.arange(1.0, 5)
        state = [
            rs.variable(data + i, replica_grouping=grouping, name=n) for i, n in enumerate("wm")
        ]
        state.append(ops.host_load(x))
        actions, index = [action() for _ in range(6)], ops.replica_index(rng.choice(groups))
        strays = iter(rng.random, None)
        for condition in (ops.equal(index, 0), ops.logical_not(ops.equal(index, 0))):
            counts = rng.choice([[3], [3], [3], [1, 2]])

            def body(*state, counts=counts):
                for count in counts:
                    repeated(count, partial(perform, actions, strays), *state)

            where(condition, body, *state)
    rows = np.random.default_rng(seed).random((2, 4), np.float32)
    return ir, {x: rows[list(x._equal_within.assignment)]}


def test_a_variable_that_check_passes_stays_equal_on_real_ranks():
    outcomes = Counter()
    for seed in range(SEEDS):
        ir, data = random_roles(seed)
        suspects = flagged(ir)
        with rs.Session(ir, options={"verify": True, "reproducible": True}) as session:
            try:
                for _ in range(2):
                    session.run(data if session.expected_inputs() else {})
            except RunError as error:
                assert any(f"'{name}'" in str(error) for name in suspects), seed
                outcomes["parted"] += 1
            outcomes["clean"] += not suspects
    assert min(outcomes["parted"], outcomes["clean"]) >= SEEDS // 6


@pytest.mark.parametrize(("combine", "expected"), [(ops.add, []), (ops.mul, []), (ops.sub, ["w"])])
def test_roles_may_write_the_operands_in_either_order(combine, expected):
    ir = rs.Ir(2)
    with ir.main_graph:
        w, g = weight(), replicated_all_reduce(load())
        sides = [
            ir.create_graph(f, w, g)
            for f in (lambda a, b: combine(a, b), lambda a, b: combine(b, a))
        ]
        (new,) = ops.conditional(ops.equal(ops.replica_index(), 0), *sides, [w, g], [w, g])
        ops.var_updates.copy_var_update_(w, new)
    assert flagged(ir) == expected
