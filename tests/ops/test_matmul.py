import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._tiles import Target, blocks
from replicasim.ops._math.matmul import Matmul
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

SHAPES = [
    ((3, 4), (4, 2), "ik,kj->ij"),
    ((4,), (4,), "k,k"),
    ((1,), (1,), "k,k"),
    ((4,), (4, 2), "k,kj->j"),
    ((3, 4), (4,), "ik,k->i"),
    ((3, 1), (1, 2), "ik,kj->ij"),
    ((2, 3, 4), (4,), "bik,k->bi"),
    ((4,), (2, 4, 3), "k,bkj->bj"),
    ((4,), (1, 4, 3), "k,bkj->bj"),
    ((2, 3, 4), (4, 2), "bik,kj->bij"),
    ((3, 4), (2, 4, 2), "ik,bkj->bij"),
    ((2, 3, 4), (1, 1, 4, 2), "...ik,...kj"),
    ((2, 1, 2, 3), (3, 3, 2), "...ik,...kj"),
    ((0, 3), (3, 2), "ik,kj->ij"),
    ((2, 3, 0), (0, 2), "bik,kj->bij"),
    ((3, 2), (0, 2, 2), "ik,bkj->bij"),
]


@pytest.mark.parametrize(("left", "right", "formula"), SHAPES)
def test_values_and_gradients(left, right, formula):
    a, b = normal(*left), normal(*right, seed=1)
    assert_matches(evaluate(ops.matmul, a, b), np.einsum(formula, a, b))
    check_gradients(ops.matmul, a, b)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a[0].T @ b.T,
        lambda a, b: a.transpose((1, 0, 2)) @ b,
        lambda a, b: a[:, ::2, ::-1] @ b[:, 1::3],
        lambda a, b: a @ a.transpose((0, 2, 1)),
        lambda a, b: b @ b.T,
    ],
)
@pytest.mark.parametrize("extent", [4, 70])
def test_views_as_operands(product, extent):
    a, b = normal(2, extent, extent), normal(extent, extent)
    assert_matches(evaluate(product, a, b), product(a, b))


@pytest.mark.parametrize("left", [(1, 1), (3, 1), (3, 2), (1, 2)])
@pytest.mark.parametrize("columns", [1, 3])
def test_zero_times_nan_is_nan(left, columns):
    for x, y in [(0.0, np.nan), (np.nan, 0.0)]:
        found = evaluate(ops.matmul, np.full(left, x), np.full((left[1], columns), y))
        assert np.isnan(found).all()


def test_float16_rounds_once():
    assert_rounds_once(ops.matmul, normal(3, 200), normal(200, 5))


def test_a_wider_output_type_skips_float16():
    def widened(a, b):
        return ops.matmul(a, b, output_type=rs.float32)

    a, b = np.float16([[300, 1]]), np.float16([[300], [1]])
    assert_matches(evaluate(widened, a, b), np.float32([[90001]]))
    of_a, of_b = gradients(widened, a / 300, b / 300, seed=np.float32([[2]]))
    assert_matches(of_a, b.T / 300 * 2)
    assert_matches(of_b, a.T / 300 * 2)


def test_asks_for_blocks():
    spec = rs.TensorSpec((64, 48), rs.float32)
    for index in (0, 1):
        wish = Matmul(rs.float32).layout(index, spec, Target(), 3)
        assert wish == blocks((64, 48), 4, Target(), 3)


@pytest.mark.parametrize(
    ("check", "build", "phrase"),
    [
        (assert_refused, lambda: zeros() @ zeros(2), "scalar"),
        (assert_refused, lambda: zeros(2, 3) @ zeros(4, 2), "3 and 4"),
        (assert_refused, lambda: zeros(2, 1, 1) @ zeros(3, 1, 1), "broadcast"),
        (assert_refused, lambda: zeros(2) @ zeros(2, dtype=rs.float8_143), "float8"),
        (assert_refused_late, lambda: zeros(2) @ zeros(2, dtype=rs.float16), "dtypes differ"),
        (assert_refused_late, lambda: ints(2) @ ints(2), "needs floats"),
        (assert_refused_late, lambda: ops.matmul(zeros(2), zeros(2), None, rs.int32), "int32"),
    ],
)
def test_errors(check, build, phrase):
    check(build, phrase)


def test_partials_are_validated():
    ir = rs.Ir()
    with ir.main_graph:
        t = zeros(2)
        with pytest.raises(ValueError, match="partials_type"):
            ops.matmul(t, t, partials_type=rs.int32)
        ir._settings.matmul_partials = "HALF"
        ops.matmul(t, t)
        ir._settings.matmul_partials = "double"
        ops.matmul(t, t, partials_type=rs.float16)
        with pytest.raises(ValueError, match="partialsTypeMatMuls"):
            ops.matmul(t, t)
