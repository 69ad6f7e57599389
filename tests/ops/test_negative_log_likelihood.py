from functools import partial

import numpy as np
import pytest
import scipy.special

import replicasim as rs
from replicasim import ops
from tests.harness import check_gradients, evaluate, gradients
from tests.ops.nn_checks import (
    assert_matches,
    assert_refused,
    assert_refused_late,
    assert_rounds_once,
    ints,
    normal,
    zeros,
)

fused = ops.nll_loss_with_softmax_grad

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
each_labelling = pytest.mark.parametrize(
    ("labels", "ignore_index"),
    [
        (np.int32([0, 3, 1]), None),
        (np.int32([0, 3, 1]), 2),
        (np.int32(2), None),
        (np.uint32([[0, 1, 2], [3, 1, 1]]), None),
        (np.uint32([[0, 1, 2], [3, 1, 1]]), 1),
        (np.int32([-1, 4, 2]), None),
        (np.int32([-100, 9, 2]), -100),
        (np.int32([1, 1]), 1),
        (np.int32([]), None),
    ],
)


def softmax_rows(labels):
    return scipy.special.softmax(normal(*labels.shape, 4), -1)


def reference(probs, labels, ignore_index, reduction, loss_of):
    """The loss, the one-hot rows, and each row's weight in the loss."""
    hot = labels[..., None] == np.arange(probs.shape[-1])
    counted = np.not_equal(labels, ignore_index)
    weights = counted / (max(1, np.sum(counted)) if reduction == "mean" else 1)
    losses = loss_of((probs * hot).sum(-1)) * weights
    return losses if reduction == "none" else losses.sum(), hot, weights[..., None]


@each_reduction
@each_labelling
@pytest.mark.parametrize("log_prob", [False, True])
def test_nll_loss(labels, ignore_index, reduction, log_prob):
    probs = softmax_rows(labels)
    fn = partial(ops.nll_loss, ignore_index=ignore_index, reduction=reduction, log_prob=log_prob)
    loss_of = np.negative if log_prob else lambda p: -np.log(np.maximum(p, 1e-7))
    loss, _, _ = reference(probs, labels, ignore_index, reduction, loss_of)
    assert_matches(evaluate(fn, probs, labels), loss)
    check_gradients(fn, probs, labels, wrt=[0])


@each_reduction
@each_labelling
def test_fused_loss(labels, ignore_index, reduction):
    probs = softmax_rows(labels)
    scale = normal(*labels.shape) if reduction == "none" else np.array(3.0)
    fn = partial(fused, ignore_index=ignore_index, reduction=reduction)
    loss, hot, weights = reference(
        probs, labels, ignore_index, reduction, lambda p: -np.log(p + 1e-7)
    )
    found_loss, found_dx = evaluate(fn, probs, labels, scale)
    assert_matches(found_loss, loss)
    assert_matches(found_dx, (probs - hot) * weights * scale[..., None])


def test_fused_gradient_is_that_of_the_logits():
    logits, labels = normal(2, 3, 4), np.int32([[0, 1, 2], [3, 1, 1]])
    (expected,) = gradients(
        lambda x, y: ops.nll_loss(ops.softmax(x, -1), y), logits, labels, seed=2.0, wrt=[0]
    )
    _, dx = evaluate(lambda x, y: fused(ops.softmax(x, -1), y, 2), logits, labels.reshape(6, 1))
    assert_matches(dx, expected)


def test_a_negative_ignore_index_matches_unsigned_labels():
    labels = np.int32([-100, 0]).astype(np.uint32)
    loss = evaluate(partial(ops.nll_loss, ignore_index=-100), np.full((2, 2), 0.5), labels)
    assert_matches(loss, np.log(2))


def test_ignored_rows_may_hold_nan():
    probs, labels = np.array([[np.nan, np.nan], [0.5, 0.5]]), np.int32([0, 1])
    loss, dx = evaluate(partial(fused, ignore_index=0), probs, labels)
    assert_matches(loss, np.log(2), 1e-6)
    assert_matches(dx, np.array([[0, 0], [0.5, -0.5]]))


@pytest.mark.parametrize(
    ("dtype", "floor", "gradient_floor"),
    [(np.float32, 1e-7, 1e-10), (np.float16, 6.104e-5, 6.104e-5)],
)
def test_a_probability_of_zero(dtype, floor, gradient_floor):
    probs, labels = dtype([[0, 1]]), np.int32([0])
    assert_matches(evaluate(ops.nll_loss, probs, labels), dtype(-np.log(floor)), 1e-6)
    (found,) = gradients(ops.nll_loss, probs, labels, seed=dtype(1), wrt=[0])
    assert_matches(found, dtype([[-1 / gradient_floor, 0]]), 1e-6)


@pytest.mark.parametrize(
    "fn", [ops.nll_loss, lambda *ts: fused(*ts)[0], lambda *ts: fused(*ts, loss_grad=1e5)[1]]
)
def test_float16_rounds_once(fn):
    labels = np.arange(50, dtype=np.int32) % 4
    assert_rounds_once(fn, softmax_rows(labels), labels)


@pytest.mark.parametrize(
    ("check", "build", "phrase"),
    [
        (assert_refused, lambda: ops.nll_loss(zeros(2, 3), ints(3)), r"shape \(2,\)"),
        (assert_refused, lambda: ops.nll_loss(zeros(2, 3), zeros(2)), "integers"),
        (assert_refused, lambda: ops.nll_loss(zeros(), ints()), "classes"),
        (assert_refused_late, lambda: ops.nll_loss(ints(2, 3), ints(2)), "needs floats"),
        (assert_refused_late, lambda: fused(zeros(2, 3), ints(3)), "3 labels for 2 rows"),
        (assert_refused_late, lambda: fused(zeros(2, 3), zeros(2)), "integers"),
        (assert_refused_late, lambda: fused(zeros(2, 3), ints(2), zeros(2)), "loss_grad"),
    ],
)
def test_errors(check, build, phrase):
    check(build, phrase)


@pytest.mark.parametrize("fn", [ops.nll_loss, fused])
def test_unknown_reduction(fn):
    with rs.Ir().main_graph, pytest.raises(ValueError, match="reduction"):
        fn(zeros(2, 3), ints(2), reduction="max")
