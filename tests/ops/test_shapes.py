import itertools

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import check_gradients, evaluate
from tests.ops.basic_cases import assert_refused, assert_same, built, ints, normal, zeros

X = normal(2, 1, 4)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda t: t.reshape([-1, 2]), X.reshape(4, 2)),
        (lambda t: t.T_.reshape_((2, 4)), X.T.reshape(2, 4)),
        (lambda t: t.flatten(), X.ravel()),
        (lambda t: t.T.flatten_(), X.T.ravel()),
        (lambda t: t.transpose((-1, 0, 1)), X.transpose(2, 0, 1)),
        (ops.squeeze, X[:, 0]),
        (lambda t: ops.squeeze(t, [-2]), X[:, 0]),
        (lambda t: ops.concat([t, t[:, :, :1]], -1), np.concatenate([X, X[:, :, :1]], -1)),
        (lambda t: ops.concat_(iter([t, -t])), np.concatenate([X, -X])),
        (lambda t: ops.split(t, 2, -1)[1], X[:, :, 2:]),
        (lambda t: ops.split(t, [1, 3], 2)[1], X[:, :, 1:]),
        (lambda t: ops.subsample(t, np.array([1, 1, 3])), X[:, :, ::3]),
        (lambda t: ops.subsample(t, 2), X[::2]),
        (lambda t: ops.slice(t, 1), X[1:]),
        (lambda t: ops.slice_(t, [None, 0], [0, 1], [-2, None], [-1, 0]), X[:1, :, :0:-2]),
        (lambda t: t[-1], X[-1]),
        (lambda t: t[np.int64(1), 0, -2], X[1, 0, -2]),
        (lambda t: t[::-1, 0, 1::2], X[::-1, 0, 1::2]),
        (lambda t: t[1:1], X[1:1]),
        (lambda t: t[[1, 1, 0]], X[[1, 1, 0]]),
        (lambda t: t[[True, False, False, True]], X * [1, 0, 0, 1]),
        (lambda t: t.reshape((4, 2)).diag(), X.reshape(4, 2).diagonal()),
        (lambda t: t.reshape((2, 4)).diag(), X.reshape(2, 4).diagonal()),
    ],
)
def test_values_and_gradients(fn, expected):
    assert_same(evaluate(fn, X), expected)
    check_gradients(fn, X)


def test_slices_follow_python():
    x, bounds = np.arange(4, dtype=np.int32), [None, -9, -2, 0, 3, 9]
    cases = list(itertools.product(bounds, bounds, [1, 3, -1, -2]))
    results = evaluate(lambda t: [ops.slice(t, *case) for case in cases], x)
    for found, case in zip(results, cases, strict=True):
        assert_same(found, x[slice(*case)])


def test_a_slice_without_bounds_is_its_input():
    assert built(lambda: ops.slice(t := zeros(2), axis=0) is t)


@pytest.mark.parametrize(
    ("fn", "shares"),
    [
        (lambda t: t.T_.reshape_((8,)), True),
        (lambda t: t.flatten_(), True),
        (lambda t: ops.slice_(t, step=-1), True),
        (lambda t: ops.concat_([t, t + 1]), True),
        (lambda t: t.detach_(), True),
        (lambda t: t.reshape(t.shape), False),
        (lambda t: t.transpose((0, 1, 2)), False),
        (lambda t: t[:], False),
        (lambda t: ops.concat([t]), False),
        (lambda t: ops.split(t, 1)[0], False),
        (lambda t: ops.squeeze(t, []), False),
        (lambda t: t.detach(), False),
        (ops.identity, False),
        (lambda t: ops.print_tensor(t, print_self=False), False),
    ],
)
def test_only_views_pass_a_write_on(fn, shares):
    def program(t):
        result = fn(t)
        result += 1
        return t

    assert_same(evaluate(program, X), X + shares)


@pytest.mark.parametrize(
    ("build", "error", "match"),
    [
        (lambda: zeros(4).reshape((0, 4)), ValueError, r"Invalid shape value.*\(0, 4\)"),
        (lambda: zeros(4).reshape([-1, -1]), ValueError, r"at most one '-1'.*\[-1, -1\]"),
        (lambda: zeros(4).reshape((3, -1)), ProgramError, "do not fill"),
        (lambda: zeros(2, 2).transpose((0, 2)), ValueError, r"must be less than rank 2.*\(2,\)"),
        (lambda: zeros(2, 2).transpose((0,)), ProgramError, "permutation"),
        (lambda: ops.squeeze(zeros(1, 2), [1]), ValueError, "extent 1"),
        (lambda: ops.squeeze(zeros(1, 2), [0, -2]), ValueError, "duplicate"),
        (lambda: ops.concat([zeros(1), ints(1)]), TypeError, "must have the same type:"),
        (lambda: ops.concat([zeros(1, 2), zeros(1)], 1), ProgramError, "must agree"),
        (lambda: ops.concat([zeros(1)], 1), ProgramError, "no axis"),
        (lambda: ops.split(zeros(3), 2), ValueError, "equal parts"),
        (lambda: ops.split(zeros(3), [1, 1]), ProgramError, "sizes"),
        (lambda: ops.subsample(zeros(3), [1, 1]), ValueError, "strides"),
        (lambda: ops.subsample(zeros(3), 0), ProgramError, "positive"),
        (lambda: ops.slice(zeros(3, 3), [0, 0], [1]), ValueError, "one length"),
        (lambda: ops.slice(zeros(3), 0, axis=1), ProgramError, "no axis"),
        (lambda: zeros(3)[3], IndexError, "out of range"),
        (lambda: zeros(3)[True], TypeError, "An index must be"),
        (lambda: zeros(3)[rs.constant(1.0)], TypeError, "An index must be"),
        (lambda: zeros(3).diag(), ValueError, "matrix"),
    ],
)
def test_errors(build, error, match):
    assert_refused(build, error, match)


def test_a_range_indexes_like_a_list():
    assert_same(evaluate(lambda t: t[range(1, -1, -1)], X), X[[1, 0]])
