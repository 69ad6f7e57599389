from functools import partial

import numpy as np
import pytest
import scipy.special

from replicasim import ops
from replicasim._ir.node import apply
from replicasim.errors import ProgramError
from replicasim.ops._nn.softmax import SoftmaxGrad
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

last_axis = partial(ops.softmax, axis=-1)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4,), 0), ((3, 1), 1), ((2, 3, 4), 0), ((2, 3, 4), 1), ((2, 3, 4), -1), ((0, 3), 1)],
)
def test_values_and_gradients(shape, axis):
    x, fn = normal(*shape), partial(ops.softmax, axis=axis)
    axes = tuple(range(x.ndim)[axis:])
    assert_matches(evaluate(fn, x), np.exp(x) / np.exp(x).sum(axes, keepdims=True))
    check_gradients(fn, x)


def test_rows_of_no_elements():
    assert evaluate(last_axis, normal(3, 0)).shape == (3, 0)


def test_extreme_rows_leave_the_others_alone():
    x = np.float32([[1e4, 1e4], [-1e4, -1e4], [-np.inf, 0], [1, np.nan]])
    expected = np.float32([[0.5, 0.5], [0.5, 0.5], [0, 1], [np.nan, np.nan]])
    assert_matches(evaluate(last_axis, x), expected)


def test_long_rows_keep_their_digits():
    x = np.full((2, 1_000_000), -2.3, np.float32)
    x[:, 0] = 0
    expected = scipy.special.softmax(x.astype(float), -1)
    np.testing.assert_allclose(evaluate(last_axis, x), expected, rtol=2e-6)


def test_float16_rounds_once():
    assert_rounds_once(last_axis, normal(3, 100))


def test_errors():
    assert_refused(lambda: ops.softmax(zeros(2, 3), 2), "no axis 2")
    assert_refused_late(lambda: ops.softmax(ints(2), 0), "needs floats")


def test_a_second_derivative_is_refused():
    x = normal(3)
    with pytest.raises(ProgramError, match="no gradient of its own"):
        gradients(lambda g, y: apply(SoftmaxGrad(0), g=g, y=y), x, x, seed=x)
