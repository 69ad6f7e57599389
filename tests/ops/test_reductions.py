import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import check_gradients, evaluate, gradients
from tests.ops.basic_cases import (
    assert_close,
    assert_late_error,
    assert_refused,
    assert_same,
    ints,
    normal,
    positive,
    zeros,
)

FORMULAS = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "max": np.max,
    "min": np.min,
    "median": lambda x, **how: np.quantile(x, 0.5, method="lower", **how),
    "l1": lambda x, **how: np.sum(abs(x), **how),
    "l2": lambda x, **how: np.sum(x**2, **how) ** 0.5,
    "sumsquare": lambda x, **how: np.sum(x**2, **how),
    "logsum": lambda x, **how: np.log(np.sum(x, **how)),
    "logsumexp": lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


def sample(name, *shape, dtype=np.float64):
    return (positive if name == "logsum" else normal)(*shape, dtype=dtype)


@pytest.mark.parametrize("name", FORMULAS)
def test_values(name):
    op, x = getattr(ops, name), sample(name, 2, 3, 4)
    cases = [(axis, keep) for axis in (None, 1, -1, (2, 0), ()) for keep in (False, True)]
    results = evaluate(lambda t: [op(t.T_, *case) for case in cases], x)
    for found, (axis, keepdims) in zip(results, cases, strict=True):
        assert_close(found, FORMULAS[name](x.T, axis=axis, keepdims=keepdims))
    assert_close(evaluate(op, sample(name)), FORMULAS[name](sample(name)))


@pytest.mark.parametrize("how", [(), (1,), ([2, 0], True), ([],)])
@pytest.mark.parametrize("name", FORMULAS)
def test_gradients(name, how):
    check_gradients(lambda t: getattr(ops, name)(t, *how), sample(name, 2, 3, 2))


@pytest.mark.parametrize("name", FORMULAS)
def test_scalars_and_empty_results_have_gradients(name):
    op = getattr(ops, name)
    check_gradients(op, sample(name))
    check_gradients(lambda t: op(t, 1), sample(name, 0, 2))


@pytest.mark.parametrize("name", [*FORMULAS, "cumsum"])
def test_float16_is_rounded_once(name):
    x, op = sample(name, 50, 4, dtype=np.float16), lambda t: getattr(ops, name)(t, 0)
    assert_same(evaluate(op, x), evaluate(op, x.astype(np.float32)).astype(np.float16))


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        (ops.sum, np.int32([2**31 - 1, 1]), -(2**31)),
        (ops.mean, np.int32([-3, -4]), -3),
        (ops.mean, np.full(70000, 2, np.float16), 2),
        (ops.prod, np.int32([-3, 4]), -12),
        (ops.l1, np.int32([-3, 4]), 7),
        (ops.sumsquare, np.int32([-3, 4]), 25),
        (ops.median, np.int32([4, 1, 3, 2]), 2),
        (ops.logsumexp, np.float32([1000, -np.inf]), 1000),
        (ops.logsumexp, np.float32([-np.inf]), -np.inf),
        (ops.logsumexp, np.float32([]), -np.inf),
        (ops.sum, np.float32([]), 0),
        (ops.prod, np.float32([]), 1),
        (ops.mean, np.float32([]), np.nan),
    ],
)
def test_exact_results(op, x, expected):
    assert_same(evaluate(op, x), np.array(expected, x.dtype))


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        (ops.max, [1, 3, 3], [0, 1, 1]),
        (ops.min, [1, 1, 3], [1, 1, 0]),
        (ops.median, [2, 2, 2], [0, 1, 0]),
        (ops.prod, [2, 0, 3], [0, 6, 0]),
        (ops.prod, [0, 0, 3], [0, 0, 0]),
        (ops.l2, [0, 0], [0, 0]),
    ],
)
def test_gradients_at_ties_and_zeros(op, x, expected):
    assert_same(gradients(op, np.float32(x), seed=np.float32(1))[0], np.float32(expected))


def test_float16_mean_gradient_of_more_elements_than_float16_can_count():
    (found,) = gradients(ops.mean, np.zeros(2**17, np.float16), seed=np.float16(2**10))
    assert_same(found, np.full(2**17, 2**-7, np.float16))


def test_argmax_and_argmin_take_the_first_along_axis_0():
    x = np.float32([[1, 5, 5], [1, 7, 0]])
    assert_same(evaluate(ops.argmax, x), np.int32([0, 1, 0]))
    assert_same(evaluate(ops.argmin, x), np.int32([0, 0, 1]))
    assert_same(evaluate(lambda t: ops.argmax(t, -1, True), x), np.int32([[1], [1]]))
    assert_same(evaluate(ops.argmin, x[1]), np.int32(2))


@pytest.mark.parametrize("dim", [0, -1])
def test_cumsum(dim):
    x = np.int32([[1, 2], [3, 4]])
    expected = [[1, 3], [3, 7]] if dim else [[1, 2], [4, 6]]
    assert_same(evaluate(lambda t: ops.cumsum(t, dim), x), np.int32(expected))
    check_gradients(lambda t: ops.cumsum(t, dim), normal(3, 4))


@pytest.mark.parametrize(("largest", "order"), [(True, [1, 3, 2]), (False, [0, 4, 2])])
def test_topk_sorts_and_puts_the_lowest_index_first(largest, order):
    x = np.uint32([[0, 9, 5, 9, 0]])
    values, indices = evaluate(lambda t: ops.topk(t, 3, -1, largest, False), x)
    assert_same(indices, np.int32([order]))
    assert_same(values, x[:, order])
    check_gradients(lambda t: ops.topk(t, 2, 0, largest, True)[0], normal(4, 3))


@pytest.mark.parametrize(("absolute", "counts"), [(False, [2, 1, 2]), (True, [1, 1, 3])])
def test_histogram_rounds_its_levels(absolute, counts):
    x = np.float16([-3, 0, 0.1, 1, 2])
    assert_same(evaluate(lambda t: ops.histogram(t, [0.1, 1], absolute), x), np.uint32(counts))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_lamb_square_is_float32(dtype):
    assert_same(evaluate(ops.lamb_square, np.array([[300, -400]], dtype)), np.float32(250000))


@pytest.mark.parametrize(
    ("build", "error", "match"),
    [
        (lambda: ops.sum(zeros(2), 1), ProgramError, r"sum\(.*\(2,\).*no axis 1"),
        (lambda: ops.mean(zeros(), 0), ProgramError, "no axis 0"),
        (lambda: ops.l1(zeros(2), [0, -1]), ProgramError, "duplicate"),
        (lambda: ops.max(zeros(0)), ProgramError, "empty axis"),
        (lambda: ops.argmax(zeros()), ProgramError, "no axis 0"),
        (lambda: ops.topk(zeros(2), 3, 0, True, True), ProgramError, "3 elements"),
        (lambda: ops.topk(zeros(), 1, 0, True, True), ProgramError, "no axis"),
        (lambda: ops.histogram(ints(2), [1], False), ProgramError, "floats"),
        (lambda: ops.histogram(zeros(2), [1, 1], False), ValueError, "rise strictly"),
        (lambda: ops.sum([1.0]), TypeError, "must be a Tensor"),
    ],
)
def test_errors_at_the_call(build, error, match):
    assert_refused(build, error, match)


def test_late_errors():
    assert_late_error(lambda: ops.cumsum(zeros(2), 1), "no axis 1")
    assert_late_error(lambda: ops.logsumexp(ints(2)), "needs floats")
    assert_late_error(lambda: ops.sum(zeros(2, dtype=rs.float8_143)), "float8")
