"""Pieces, partial sums and seeds, in tensor-parallel layers that are written by hand."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives as cc
from replicasim.ops.collectives import replicated_all_reduce as reduce
from tests.analysis.findings.programs import (
    alternate,
    codes,
    descend,
    everyone,
    findings,
    gradients,
    line_of,
    load,
    pairs,
    piece,
    weight,
)


def megatron(mistake=None, sequence=False):
    """Two MLP blocks, tensor parallel within pairs and data parallel across them."""
    tp, dp = pairs(), alternate()

    def enter(x):
        if sequence:
            how = "slice" if mistake == "enter" else "reduce_scatter"
            return cc.replicated_all_gather(x, 0, tp, gradient=how)
        return x if mistake == "enter" else cc.replicated_all_reduce_identical_inputs(x, group=tp)

    def leave(y):
        if sequence:
            return cc.replicated_reduce_scatter(y, "add", tp, axis=0)
        if mistake == "both ways":
            return reduce(y, group=tp)
        return (
            y if mistake == "leave" else cc.replicated_all_reduce_identical_grad_inputs(y, group=tp)
        )

    def loss(gain, up, down, bias, x):
        for _ in range(2):
            h = ops.gelu(enter(ops.rms_norm(x, gain)) @ up)
            y = h @ down
            x = x + (leave(y + bias) if mistake == "bias" else leave(y) + bias)
        return ops.sumsquare(x) / 16

    x = load(shape=(8, 4), within=tp)
    weights = weight("gain"), piece("up", (4, 6), dp), piece("down", (6, 4), dp), weight("bias")
    grads = gradients(loss, weights, cc.replicated_slice(x, 0, tp) if sequence else x)
    for w, g in zip(weights, grads, strict=True):
        is_whole = w.rank == 1
        spans = (sequence and is_whole and mistake != "positions") or mistake == f"all {w.name}"
        descend(w, reduce(g, group=None if spans else dp))


@pytest.mark.parametrize("sequence", [False, True])
def test_the_layers_are_clean(sequence):
    assert codes(lambda: megatron(sequence=sequence)) == []


@pytest.mark.parametrize(
    ("mistake", "sequence", "code"),
    [
        ("bias", False, "counted-copies"),
        ("bias", True, "counted-copies"),
        ("all up", False, "reduced-pieces"),
        ("both ways", False, "counted-copies"),
        ("enter", True, "unreduced-slice"),
    ],
)
def test_mistakes_in_the_layers(mistake, sequence, code):
    found = findings(lambda: megatron(mistake, sequence))
    assert code in [finding.code for finding in found if finding.is_fault]


@pytest.mark.parametrize(
    ("mistake", "line"), [("leave", "y = h @ down"), ("enter", "h = ops.gelu")]
)
def test_a_missing_sum_is_blamed_on_the_product_and_not_on_the_gradient(mistake, line):
    first = findings(lambda: megatron(mistake))[0]
    with open(__file__) as file:
        number = next(n for n, text in enumerate(file, 1) if text.strip().startswith(line))
    assert f"matmul (test_pieces.py:{number}) leaves each replica a partial sum" in first.message
    assert '"add", ir.replica_grouping(stride=1, group_size=2)' in first.message
    assert "mean" not in first.message


def test_the_gradients_of_whole_weights_need_the_sequence_group_too():
    found = findings(lambda: megatron("positions", sequence=True))
    assert [finding.tensor for finding in found] == ["gain", "bias"]
    assert all("nothing reduces over stride 1, size 2" in finding.message for finding in found)


def test_a_slice_that_autodiff_made_is_blamed_on_the_gather():
    first = findings(lambda: megatron("enter", sequence=True))[0]
    assert "replicated_all_gather" in line_of(first)
    assert "replicated_slice" not in first.message


def test_a_sum_that_autodiff_made_is_blamed_on_the_all_reduce():
    first = findings(lambda: megatron("both ways"))[0]
    assert "the gradient of replicated_all_reduce" in first.message
    assert "identical_grad_inputs" in first.message


def test_a_router_of_spread_experts_needs_a_sum():
    def loss(router, x, mine):
        gates = (ops.softmax(x @ router, 1) @ mine) * (x @ mine)
        return ops.sumsquare(cc.replicated_all_reduce_identical_grad_inputs(gates))

    def build():
        mine = piece("mine", (4, 2), rs.gir().replica_grouping(group_size=1))
        router = weight("router", (4, 4))
        descend(router, *gradients(loss, [router], load(shape=(3, 4), within=everyone()), mine))

    (finding,) = findings(build)
    assert '"add"' in finding.message and "mean" not in finding.message


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda y: ops.relu(reduce(y * 2, group=pairs())), []),
        (lambda y: reduce(ops.relu(y), group=pairs()), ["partial-sum"]),
        (lambda y: reduce(y, "mean", pairs()), ["partial-sum"]),
    ],
)
def test_a_partial_sum_that_is_misused_is_a_note(use, expected):
    def build():
        h = load(shape=(3, 4), within=pairs()) @ piece("up", (4, 2), alternate())
        use(ops.relu(h) @ piece("down", (2, 4), alternate()))

    assert codes(build) == expected
    assert not any(finding.is_fault for finding in findings(build))


@pytest.mark.parametrize("across", [alternate, everyone])
def test_shards_are_reduced_only_with_their_copies(across):
    def build():
        _, shard = rs.replica_sharded_variable(np.ones(8, np.float32), shard_over=2)
        g = cc.replicated_reduce_scatter(load(shape=(8,)), "add", pairs(), True)
        descend(shard, reduce(g * 2, "mean", across()))

    assert codes(build) == ([] if across is alternate else ["reduced-pieces"])


def test_pieces_may_be_added_up_if_their_axis_is_summed_next():
    def build(then):
        then(reduce(cc.replicated_reduce_scatter(load(shape=(8,)))))

    assert codes(lambda: build(ops.sum)) == []
    assert codes(lambda: build(ops.relu)) == ["possibly-reduced-pieces"]
    assert codes(lambda: build(cc.replicated_all_gather)) == ["reduced-pieces"]


def test_local_copies_may_be_averaged():
    def build():
        descend(w := piece("w", (4,), pairs()), reduce(load(), group=pairs()))
        ops.var_updates.copy_var_update_(w, reduce(w, "mean"))

    assert codes(build) == []


@pytest.mark.parametrize(
    ("cuts", "gathers", "is_right"),
    [
        ((pairs, alternate), (alternate, pairs), True),
        ((pairs, alternate), (pairs, alternate), False),
        ((alternate, pairs), (everyone,), True),
        ((pairs, alternate), (everyone,), False),
        ((everyone,), (pairs, alternate), True),
        ((everyone,), (alternate, pairs), False),
        ((pairs,), (alternate,), False),
    ],
)
def test_the_order_of_gathers_agrees_with_a_run(cuts, gathers, is_right):
    whole, ir = np.arange(24, dtype=np.float32).reshape(8, 3), rs.Ir(4)
    with ir.main_graph:
        t = rs.constant(whole)
        for group in cuts:
            t = cc.replicated_slice(t, 0, group())
        t = ops.relu(t.T)
        for group in gathers:
            t = cc.replicated_all_gather(t, 1, group())
        ops.host_store(out := rs.d2h_stream(t.shape, t.dtype), t)
    with rs.Session(ir) as session:
        assert (session.run()[out] == whole.T).all() == is_right
    assert {finding.code for finding in rs.check(ir)} == (set() if is_right else {"gather-order"})


@pytest.mark.parametrize(
    ("data", "seed", "expected"),
    [(None, everyone, ["shared-seed"]), (None, pairs, ["shared-seed"]), (pairs, pairs, [])],
)
def test_seeds_must_differ_where_data_does(data, seed, expected):
    def loss(w, x, seed):
        return ops.sum(ops.dropout(x * w, ops.split_random_seed(seed)[0], 0.1))

    def build():
        given = load(within=data and data()), load("seed", (2,), rs.uint32, seed())
        (g,) = gradients(loss, [w := weight()], *given)
        descend(w, reduce(g, "mean"))

    assert codes(build) == expected


def test_the_terms_of_one_sum_share_a_mask():
    def build():
        seed = load("seed", (2,), rs.uint32, everyone())
        reduce(ops.dropout(load(), seed, 0.1))

    assert codes(build) == []


@pytest.mark.parametrize("second", [pairs, alternate])
def test_pieces_that_meet_must_be_cut_alike(second):
    def build():
        x = cc.replicated_reduce_scatter(load(shape=(4, 4)), "add", pairs(), axis=0)
        ops.rms_norm(x, weight()) + cc.replicated_slice(weight("table", (4, 4)), 0, second())

    assert codes(build) == ([] if second is pairs else ["mismatched-pieces"])


@pytest.mark.parametrize("back", [pairs, alternate])
def test_an_all_to_all_is_undone_over_its_own_groups(back):
    def build():
        heads = cc.replicated_all_to_all(load(shape=(4, 3)), 0, 1, pairs())
        cc.replicated_all_to_all(ops.softmax(heads, 1), 1, 0, back())

    assert codes(build) == ([] if back is pairs else ["gather-order"])
