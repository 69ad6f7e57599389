from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import check_gradients, evaluate, store
from tests.ops.nn_checks import (
    assert_matches,
    assert_refused,
    assert_refused_late,
    ints,
    normal,
    zeros,
)


def window(shape, index, axes, sizes):
    entries = [np.arange(extent) for extent in shape]
    for start, axis, size in zip(index.flat, axes, sizes, strict=True):
        entries[axis] = (int(start) + np.arange(size)) % shape[axis]
    return np.ix_(*entries)


@pytest.mark.parametrize(
    ("index", "axes", "sizes"),
    [
        (np.int32(1), [0], [1]),
        (np.uint32([1]), [1], [2]),
        (np.int32([3]), [1], [4]),
        (np.int32([[3], [2]]), [1, 0], [3, 2]),
        (np.int32([-1, 9]), [0, 1], [1, 2]),
        (np.int32(2), [1], [0]),
        (np.int32([]), [], []),
    ],
)
def test_values_and_gradients(index, axes, sizes):
    t, options = normal(3, 4), {"axes": axes, "sizes": sizes, "no_overlap": False}
    where = window(t.shape, index, axes, sizes)
    assert_matches(evaluate(partial(ops.dynamic_slice, **options), t, index), t[where])
    check_gradients(partial(ops.dynamic_slice, **options), t, index, wrt=[0])

    update, expected = normal(*t[where].shape, seed=1), t.copy()
    expected[where] = update
    for fn in (ops.dynamic_update, ops.dynamic_update_):
        assert_matches(evaluate(partial(fn, **options), t, index, update), expected)
    check_gradients(partial(ops.dynamic_update, **options), t, index, update, wrt=[0, 2])


def test_an_update_may_lack_the_leading_axis():
    fn = partial(ops.dynamic_update, axes=[0], sizes=[1], no_overlap=True)
    arrays = np.zeros((2, 2)), np.int32(1), np.array([3.0, 4])
    assert_matches(evaluate(fn, *arrays), np.array([[0.0, 0], [3, 4]]))
    check_gradients(fn, *arrays, wrt=[0, 2])


def test_in_place_through_a_view_at_a_moving_index():
    ir = rs.Ir()
    with ir.main_graph:
        table, index = rs.variable(np.zeros((2, 3), np.int32)), rs.variable(0, rs.int32)
        ops.dynamic_update_(table.transpose_(), index, index + np.int32([1, 10]), [0], [1], True)
        column = store(ops.dynamic_slice(table, index, [1], [1], True))
        index += 1
    with rs.Session(ir) as session:
        assert [session.run()[column][0, 0] for _ in range(4)] == [1, 2, 3, 4]
        assert session.get_tensor_data(table).tolist() == [[4, 2, 3], [13, 11, 12]]


def test_the_update_may_overlap_its_target():
    def rotate(t, index):
        return ops.dynamic_update_(t, index, t, [0], [3], False)

    assert evaluate(rotate, np.int32([1, 2, 3]), np.int32(1)).tolist() == [3, 1, 2]


def test_a_constant_is_left_alone():
    def update(index, value):
        t = rs.constant([1, 2], rs.int32)
        return ops.dynamic_update_(t, index, value, [0], [1], True), t + 0

    assert np.array_equal(evaluate(update, np.int32(0), np.int32(9)), [[9, 2], [1, 2]])


def sliced(index, axes, sizes):
    return ops.dynamic_slice(zeros(3, 4), index, axes, sizes, True)


def updated(update):
    return ops.dynamic_update(zeros(3, 4), ints(), update, [0], [2], True)


@pytest.mark.parametrize(
    ("check", "build", "phrase"),
    [
        (assert_refused, lambda: sliced(ints(), [2], [1]), "no axis 2"),
        (assert_refused, lambda: sliced(ints(), [0], [1, 1]), "each with a size"),
        (assert_refused, lambda: sliced(ints(2), [0, 0], [1, 1]), "distinct"),
        (assert_refused_late, lambda: sliced(ints(2), [0], [1]), "one element for each"),
        (assert_refused_late, lambda: sliced(zeros(), [0], [1]), "integers"),
        (assert_refused_late, lambda: sliced(ints(), [0], [4]), "larger"),
        (assert_refused_late, lambda: updated(zeros(4)), "window's shape"),
        (assert_refused_late, lambda: updated(ints(2, 4)), "dtypes differ"),
    ],
)
def test_errors(check, build, phrase):
    check(build, phrase)
