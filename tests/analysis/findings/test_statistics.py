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
    everyone,
    findings,
    gradients,
    line_of,
    load,
    pairs,
    piece,
    weight,
)
from tests.pipelines import on

LOCAL = ["local-statistic"]
CLIPS = [
    lambda g, squares: g / ops.maximum(ops.sqrt(squares), rs.constant(1.0)),
    lambda g, squares: g * ops.minimum(rs.constant(1.0), 2 / (ops.sqrt(squares) + 1e-6)),
    lambda g, squares: g * ops.rsqrt(squares),
    lambda g, squares: g * ops.pow(squares, -0.5),
]


def sharded():
    _, shard = rs.replica_sharded_variable(np.ones(8, np.float32), name="w")
    return shard, collectives.replicated_reduce_scatter(load(shape=(8,)), "add", None, True)


@pytest.mark.parametrize("clip", CLIPS)
def test_the_norm_of_a_shard(clip):
    def build(total):
        shard, g = sharded()
        descend(shard, clip(g, total(ops.sum(g * g))))

    assert codes(lambda: build(reduce)) == []
    assert codes(lambda: build(lambda t: t)) == LOCAL
    (finding,) = findings(lambda: build(lambda t: reduce(t, group=pairs())))
    assert "no reduction over stride 2, size 2" in finding.message
    assert "ops.sum(g * g)" in line_of(finding)


@pytest.mark.parametrize(
    ("norm", "is_wrong"),
    [
        (lambda g: reduce(ops.l2(g), "mean"), True),
        (lambda g: reduce(ops.sqrt(ops.sum(g * g)) / 4), True),
        (lambda g: ops.sqrt(reduce(ops.pow(ops.l2(g), 2.0))), False),
        (lambda g: ops.sqrt(reduce((own := ops.l2(g)) * own)), False),
        (lambda g: reduce(ops.sqrt(reduce(ops.sumsquare(g))), "mean"), False),
        (lambda g: reduce(ops.l1(g)), False),
    ],
)
def test_the_norms_of_shards_do_not_add_up(norm, is_wrong):
    def build():
        shard, g = sharded()
        descend(shard, g / ops.maximum(norm(g), rs.constant(1.0)))

    assert [f.code for f in findings(build) if f.is_fault] == ["reduced-norms"] * is_wrong


def test_clipping_before_the_reduction():
    assert codes(lambda: descend(weight(), reduce((g := load()) / ops.l2(g)))) == LOCAL
    assert codes(lambda: descend(weight(), (g := reduce(load())) / ops.l2(g))) == []


@pytest.mark.parametrize("reduced", [False, True])
def test_lamb_on_a_shard(reduced):
    def build():
        shard, g = sharded()
        norms = [ops.lamb_square(t) for t in (shard, g)]
        var_updates.adam_var_update(shard, g, *map(reduce, norms) if reduced else norms, 0.1, 10.0)

    assert codes(build) == ([] if reduced else LOCAL)


def test_a_norm_that_leaves_out_the_tensor_group_is_the_cause_of_the_drift():
    def build():
        weights = weight("whole"), piece("cut", (4,), alternate())
        x = load(within=pairs())
        grads = [reduce(x * w, group=alternate()) for w in weights]
        norm = ops.sqrt(ops.add_n(map(ops.sumsquare, grads)))
        for w, g in zip(weights, grads, strict=True):
            descend(w, g / norm)

    cause, effect = findings(build)
    assert cause.code == "local-statistic"
    assert "no reduction over stride 1, size 2" in cause.message
    assert (effect.tensor, "This follows from" in effect.message) == ("whole", True)


@pytest.mark.parametrize(
    ("mean", "expected"),
    [
        (lambda total, count: total / count, LOCAL),
        (lambda total, count: total / reduce(count), []),
        (lambda total, count: total / count * (count / reduce(count)), []),
    ],
)
def test_a_mean_over_tokens_through_autodiff(mean, expected):
    def loss(w, x, mask):
        return mean(ops.sum(ops.tanh(x @ w) * mask), ops.sum(mask))

    def build():
        (g,) = gradients(loss, [w := weight()], load(shape=(3, 4)), load("mask", (3,)))
        descend(w, reduce(g))

    assert codes(build) == expected


def quantised(g, w):
    scale = 127 / ops.max(ops.abs(g))
    return reduce(ops.floor(g * scale) / scale)


def one_sample(x, w):
    return reduce((1 / (1 + ops.exp(-ops.sum(x * w))) - load("label", ())) * x)


def one_softmax(x, w):
    return reduce((e := ops.exp(x + w)) / ops.sum(e))


def logged(g, w):
    ops.host_store(rs.d2h_stream((4,), rs.float32), g / ops.l2(g))
    return reduce(g)


def by_row(x, w):
    rows = x.reshape((1, 4))
    return reduce((rows / ops.l2(rows, 1, keepdims=True))[0])


@pytest.mark.parametrize("gradient", [quantised, one_sample, one_softmax, logged, by_row])
def test_statistics_that_are_rightly_local(gradient):
    assert codes(lambda: descend(w := weight(), gradient(load(), w))) == []


def test_models_that_never_meet_clip_on_their_own():
    def build():
        g = reduce(load(), group=pairs())
        descend(piece("w", (4,), pairs()), g / ops.l2(g))

    assert codes(build) == []


@pytest.mark.parametrize(("axis", "expected"), [(0, []), (1, LOCAL)])
def test_a_norm_along_an_axis_that_is_cut(axis, expected):
    def build():
        x = collectives.replicated_reduce_scatter(load(shape=(4, 8)), axis=1)
        y = x * ops.rsqrt(ops.mean(x * x, axis, keepdims=True))
        descend(weight(), reduce(ops.sum(y, 1)))

    assert codes(build) == expected


@pytest.mark.parametrize("synchronised", [False, True])
def test_batch_norm_is_clean_either_way(synchronised):
    def mean(t):
        return reduce(ops.sum(t, 0)) / 12 if synchronised else ops.mean(t, 0)

    def loss(w, bias, x):
        centred = (h := x @ w + bias) - mean(h)
        return ops.sum(ops.relu(centred * ops.rsqrt(mean(centred * centred) + 1e-5))) / 12

    def build():
        weights = weight(shape=(4, 4)), weight("bias")
        for w, g in zip(weights, gradients(loss, weights, load(shape=(3, 4))), strict=True):
            descend(w, reduce(g))

    assert codes(build) == []


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (lambda g: reduce(g, "add"), ["mixed-reductions"]),
        (lambda g: reduce(g, "mean"), []),
        (lambda g: reduce(g, "add") / 4, []),
        (lambda g: reduce(g / 4, "add"), []),
    ],
)
def test_the_gradients_of_one_norm_are_reduced_alike(second, expected):
    def build():
        grads = reduce(load("a"), "mean"), second(load("b"))
        norm = ops.sqrt(ops.sumsquare(grads[0]) + ops.sum(grads[1] * grads[1]))
        for name, g in zip("vw", grads, strict=True):
            descend(weight(name), g / norm)

    assert codes(build) == expected
    # Neither is recommended, and neither is right for the gradient of a weight in pieces.
    assert all("in the same way, unless" in finding.message for finding in findings(build))


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_gradient_before_a_split_output_layer_is_summed(summed, gathered, tied):
    def loss(table, up, down, x, tokens):
        own = tokens - ops.replica_index() * 5
        h = ops.gather(table, own, zero_OOR=True) if tied else ops.tanh(x @ up) @ down
        h = ops.tanh(collectives.replicated_all_reduce_identical_grad_inputs(h))
        h = collectives.replicated_all_reduce_identical_inputs(h) if summed else h
        logits = h @ table.T
        if gathered:
            return ops.sum(ops.exp(collectives.replicated_all_gather(logits, 1, None, "concat")))
        return collectives.replicated_all_reduce_identical_grad_inputs(ops.sum(ops.exp(logits)))

    def build():
        alone = rs.gir().replica_grouping(group_size=1)
        shapes = {"table": (5, 4), "up": (4, 2), "down": (2, 4)}
        weights = [piece(name, shape, alone) for name, shape in shapes.items()]
        data = load("x", (3, 4), within=everyone()), load("ids", (3,), rs.int32, everyone())
        trained = weights[: 1 if tied else 3]
        grads = gradients(loss, trained, *weights[len(trained) :], *data)
        for w, g in zip(trained, grads, strict=True):
            descend(w, g)

    found = [(f.code, line_of(f)) for f in findings(build) if f.is_fault]
    assert found == [("unsummed-gradient", "logits = h @ table.T")] * (not summed)


@pytest.mark.parametrize(
    ("reduced", "expected"),
    [(("max", "add"), []), (("max",), LOCAL), ((), ["possibly-local-statistic"])],
)
def test_a_softmax_over_a_split_vocabulary(reduced, expected):
    def whole(t, op):
        return reduce(t, op, pairs()) if op in reduced else t

    def build():
        x, table = load(shape=(3, 4), within=pairs()), piece("table", (5, 4), alternate())
        logits = x @ table.T
        e = ops.exp(logits - whole(ops.max(logits, 1, keepdims=True), "max"))
        p = e / whole(ops.sum(e, 1, keepdims=True), "add")
        descend(table, reduce(p.T @ x, group=alternate()))

    assert codes(build) == expected


@pytest.mark.parametrize(
    "total",
    [
        lambda grads: ops.add_n(map(ops.sumsquare, grads)),
        lambda grads: ops.sumsquare(ops.concat(grads)),
        lambda grads: ops.sumsquare(ops.concat([ops.l2(g).reshape((1,)) for g in grads])),
    ],
)
@pytest.mark.parametrize("across", [False, True])
def test_a_norm_must_cover_every_stage(across, total):
    def stage(a, b):
        x = collectives.replicated_permute(load(f"x{len(rs.gir()._streams)}"), [(0, 1)])
        squares = total([x * a, x * b])
        norm = ops.sqrt(reduce(squares) if across else squares)
        for w in (a, b):
            descend(w, x * w / norm)

    def build():
        for position in range(2):
            on(position, stage, weight(f"a{position}"), weight(f"b{position}"))

    assert codes(build, replicas=2) == ([] if across else LOCAL)
