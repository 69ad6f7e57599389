from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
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


def operands(*shape):
    return normal(*shape), normal(shape[1], seed=1), normal(shape[1], seed=2)


def reference(x, weight, bias, group_of_channel, eps):
    y = np.zeros_like(x)
    for sample, channel in np.ndindex(x.shape[:2]):
        group = x[sample, group_of_channel == group_of_channel[channel]]
        normalised = (x[sample, channel] - group.mean()) / np.sqrt(group.var() + eps)
        y[sample, channel] = normalised * weight[channel] + bias[channel]
    return y


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 6), 1), ((1, 6), 2), ((2, 6), 6), ((2, 6, 2), 3), ((2, 2, 2, 3), 1), ((0, 4, 2), 2)],
)
def test_group_norm(shape, groups, interleaved):
    def fn(t, weight, bias):
        t.ir._settings.strided_channel_groups = interleaved
        return ops.group_norm(t, weight, bias, groups, eps=0.25)

    arrays, channels = operands(*shape), np.arange(shape[1])
    group_of_channel = channels % groups if interleaved else channels * groups // shape[1]
    assert_matches(evaluate(fn, *arrays), reference(*arrays, group_of_channel, 0.25))
    check_gradients(fn, *arrays)


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 4), (3, 1)])
def test_layer_norm(shape):
    arrays = operands(*shape)
    expected = reference(*arrays, np.zeros(shape[1]), 1e-5)
    assert_matches(evaluate(ops.layer_norm, *arrays), expected)
    check_gradients(ops.layer_norm, *arrays)


@pytest.mark.parametrize("shape", [(2, 0), (2, 3, 0)])
def test_groups_of_no_elements(shape):
    arrays = operands(*shape)
    found = gradients(ops.layer_norm, *arrays, seed=arrays[0])
    for gradient, array in zip(found, arrays, strict=True):
        assert_matches(gradient, np.zeros_like(array))


def test_a_large_mean_does_not_swamp_the_variance():
    x, weight, bias = np.float32([[9999, 10001]]), np.float32([1, 1]), np.float32([0, 0])
    assert_matches(evaluate(ops.layer_norm, x, weight, bias), np.float32([[-1, 1]]), 1e-5)


def test_batch_norm_inference():
    x, scale, bias = operands(2, 3, 4, 2)
    arrays = x, scale, bias, normal(3, seed=3), normal(3, seed=4) ** 2
    last = (np.moveaxis(x, 1, -1) - arrays[3]) / np.sqrt(arrays[4] + 0.5) * scale + bias
    fn = partial(ops.batch_norm_inference, epsilon=0.5)
    assert_matches(evaluate(fn, *arrays), np.moveaxis(last, -1, 1))
    assert_rounds_once(fn, *arrays)
    with pytest.raises(ProgramError, match="no gradient"):
        gradients(fn, *arrays, seed=x)


def test_float16_rounds_once():
    halves = [array.astype(np.float16) for array in (normal(4, 64, seed=5), *operands(4, 64))]
    assert_rounds_once(ops.layer_norm, *halves[1:])
    seed, *singles = (array.astype(np.float32) for array in halves)
    expected = gradients(ops.layer_norm, *singles, seed=seed)
    for found, wide in zip(
        gradients(ops.layer_norm, *halves[1:], seed=halves[0]), expected, strict=True
    ):
        assert_matches(found, wide.astype(np.float16))


def norm(t, channels, groups=1, dtype=rs.float32):
    return ops.group_norm(t, zeros(channels, dtype=dtype), zeros(channels, dtype=dtype), groups)


@pytest.mark.parametrize(
    ("check", "build", "phrase"),
    [
        (assert_refused_late, lambda: norm(zeros(4), 4), "axis for the samples"),
        (assert_refused_late, lambda: norm(zeros(), 4), "axis for the samples"),
        (assert_refused_late, lambda: norm(zeros(2, 4), 4, 3), "3 equal groups"),
        (assert_refused_late, lambda: norm(zeros(2, 4), 4, 0), "0 equal groups"),
        (assert_refused_late, lambda: norm(zeros(2, 3, 4), 4), r"shape \(3,\)"),
        (assert_refused_late, lambda: norm(zeros(2, 4), 4, dtype=rs.float16), "dtypes differ"),
        (assert_refused_late, lambda: norm(ints(2, 4), 4, dtype=rs.int32), "needs floats"),
        (assert_refused, lambda: ops.batch_norm_inference(zeros(2, 3), *[zeros(3)] * 4), "rank 3"),
        (assert_refused, lambda: ops.batch_norm_inference(zeros(2, 3, 1), *[zeros(2)] * 4), "3,"),
    ],
)
def test_errors(check, build, phrase):
    check(build, phrase)
