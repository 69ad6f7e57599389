from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._tiles import Target, columns
from replicasim.ops._indexing.gather import Gather
from tests.harness import check_gradients, evaluate, gradients
from tests.ops.nn_checks import (
    assert_matches,
    assert_refused,
    assert_refused_late,
    ints,
    normal,
    zeros,
)


def take_or_zero(table, indices, axis):
    extent = table.shape[axis]
    padded = np.insert(table, extent, 0, axis)
    return np.take(padded, np.where((indices >= 0) & (indices < extent), indices, extent), axis)


@pytest.mark.parametrize(
    "indices",
    [
        np.int32(1),
        np.uint32([[1, 0], [1, 1]]),
        np.int32([-1, 1, 4, 1, -(2**31)]),
        np.uint32([2**32 - 1]),
        np.int32([]),
    ],
)
@pytest.mark.parametrize(
    ("shape", "axis"), [((3,), 0), ((3, 4), 0), ((2, 3, 2), -2), ((2, 3), 1), ((0, 2), 0)]
)
def test_gather(shape, axis, indices):
    table, fn = normal(*shape), partial(ops.gather, axis=axis)
    assert_matches(evaluate(fn, table, indices), take_or_zero(table, indices, axis))
    check_gradients(fn, table, indices, wrt=[0])


@pytest.mark.parametrize("view", [lambda t: t.transpose((2, 0, 1)), lambda t: t[:, ::-1, 1:]])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_from_a_view(view, axis):
    table, indices = normal(2, 3, 4), np.int32([[1, 7], [0, 1]])
    found = evaluate(lambda t, i: ops.tied_gather(view(t), i.T, axis), table, indices)
    assert_matches(found, take_or_zero(view(table), indices.T, axis))


@pytest.mark.parametrize("dtype", [rs.bool, rs.int8, rs.float16, rs.float8_143])
def test_gather_moves_any_dtype(dtype):
    table = np.ones(3, dtype.as_numpy())
    found = evaluate(partial(ops.gather, zero_OOR=True), table, np.int32([2, 3]))
    assert found.dtype == table.dtype
    assert found.tobytes() == table[:1].tobytes() + bytes(table.itemsize)


def test_a_float16_gradient_is_summed_in_float32():
    table, indices = np.zeros((1, 2), np.float16), np.zeros(3000, np.int32)
    (found,) = gradients(ops.gather, table, indices, seed=np.ones((3000, 2), np.float16), wrt=[0])
    assert_matches(found, np.float16([[3000, 3000]]))


def test_only_the_table_asks_for_columns():
    spec = rs.TensorSpec((64, 48), rs.float32)
    assert Gather(1).layout(0, spec, Target(), 3) == columns((64, 48), 4, Target(), 3, axis=1)
    assert Gather(1).layout(1, spec, Target(), 3) is None


@pytest.mark.parametrize("axis", [1, 2, -1])
@pytest.mark.parametrize("indices", [np.uint32([1, 0]), np.int32([[[0, 0, 3]], [[-1, 1, 2]]])])
def test_groupedgather(axis, indices):
    table, fn = normal(2, 3, 2, 3), partial(ops.groupedgather, axis=axis, group_size=2)
    expected = [take_or_zero(table[g], indices[g], axis % 4 - 1) for g in range(2)]
    assert_matches(evaluate(fn, table, indices), np.stack(expected))
    check_gradients(fn, table, indices, wrt=[0])


def test_one_group_is_gather():
    table, indices = normal(3, 2), np.int32([2, 0])
    assert_matches(evaluate(ops.groupedgather, table, indices), table[indices])


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("source", [rs.constant, rs.variable])
def test_onehot(axis, source):
    indices, values = np.int32([[0, 2], [-1, 3]]), np.array([-2.0, 5.0])
    rows = np.array([[[5.0, -2, -2], [-2, -2, 5]], [[-2, -2, -2], [-2, -2, -2]]])
    found = evaluate(lambda t, v: ops.onehot(t, source(3, rs.int32), v, axis), indices, values)
    assert_matches(found, np.moveaxis(rows, -1, axis))
    check_gradients(lambda t, v: ops.onehot(t, rs.constant([3]), v, axis), indices, values, wrt=[1])


def onehot(classes, values=2, axis=0):
    return ops.onehot(ints(2), classes, zeros(values), axis)


@pytest.mark.parametrize(
    ("check", "build", "phrase"),
    [
        (assert_refused, lambda: ops.gather(zeros(2), ints(2), 1), "no axis 1"),
        (assert_refused_late, lambda: ops.gather(zeros(2), zeros(2)), "integers"),
        (assert_refused, lambda: ops.groupedgather(zeros(2, 3), ints(2), 0, 2), "axis 0"),
        (assert_refused, lambda: ops.groupedgather(zeros(2, 3), ints(3), 1, 2), "leading axis"),
        (assert_refused, lambda: onehot(ints() + 1), "constant or a variable"),
        (assert_refused, lambda: onehot(ints(2)), "one element"),
        (assert_refused, lambda: onehot(rs.constant(-1)), "-1 classes"),
        (assert_refused, lambda: onehot(ints(), axis=2), "no axis 2"),
        (assert_refused_late, lambda: onehot(ints(), values=3), "off, then on"),
    ],
)
def test_errors(check, build, phrase):
    check(build, phrase)
