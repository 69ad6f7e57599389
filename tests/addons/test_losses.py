import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from replicasim.addons.ops.cross_entropy_sharded_wr_loss import cross_entropy_sharded_wr_loss
from replicasim.errors import ProgramError
from tests.harness import evaluate, gradients
from tests.passes.programs import compiled, exchanges, load

LOGITS = np.random.default_rng(0).normal(size=(5, 12)).astype(np.float32) * 3
LABELS = np.array([0, 11, 4, 7, 4], np.int32)


def expected(logits, labels, ignored=None, reduction="mean"):
    """The loss and the gradient of its sum, in float64."""
    x = logits.astype(float) - logits.max(1, keepdims=True)
    probs = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    onehot = labels[:, None] == np.arange(x.shape[1])
    kept = labels != ignored
    weights = (kept & onehot.any(1)) / (max(1, kept.sum()) if reduction == "mean" else 1)
    rows = -np.log(np.where(onehot, probs, 1).prod(1)) * weights
    return rows if reduction == "none" else rows.sum(), (probs - onehot) * weights[:, None]


@pytest.mark.parametrize(("ignored", "reduction"), [(None, "mean"), (4, "sum"), (4, "none")])
def test_cross_entropy(ignored, reduction):
    def build(x, labels, scale):
        return [
            addons.cross_entropy(x, labels, ignored, reduction),
            *addons.cross_entropy_with_grad(x, labels, 8, ignored, reduction),
            *addons.cross_entropy_with_grad(x, labels, scale, ignored, reduction),
        ]

    loss, dx = expected(LOGITS / 3, LABELS, ignored, reduction)
    found = evaluate(build, LOGITS / 3, LABELS, np.float32(2))
    for got, wanted in zip(found, [loss, loss, 8 * dx, loss, 2 * dx], strict=True):
        assert_allclose(got, wanted, atol=2e-5)


def sharded(logits, labels, ignored, reduction, label_type=np.int32):
    """The loss and its gradient on four replicas: two groups of stride 2, with the same data."""
    first = np.array([0, 0, 6, 6])

    def build(x, indices, ignore):
        ir = rs.gir()
        given = [x, indices, *[ignore] * (ignored is not None)]
        settings = {"replica_grouping": ir.replica_grouping(2), "reduction": reduction}
        graph = ir.create_graph(cross_entropy_sharded_loss, *given, **settings)
        info = rs.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, *given)
        seed = rs.constant(np.full(site.outputs[0].shape, 2), x.dtype)
        (dx,) = ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))
        return site.outputs[0], dx

    shifted = (
        np.asarray(x).astype(label_type) for x in (labels - first[:, None], (ignored or 0) - first)
    )
    parts = addons.repeat_shard(logits, 2, 2, 1, "strided")
    loss, dx = evaluate(build, parts, *shifted, replicas=4)
    assert loss.dtype == dx.dtype == logits.dtype
    assert_array_equal(loss, [loss[0]] * 4)
    return loss[0], addons.unshard(dx[1::2], 1) / 2


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [None, 4, -100])
def test_sharded_loss(ignored, reduction):
    labels = np.array([0, 11, 4, -100, 12])
    found = sharded(LOGITS, labels, ignored, reduction)
    for got, wanted in zip(found, expected(LOGITS, labels, ignored, reduction), strict=True):
        assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("logits", "labels", "label_type", "tolerance"),
    [
        (LOGITS.astype(np.float16), LABELS, np.uint32, 1e-3),
        (LOGITS + 200, LABELS, np.int32, 1e-5),
        (np.where(np.arange(12) < 6, LOGITS, -np.inf), LABELS % 6, np.int32, 1e-6),
        (LOGITS, LABELS * 0 + 4, np.int32, 0),
    ],
    ids=["half and unsigned", "large", "one member masked", "all ignored"],
)
def test_sharded_loss_at_the_edges(logits, labels, label_type, tolerance):
    found = sharded(logits, labels, 4, "mean", label_type)
    for got, wanted in zip(found, expected(logits, labels, 4), strict=True):
        assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def test_the_sharded_loss_takes_two_calls_and_its_gradient_none():
    def build():
        given = load("x", (5, 3)), load("labels", (5,), rs.int32), load("ignored", (), rs.int32)
        graph = rs.gir().create_graph(cross_entropy_sharded_loss, *given)
        info = rs.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, *given)
        (dx,) = ops.call(info.graph, rs.constant(1.0), inputs_dict=info.inputs_dict(site))
        ops.host_store(rs.d2h_stream(dx.shape, dx.dtype), dx)

    assert sorted(map(len, exchanges(compiled(build)))) == [1, 4]


def test_loss_over_ipus():
    places = [2, 0, 1]

    def loss(a, b, c, *labels):
        result = cross_entropy_sharded_wr_loss([a, b, c], labels, places)
        assert result.ipu == 2
        return result

    def build(x, labels):
        given = [x[:, :2], x[:, 2:9], x[:, 9:], labels, labels, labels]
        given = [t.copy_to_ipu(place) for t, place in zip(given, places * 2, strict=True)]
        graph = rs.gir().create_graph(loss, *given)
        info = rs.transforms.autodiff(graph, grads_required=graph.inputs[:3])
        site = ops.call_with_info(graph, *given)
        assert [t.ipu for t in info.graph.outputs] == places
        parts = ops.call(info.graph, rs.constant(np.ones(5)), inputs_dict=info.inputs_dict(site))
        return [site.outputs[0], cross_entropy_sharded_wr_loss(given[:3], given[3:]), *parts]

    called, direct, *parts = evaluate(build, LOGITS, LABELS)
    rows, dx = expected(LOGITS, LABELS, reduction="none")
    assert_allclose([called, direct], [rows, rows], rtol=1e-5, atol=1e-6)
    assert_allclose(np.concatenate(parts, 1), dx, atol=1e-6)


def test_faults():
    with rs.Ir().main_graph:
        x, labels = rs.variable(LOGITS), rs.variable(LABELS)
        with pytest.raises(ValueError, match="Please specify `ipus`"):
            cross_entropy_sharded_wr_loss([x], [labels])
        with pytest.raises(ValueError, match="2 labels"):
            cross_entropy_sharded_wr_loss([x], [labels, labels], [0])
        with pytest.raises(ValueError, match="reduction"):
            cross_entropy_sharded_loss(x, labels, reduction="max")
        for bad in (x[None], labels), (x, labels[1:]), (x, x[:, 0]):
            with pytest.raises(ProgramError, match="cross_entropy_sharded_loss"):
                cross_entropy_sharded_loss(*bad)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_bias_gradient_by_hand_is_autodiffs_bit_for_bit(dtype):
    dy = np.random.default_rng(1).normal(size=(100, 24)).astype(dtype)
    (found,) = gradients(lambda x, b: x + b, dy, dy[0], seed=dy, wrt=[1])
    assert_array_equal(found, evaluate(lambda dy: ops.sum(dy, 0), dy))


def test_check_knows_that_the_sharded_loss_is_equal_on_all_members():
    """The applications give each member its offsets as variables."""
    ir = rs.Ir(2)
    with ir.main_graph:
        each = ir.replica_grouping(group_size=1)
        logits = rs.variable(addons.shard(LOGITS, 2, 1), replica_grouping=each)
        first = rs.variable([0, 6], replica_grouping=each)
        total = rs.variable(0.0)
        total += cross_entropy_sharded_loss(logits, rs.constant(LABELS) - first, 4 - first)
    assert rs.check(ir) == []


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_check_accepts_ignored_labels_under_data_parallelism(reduction):
    ir = rs.Ir(2)
    with ir.main_graph:
        w, labels = rs.variable(LOGITS), load("labels", (5,), rs.int32)
        given = w, labels, rs.constant(4)
        alone = ir.replica_grouping(group_size=1)
        graph = ir.create_graph(cross_entropy_sharded_loss, *given, alone, reduction)
        info = rs.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, *given)
        (dw,) = ops.call(info.graph, rs.constant(1.0), inputs_dict=info.inputs_dict(site))
        ops.scaled_add_(w, ops.collectives.replicated_all_reduce(dw, "mean"), b=-0.1)
    assert rs.check(ir) == []
