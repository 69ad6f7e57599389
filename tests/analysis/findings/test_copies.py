import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives, var_updates
from replicasim.ops.collectives import replicated_all_reduce as reduce
from tests.analysis.findings.programs import (
    alternate,
    codes,
    descend,
    findings,
    gradients,
    graph_of,
    line_of,
    load,
    pairs,
    weight,
)
from tests.pipelines import on

COPIES, TWICE, PERHAPS = ["counted-copies"], ["reduced-twice"], ["possibly-counted-copies"]


def on_first(t):
    return ops.where(ops.equal(ops.replica_index(), 0), t, rs.constant(0.0))


# Each makes a gradient from a local one, `g`, and the weight.
CASES = {
    "decay inside": (lambda g, w: reduce(g + 0.01 * w), COPIES),
    "decay after": (lambda g, w: reduce(g) + 0.01 * w, []),
    "decay inside a mean": (lambda g, w: reduce(g + 0.01 * w, "mean"), []),
    "divided before": (lambda g, w: reduce(g + 0.01 * w / 4), []),
    "divided in two steps": (lambda g, w: reduce(g + w / 2 / 2), []),
    "divided too little": (lambda g, w: reduce(g + w / 2), COPIES),
    "divided after": (lambda g, w: reduce(g + w) / 4, []),
    "divided by a batch": (lambda g, w: reduce(g + w) / 24, PERHAPS),
    "folded into the decay": (lambda g, w: reduce(g + w * (0.01 / 4)), PERHAPS),
    "divided by a count": (
        lambda g, w: reduce(g + w) / reduce(rs.constant(1.0)),
        ["redundant-collective"],
    ),
    "added on one replica": (lambda g, w: reduce(g + on_first(w)), []),
    "through a cast": (
        lambda g, w: ops.cast(reduce(ops.cast(g + w, rs.bfloat16)), g.dtype),
        COPIES,
    ),
    "a constant bias": (lambda g, w: reduce(g + np.arange(4, dtype="f4")), COPIES),
    "a bias on each row": (lambda g, w: reduce(ops.sum(load("x", (3, 4)) + w, 0)), []),
    "a distance to each sample": (lambda g, w: reduce(w - g), PERHAPS),
    "a local step's change": (lambda g, w: reduce((w - 0.1 * g) - w), PERHAPS),
    "a target inside": (lambda g, w: reduce(load("x", (4, 4)) @ g - w), COPIES),
    "twice": (lambda g, w: reduce(reduce(g)), TWICE),
    "twice, over a batch": (lambda g, w: reduce(reduce(g)) / 24, TWICE),
    "a mean, then a sum": (lambda g, w: reduce(reduce(g, "mean")), TWICE),
    "pairs, then all": (lambda g, w: reduce(reduce(g, group=pairs())), TWICE),
    "pairs, then across": (lambda g, w: reduce(reduce(g, group=pairs()), group=alternate()), []),
    "again in a bucket": (lambda g, w: reduce(ops.concat([reduce(g), load("h")]))[:4], TWICE),
    "a count in a bucket": (lambda g, w: reduce(ops.concat([g, rs.constant([1.0])]))[:4], []),
    "the same batch in pairs": (lambda g, w: reduce(load("h", within=pairs())), COPIES),
}


@pytest.mark.parametrize("name", CASES)
def test_equal_terms(name):
    gradient, expected = CASES[name]
    assert codes(lambda: descend(w := weight(), gradient(load(), w))) == expected


def test_the_finding_names_the_term_and_both_lines():
    def build():
        y = load() + weight("bias")
        descend(weight(), reduce(y))

    (finding,) = findings(build)
    assert (finding.tensor, line_of(finding)) == ("bias", "descend(weight(), reduce(y))")
    assert f"added at test_copies.py:{finding.line - 1}" in finding.message
    assert "counts it 4 times" in finding.message


@pytest.mark.parametrize(("share", "expected"), [(1, COPIES), (4, [])])
def test_a_penalty_in_the_loss_is_followed_through_autodiff(share, expected):
    def loss(w, x):
        return ops.sumsquare(x @ w) + 0.01 * ops.sumsquare(w) / share

    def build():
        (g,) = gradients(loss, [w := weight()], load(shape=(3, 4)))
        descend(w, reduce(g))

    assert codes(build) == expected


@pytest.mark.parametrize(("inside", "expected"), [(True, TWICE), (False, [])])
def test_an_accumulator_that_is_reduced_in_every_iteration(inside, expected):
    def step(total: rs.TensorByRef):
        var_updates.accumulate_(total, load())
        if inside:
            collectives.replicated_all_reduce_(total)

    def build():
        total = ops.init((4,), rs.float32)
        ops.repeat(graph_of(step, total), 3, total)
        descend(weight(), total if inside else reduce(total))

    assert codes(build) == expected


@pytest.mark.parametrize(
    "clear", [var_updates.accumulator_zero_, lambda t: ops.scaled_add_(t, t, 0, 0)]
)
def test_an_accumulator_that_is_cleared_after_use_adds_nothing(clear):
    def build():
        total = var_updates.accumulate_(weight("total"), load())
        descend(weight(), collectives.replicated_all_reduce_(total))
        clear(total)

    assert codes(build) == []


def test_copies_cancel_in_a_ratio():
    def build():
        loss, mask = load(within=pairs()), load("mask", within=pairs())
        tokens = ops.maximum(reduce(ops.sum(mask)), rs.constant(1.0))
        ops.host_store(rs.d2h_stream((), rs.float32), reduce(ops.sum(loss * mask)) / tokens)

    assert codes(build) == []


def test_a_sum_of_flags_is_no_fault():
    def build():
        finite = ops.cast(ops.isfinite(reduce(load())), rs.float32)
        ops.greater(reduce(finite), rs.constant(0.0))

    assert codes(build) == ["redundant-collective"]


def test_a_term_on_one_side_of_a_branch():
    def build():
        g, w = load(), weight()
        sides = graph_of(lambda g, w: g + w, g, w), graph_of(lambda g, w: g * 2, g, w)
        descend(w, reduce(*ops.conditional(load("c", (), rs.bool), *sides, [g, w], [g, w])))

    assert codes(build) == COPIES


@pytest.mark.parametrize(("share", "expected"), [(1, COPIES), (2, [])])
def test_a_norm_over_stages_whose_members_hold_copies(share, expected):
    def stage(w):
        g = reduce(load(f"g{len(rs.gir()._streams)}"), group=pairs())
        descend(w, g / ops.sqrt(reduce(ops.sumsquare(g) / share)))

    def build():
        for position in range(2):
            on(position, stage, weight(f"w{position}"), group=alternate())

    assert codes(build) == expected


@pytest.mark.parametrize("reduced", [(0,), (0, 3), (3,)])
def test_the_parts_of_a_bucket_are_followed_apart(reduced):
    def build(stop):
        flat = load(shape=(6,))
        for start in reduced:
            collectives.replicated_all_reduce_(ops.slice_(flat, start, start + 3))
        descend(weight(shape=(stop,)), ops.slice_(flat, 0, stop))

    for stop, needed in (3, {0}), (4, {0, 3}), (6, {0, 3}):
        expected = [] if needed <= {*reduced} else ["diverging-variable"]
        assert codes(lambda stop=stop: build(stop)) == expected


def test_a_finding_is_silenced_at_its_line():
    def build():
        once = reduce(load())
        reduce(once)  # replicasim: ignore
        reduce(once)  # replicasim: ignore[shared-seed, reduced-twice]
        reduce(once)  # replicasim: ignore[shared-seed]

    (finding,) = findings(build)
    assert line_of(finding).endswith("ignore[shared-seed]")


@pytest.mark.parametrize(("op", "expected"), [("mean", []), ("add", COPIES)])
def test_a_loss_that_every_replica_computes_whole_needs_averaged_gradients(op, expected):
    def loss(w, x):
        rows = collectives.replicated_all_gather(x @ w, gradient="reduce_scatter")
        return ops.sum(ops.logsumexp(rows @ rows.T, 1))

    def build():
        (g,) = gradients(loss, [w := weight(shape=(4, 2))], load(shape=(3, 4)))
        descend(w, reduce(g, op))

    assert codes(build) == expected
