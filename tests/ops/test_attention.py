"""Fused attention against the plain formula, with tiles small enough to have many."""

from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._kernels import attention as kernel
from replicasim.ops._nn.attention import Attention
from tests.harness import check_gradients, evaluate, gradients
from tests.ops.nn_checks import (
    assert_gradients_survive,
    assert_matches,
    assert_refused,
    assert_rounds_once,
    ints,
    normal,
    zeros,
)

Q, K, V = normal(2, 4, 5, 3), normal(2, 2, 7, 3), normal(2, 2, 7, 2)
SEED = np.uint32([1, 2])
ZIGZAG, GATHERED = np.int32([0, 1, 4, 5, 6]), np.int32([0, 6, 1, 5, 2, 4, 3])


@pytest.fixture(params=[(2, 3, 1), (128, 512, 2**17)], ids=["many tiles", "one tile"])
def tiles(request, monkeypatch):
    for name, value in zip(("QUERIES", "KEYS", "ELEMENTS"), request.param, strict=True):
        monkeypatch.setattr(kernel, name, value)


def plain(q, k, v, seen=True, bias=0, scale=None):
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * seen
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def causal(**options):
    return partial(ops.attention, causal=True, **options)


def masked(q, k, v, mask):
    return ops.attention(q, k, v, mask=mask)


def positioned(q, k, v, of_queries, of_keys=None):
    return ops.attention(q, k, v, causal=True, query_positions=of_queries, key_positions=of_keys)


def dropped(q, k, v, seed, **options):
    return ops.attention(q, k, v, causal=True, dropout=0.25, seed=seed, **options)


SPARSE = normal(2, 1, 5, 7) > 0.8
CASES = {
    "full": (ops.attention, [], {}),
    "scaled": (partial(ops.attention, scale=2), [], {"scale": 2}),
    "causal": (causal(), [], {"seen": np.tri(5, 7)}),
    "offset": (causal(query_positions=2), [], {"seen": np.tri(5, 7, 2)}),
    "late keys": (causal(key_positions=3), [], {"seen": np.tri(5, 7, -3)}),
    "offset tensors": (positioned, [np.uint32(3), np.int32(2)], {"seen": np.tri(5, 7, 1)}),
    "listed": (positioned, [ZIGZAG, GATHERED], {"seen": ZIGZAG[:, None] >= GATHERED}),
    "bool mask": (masked, [SPARSE], {"seen": SPARSE}),
    "bias by head": (masked, [normal(4, 1, 7)], {"bias": normal(4, 1, 7)}),
    "bias by position": (masked, [normal(5, 7)], {"bias": normal(5, 7)}),
    "-inf mask": (masked, [np.where(SPARSE, 0, -np.inf)], {"seen": SPARSE}),
}


@pytest.mark.parametrize(("fn", "extra", "meaning"), CASES.values(), ids=CASES)
def test_values_and_gradients(tiles, fn, extra, meaning):
    assert_matches(evaluate(fn, Q, K, V, *extra), plain(Q, K, V, **meaning))
    check_gradients(fn, Q, K, V, *extra, wrt=range(3 + ("bias" in meaning)))


@pytest.mark.parametrize("batch", [(), (3, 2)])
def test_any_number_of_batch_axes(batch):
    q, k, bias = normal(*batch, 2, 3, 4), normal(*batch, 1, 5, 4), normal(*batch[1:], 1, 3, 5)
    assert_matches(evaluate(masked, q, k, k, bias), plain(q, k, k, bias=bias))


def test_transposed_operands(tiles):
    def by_position(*ts):
        return causal()(*(t.transpose((0, 2, 1, 3)) for t in ts)).transpose((0, 2, 1, 3))

    arrays = [x.swapaxes(1, 2) for x in (Q, K, V)]
    assert_matches(evaluate(by_position, *arrays).swapaxes(1, 2), plain(Q, K, V, np.tri(5, 7)))
    check_gradients(by_position, *arrays)


def test_a_row_wholly_under_a_large_finite_mask_keeps_its_weights_summing_to_one():
    bias = np.full((5, 7), np.finfo(np.float32).min)
    arrays = [x.astype(np.float32) for x in (Q, K, V, bias)]
    (of_value,) = gradients(masked, *arrays, seed=np.ones((2, 4, 5, 2), np.float32), wrt=[2])
    np.testing.assert_allclose(of_value, 2 * 5 / 7, rtol=1e-6)


@pytest.mark.parametrize("dtype", [rs.float16, rs.bfloat16])
def test_16_bit_floats(dtype):
    assert_rounds_once(causal(), Q, K, V, dtype=dtype)
    assert_gradients_survive(dtype, causal(), Q, K, V)


def test_the_gradient_draws_the_same_dropout(tiles):
    check_gradients(dropped, Q, K, V, SEED, wrt=range(3))


def test_dropout_drops_its_share_independently():
    q, identity = np.zeros((2, 2, 64, 1)), np.broadcast_to(np.eye(64), (2, 2, 64, 64))

    def weights(seed):
        fn = lambda q, v, seed: ops.attention(q, q, v, dropout=0.25, seed=seed)  # noqa: E731
        return evaluate(fn, q, identity, np.uint32(seed)) * 64 * 0.75

    kept, other = weights([0, 0]), weights([0, 1])
    assert set(np.unique(kept.round(9))) == {0, 1}
    assert kept.mean() == pytest.approx(0.75, abs=0.015)
    for neighbour in (other, kept.mT, *(np.roll(kept, 1, axis) for axis in range(4))):
        assert (kept * neighbour).mean() == pytest.approx(0.75**2, abs=0.02)


def test_with_a_seed_for_each_head_a_part_gets_the_dropout_of_the_whole(tiles):
    seeds = np.arange(16, dtype=np.uint32).reshape(2, 4, 2)
    whole = evaluate(dropped, Q, K, V, seeds)
    parts = Q[1:, 2:, 3:], K[1:, 1:], V[1:, 1:], seeds[1:, 2:]
    assert_matches(evaluate(partial(dropped, query_positions=3), *parts), whole[1:, 2:, 3:])


def forward_cost(length, **options):
    with rs.Ir().main_graph as graph:
        x = rs.graph_input((1, 8, length, 64), rs.float32)
        ops.attention(x, x, x, **options)
    (node,) = (node for node in graph._nodes if isinstance(node.op, Attention))
    return node.op.cost(*(t.spec for t in node.outputs + node.inputs))


def test_cost_counts_the_products_that_run_and_scratch_is_bounded():
    full = 4 * 8 * 4096**2 * 64
    assert forward_cost(4096).flops == full
    assert forward_cost(4096, causal=True).flops == full / 2 * (1 + kernel.QUERIES / 4096)
    assert forward_cost(2**17).scratch == forward_cost(4096).scratch < 2**21


class Counting:
    asked = 0

    def scratch(self, shape, dtype):
        array = np.zeros(shape, dtype)
        self.asked += array.nbytes
        return array


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_kernels_ask_for_the_scratch_that_their_costs_declare(dropout):
    def block(x, weight, table, bias, start, seed):
        x = ops.rotary_embedding(ops.rms_norm(x, weight), table, table)
        options = {"mask": bias, "query_positions": start, "dropout": dropout, "seed": seed}
        return ops.attention(x, x[:, :2], x[:, 2:], causal=True, **options)

    with rs.Ir().main_graph:
        inputs = zeros(2, 4, 200, 8), zeros(8), zeros(200, 4), zeros(200), ints()
        graph = rs.gir().create_graph(block, *inputs, zeros(2, dtype=rs.uint32))
        info = rs.transforms.autodiff(graph, grads_required=graph.inputs[:4])
    fused = "attention", "rms_norm", "rotary"
    nodes = [node for node in graph._nodes + info.graph._nodes if node.op.name.startswith(fused)]
    assert len(nodes) == 7
    for node in nodes:
        replica, specs = Counting(), [t.spec for t in node.outputs + node.inputs]
        list(node.op.bind(replica, *(np.zeros(s.shape, s.dtype.as_numpy()) for s in specs)))
        assert replica.asked == node.op.cost(*specs).scratch, node.op.name


def test_the_scores_are_not_saved():
    ir = rs.Ir()
    with ir.main_graph:
        graph = ir.create_graph(ops.attention, *[rs.TensorSpec((1, 2, 64, 4), rs.float32)] * 3)
        rs.transforms.autodiff(graph)
    assert [t.shape for t in graph.outputs] == [(1, 2, 64, 4), (2, 1, 2, 64)]


X = partial(zeros, 1, 4, 5, 3)


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda: ops.attention(*[zeros(5, 3)] * 3), "heads, positions, features"),
        (lambda: ops.attention(X(), *[zeros(1, 3, 5, 3)] * 2), "3 key heads do not divide 4"),
        (lambda: ops.attention(X(), X(), zeros(1, 4, 6, 3)), "the key and the value"),
        (lambda: ops.attention(X(), zeros(1, 4, 5, 2), X()), "3 features, and a key 2"),
        (lambda: ops.attention(X(), X(), X(dtype=rs.float16)), "dtypes differ"),
        (lambda: masked(X(), X(), X(), zeros(4, 5)), "does not broadcast"),
        (lambda: masked(X(), X(), X(), ints(5, 5)), "must be bools"),
        (lambda: positioned(X(), X(), X(), ints(4)), "query_positions must be"),
        (lambda: dropped(X(), X(), X(), ints(2)), "seed must be uint32"),
    ],
)
def test_refusals(build, phrase):
    assert_refused(build, phrase)


@pytest.mark.parametrize("options", [{"dropout": 0.1}, {"dropout": 1}, {"query_positions": 1}])
def test_options_that_would_be_ignored_are_refused(options):
    with rs.Ir().main_graph, pytest.raises(ValueError, match="dropout"):
        ops.attention(X(), X(), X(), **options)
