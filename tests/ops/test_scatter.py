import operator
from functools import partial

import numpy as np
import pytest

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

COMBINE = {"sum": operator.add, "min": min, "max": max, "none": lambda old, new: new}


def reference(start, indices, data, axis, reduction="none", start_counts=True):
    result, written = start.copy(), set()
    for source in np.ndindex(indices.shape):
        if 0 <= indices[source] < result.shape[axis]:
            target = list(source)
            target[axis] = indices[source]
            target, value = tuple(target), data[source]
            combines = start_counts or target in written
            result[target] = COMBINE[reduction](result[target], value) if combines else value
            written.add(target)
    return result


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(
    "indices",
    [np.uint32([[2, 0, 1], [0, 1, 2]]), np.int32([[-1, 2], [1, 7]]), np.zeros((0, 2), np.int32)],
)
def test_scatter(indices, axis):
    t, values, fn = normal(3, 4), normal(2, 3), partial(ops.scatter, axis=axis)
    assert_matches(evaluate(fn, t, indices, values), reference(t, indices, values, axis))
    check_gradients(fn, t, indices, values, wrt=[0, 2])


@pytest.mark.parametrize("dtype", [np.int8, np.float16, rs.float8_152.as_numpy()])
def test_the_last_of_repeated_indices_wins(dtype):
    values = np.arange(1, 4).astype(dtype)
    found = evaluate(ops.scatter, np.zeros(2, dtype), np.int32([1, 1, 1]), values)
    assert found.tobytes() == np.array([0, 3]).astype(dtype).tobytes()


@pytest.mark.parametrize("reduction", COMBINE)
@pytest.mark.parametrize("has_initial", [False, True])
@pytest.mark.parametrize(
    ("indices", "broadcasts"),
    [
        (np.int32([[0, 0, 3], [-1, 4, 1]]), True),
        (np.uint32([3, 1, 3]), True),
        (np.int32([[2, 0, 1]]), True),
        (np.int32([[2, 2]]), False),
    ],
)
def test_scatter_reduce(reduction, has_initial, indices, broadcasts):
    def fn(indices, data, initial=None):
        return ops.scatter_reduce(data, indices, reduction, initial, -1, 4, broadcasts)

    data = normal(2, 3)
    full = np.broadcast_to(indices, data.shape) if broadcasts else indices
    start = normal(2, 4) if has_initial else np.zeros((len(full), 4))
    arrays = [indices, data, start][: 2 + has_initial]
    assert_matches(evaluate(fn, *arrays), reference(start, full, data, 1, reduction, has_initial))
    # An element that is overwritten still gets a gradient, which differences cannot show.
    overwritten = reduction == "none" and any(len(set(row)) < len(row) for row in full)
    if wrt := list(range(1 + overwritten, len(arrays))):
        check_gradients(fn, *arrays, wrt=wrt)


def test_every_tie_gets_the_whole_gradient():
    fn = partial(ops.scatter_reduce, reduction="max", axis_size=1)
    (found,) = gradients(fn, np.array([2.0, 1, 2]), np.int32([0, 0, 0]), seed=[5.0], wrt=[0])
    assert_matches(found, np.array([5.0, 0, 5]))


def test_float16_rounds_once():
    fn = partial(ops.scatter_reduce, reduction="sum", axis_size=2)
    assert_rounds_once(fn, normal(500), np.arange(500, dtype=np.int32) % 2)


@pytest.mark.parametrize(
    ("check", "build", "phrase"),
    [
        (assert_refused, lambda: ops.scatter(zeros(3), ints(3), zeros(2)), "exceed the values"),
        (assert_refused, lambda: ops.scatter(zeros(3), ints(1, 1), zeros(2)), "exceed the values"),
        (assert_refused, lambda: ops.scatter(zeros(3), ints(2), zeros(2), 1), "no axis 1"),
        (assert_refused_late, lambda: ops.scatter(zeros(2, 2), ints(2), zeros(2, 2)), "one rank"),
        (assert_refused_late, lambda: ops.scatter(zeros(2, 1), ints(2, 2), zeros(2, 2)), "result"),
        (assert_refused_late, lambda: ops.scatter(zeros(2), zeros(2), zeros(2)), "integers"),
        (assert_refused_late, lambda: ops.scatter(zeros(2), ints(2), ints(2)), "dtypes differ"),
        (assert_refused, lambda: ops.scatter_reduce(zeros(2, 3), ints(3), "sum", None, 0, 4), "2"),
    ],
)
def test_errors(check, build, phrase):
    check(build, phrase)


@pytest.mark.parametrize(
    ("reduction", "axis_size", "phrase"), [("mean", 2, "reduction"), ("sum", None, "axis_size")]
)
def test_bad_arguments(reduction, axis_size, phrase):
    with rs.Ir().main_graph, pytest.raises(ValueError, match=phrase):
        ops.scatter_reduce(zeros(2), ints(2), reduction, axis_size=axis_size)
