import operator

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
    built,
    ints,
    normal,
    positive,
    zeros,
)

BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "fmod": operator.mod,
}
SHAPES = [((2, 3), (2, 3)), ((2, 1, 3), (2, 1)), ((), (3,)), ((), ()), ((0, 3), (3,))]


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("name", BINARY)
def test_values_and_gradients(name, shapes):
    a, b = positive(*shapes[0]), positive(*shapes[1], seed=1)
    assert_close(evaluate(getattr(ops, name), a, b), BINARY[name](a, b))
    check_gradients(getattr(ops, name), a, b, wrt=[0] if name == "fmod" else None)


@pytest.mark.parametrize("name", BINARY)
def test_operators_wrap_host_data_on_either_side(name):
    x, other, op = positive(3), positive(3, seed=1), BINARY[name]
    found = evaluate(lambda t: [op(t, 2), op(2, t), op(t, other), op(other, t)], x)
    for result, operands in zip(found, [(x, 2), (2, x), (x, other), (other, x)], strict=True):
        assert_close(result, op(*operands))
    assert_refused(lambda: op(zeros(1), []), ValueError, "at least one element")


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (lambda t: t / 2, np.int32([-7, 7, -8]), [-3, 3, -4]),
        (lambda t: t / -2, np.int32([-7, 7]), [3, -3]),
        (lambda t: t % 3, np.int32([-7, 7]), [-1, 1]),
        (lambda t: t % -3, np.float32([-7, 7]), [-1, 1]),
        (lambda t: t * 0.5, np.int32([4]), [0]),
        (lambda t: t - 1, np.uint32([0]), [2**32 - 1]),
        (lambda t: t + 1, np.int32([2**31 - 1]), [-(2**31)]),
        (lambda t: t**2, np.int32([-3]), [9]),
        (lambda t: t**-1, np.int32([-1, 1, 2]), [-1, 1, 0]),
        (lambda t: t**3, np.float32([-2, 0.5]), [-8, 0.125]),
        (lambda t: t**0.5, np.float16([4]), [2]),
        (lambda t: 1 / t, np.float32([0]), [np.inf]),
        (lambda t: ops.increment_mod(t, 1.9, 3), np.int32([0, 2, -5]), [1, 0, -1]),
        (lambda t: ops.increment_mod(t, 1, 2**32 - 1), np.uint32([2**32 - 3]), [2**32 - 2]),
        (lambda t: (ops.increment_mod_(t, 0.5, 2), t)[1], np.float16([1, 1.75]), [1.5, 0.25]),
        (lambda t: ops.scaled_add(t, t, 3.0, -1.0), np.uint32([5]), [10]),
        (lambda t: ops.scaled_add(t, t, 2, -3), np.int32([2**24 + 1]), [-(2**24) - 1]),
    ],
)
def test_exact_results(fn, x, expected):
    assert_same(evaluate(fn, x), np.array(expected, x.dtype))


def test_only_plus_equals_mutates():
    def program(t):
        same = other = t
        same += 1
        other *= 2
        assert same is t
        return t, other

    assert_same(evaluate(program, np.float32([1])), np.float32([[2], [4]]))


def test_pow_gradient_at_zero_and_below():
    x = np.array([-2.0, 0.0, 2.0])
    for exponent in (0, 1, 2, 3):
        check_gradients(lambda t, e=exponent: t**e, x)


def test_maximum_gives_ties_the_whole_gradient():
    a, b, c = np.float32([[1, 5, 2], [3, 5, 0], [2, 0, 2]])
    assert_same(evaluate(ops.maximum, a, b, c), np.float32([3, 5, 2]))
    assert_same(evaluate(ops.maximum, a), a)
    found = gradients(ops.maximum, a, b, c, seed=np.float32([1, 2, 3]))
    assert_same(found, np.float32([[0, 2, 3], [1, 2, 0], [0, 0, 3]]))
    check_gradients(ops.maximum, normal(4), normal(4, seed=1))


def test_add_n_is_a_balanced_tree_that_rounds_each_sum():
    assert_same(evaluate(lambda *ts: ops.add_n(ts), *np.float16([2048, 1, 1, 1, 1])), np.half(2050))
    xs = [normal(*shape) for shape in [(3,), (), (2, 1), (2, 3), (1, 1, 3)]]
    for count in range(1, 6):
        assert_close(evaluate(lambda *ts: ops.add_n(ts), *xs[:count]), sum(xs[:count]))
    check_gradients(lambda *ts: ops.add_n(ts), *xs)


@pytest.mark.parametrize("op", [ops.scaled_add, ops.scaled_add_])
@pytest.mark.parametrize("a", [1.0, 0.5, "tensor"])
@pytest.mark.parametrize("b", [1.0, -2.0, "tensor"])
def test_scaled_add_takes_every_mix_of_factors(op, a, b):
    x, y = normal(2, 3, dtype=np.float32), normal(2, 3, dtype=np.float16, seed=1)

    def program(x, y, f):
        return op(x, y, f if a == "tensor" else a, f if b == "tensor" else b), x

    result, after = evaluate(program, x, y, np.float16(3))
    expected = (3 if a == "tensor" else a) * x + (3 if b == "tensor" else b) * y.astype(float)
    assert_close(result, expected, np.float32)
    assert_same(after, result if op is ops.scaled_add_ else x)


def test_scaled_add_rounds_float16_once_and_may_read_what_it_writes():
    x = np.float16([60000, 1])
    assert_same(evaluate(lambda t: ops.scaled_add_(t, t, 4, -3), x), x)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.complex128])
def test_where_selects_exactly(dtype):
    condition, a, b = np.float32([[0], [0.5]]), np.array([1, 0, 5], dtype), np.array(3, dtype)
    if a.dtype.kind == "f":
        a[:] = np.nan, -np.inf, -0.0
    assert evaluate(ops.where, condition, a, b).tobytes() == np.where(condition, a, b).tobytes()


def test_where_gradients():
    check_gradients(ops.where, normal(2, 3) > 0, normal(3), normal(2, 1), wrt=[1, 2])
    check_gradients(ops.where, np.array(True), normal(), normal(seed=1), wrt=[1, 2])


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, i: ops.equal(x, x), [1, 1, 1, 0]),
        (lambda x, i: ops.greater(i, rs.constant(1)), [0, 1, 0, 0]),
        (lambda x, i: x & i, [0, 1, 0, 1]),
        (lambda x, i: x | i, [0, 1, 1, 1]),
        (lambda x, i: 1 & i, [0, 1, 0, 1]),
        (lambda x, i: ~x, [1, 0, 0, 0]),
        (lambda x, i: ops.isnan(x), [0, 0, 0, 1]),
        (lambda x, i: ops.isinf(x), [0, 0, 1, 0]),
        (lambda x, i: ops.isfinite(x), [1, 1, 0, 0]),
    ],
)
def test_logic(fn, expected):
    x, i = np.float16([0, 0.5, -np.inf, np.nan]), np.int32([0, 2, 0, 1])
    assert_same(evaluate(fn, x, i), np.array(expected, bool))


@pytest.mark.parametrize(
    ("fn", "meta_shape"),
    [
        (lambda shard: zeros() * shard, (6,)),
        (lambda shard: ops.add_(zeros(3), shard), (6,)),
        (lambda shard: ops.where(zeros(3), zeros(), shard), (6,)),
        (lambda shard: ops.scaled_add(shard, zeros(3)), (6,)),
        (lambda shard: ops.cast(shard, rs.float16), (6,)),
        (lambda shard: ops.equal(shard, shard), ()),
        (lambda shard: ops.sum(shard, []), ()),
        (lambda shard: shard.flatten(), ()),
    ],
)
def test_meta_shapes(fn, meta_shape):
    assert built(lambda: fn(zeros(3, meta_shape=(6,)))).meta_shape == meta_shape


@pytest.mark.parametrize(
    ("build", "error", "match"),
    [
        (lambda: ops.add(zeros(2), 1), TypeError, "rhs must be a Tensor"),
        (lambda: zeros(2) + zeros(3), ProgramError, r"add\(.*\(2,\).*\(3,\).*broadcast"),
        (lambda: zeros(2) * ints(2), ProgramError, "dtypes differ"),
        (lambda: ints(2) ** 0.5, ProgramError, "dtypes differ"),
        (lambda: zeros(1, meta_shape=(2,)) - zeros(1, meta_shape=(3,)), ProgramError, "shards"),
        (lambda: ops.maximum(zeros(2), zeros(1)), ProgramError, "one shape"),
        (lambda: ops.where(zeros(2), zeros(2), ints(2)), ProgramError, "dtypes differ"),
        (lambda: ops.where(zeros(3), zeros(2), zeros(2)), ProgramError, "broadcast"),
        (lambda: ops.greater(zeros(3), zeros(2)), ProgramError, "broadcast"),
        (lambda: ops.scaled_add(zeros(2), zeros(2), "2"), TypeError, "a must be a number"),
        (lambda: ops.increment_mod(ints(), ints(), 2), TypeError, "increment must be a number"),
        (lambda: ops.add_n([]), ValueError, "at least one"),
    ],
)
def test_errors_at_the_call(build, error, match):
    assert_refused(build, error, match)


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: ops.add_(zeros(1), zeros(2)), "larger"),
        (lambda: ops.equal(zeros(2), ints(2)), "dtypes differ"),
        (lambda: -zeros(2, dtype=rs.bool), "not bool"),
        (lambda: ops.scaled_add(zeros(2), zeros(1)), "does not broadcast"),
        (lambda: ops.scaled_add(zeros(2), zeros(2), zeros(2)), "scalar"),
        (lambda: ops.scaled_add(ints(2), zeros(2)), "only floats"),
        (lambda: ops.scaled_add_(rs.constant([1.0]), zeros(1)), "constant"),
    ],
)
def test_late_errors(build, match):
    assert_late_error(build, match)
