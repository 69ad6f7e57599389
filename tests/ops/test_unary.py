import math

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._kernels.blocked import BLOCK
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

erf = np.vectorize(math.erf, otypes=[float])
FORMULAS = {
    "negate": lambda x: 0 - x,
    "abs": lambda x: np.maximum(x, -x),
    "sqrt": lambda x: x**0.5,
    "exp": lambda x: math.e**x,
    "log": lambda x: np.log10(x) / math.log10(math.e),
    "log2": np.log2,
    "sin": lambda x: np.exp(1j * x).imag,
    "cos": lambda x: np.exp(1j * x).real,
    "ceil": lambda x: -(-x // 1),
    "floor": lambda x: x // 1,
    "sign": lambda x: x / abs(x),
    "tanh": lambda x: np.sinh(x) / np.cosh(x),
    "relu": lambda x: (x + abs(x)) / 2,
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "geluerf": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "swish": lambda x: x / 2 * (1 + np.tanh(x / 2)),
}
IN_PLACE = ["exp", "relu", "gelu", "geluerf", "swish"]
FLOAT_ONLY = [*IN_PLACE, "sqrt", "log", "log2", "sin", "cos", "tanh"]


def sample(name, *shape, dtype=np.float64):
    return (positive if name in ("sqrt", "log", "log2") else normal)(*shape, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_values(name, dtype):
    op = getattr(ops, name)
    xs = [sample(name, *shape, dtype=dtype) for shape in [(3, 4), (), (0, 2)]]
    *results, strided = evaluate(lambda *ts: [*map(op, ts), op(ts[0].T_)], *xs)
    for found, x in zip([*results, strided], [*xs, xs[0].T], strict=True):
        assert_close(found, FORMULAS[name](x.astype(float)), dtype)


@pytest.mark.parametrize("name", FORMULAS)
def test_gradients(name):
    check_gradients(getattr(ops, name), sample(name, 2, 3))


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"log2"}))
def test_float16_is_rounded_once(name):
    x, op = sample(name, 200, dtype=np.float16), getattr(ops, name)
    assert_same(evaluate(op, x), evaluate(op, x.astype(np.float32)).astype(np.float16))


def test_log2_rounds_each_step():
    x = positive(200, dtype=np.float16)
    logs = np.log(x.astype(np.float32)).astype(np.float16)
    assert_same(evaluate(ops.log2, x), logs / np.float16(math.log(2)))


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place_forms_overwrite_a_variable_but_not_a_constant(name):
    x, op = normal(3, 4), getattr(ops, f"{name}_")

    def program(t):
        fixed = rs.constant(x, rs.float64)
        return t, op(t.T_).T, op(fixed), fixed

    *changed, fixed = evaluate(program, x)
    for found in changed:
        assert_close(found, FORMULAS[name](x))
    assert_same(fixed, x)


@pytest.mark.parametrize("name", ["relu", "tanh", "gelu", "geluerf", "swish"])
def test_tensors_of_several_blocks(name):
    op, x, g = getattr(ops, name), normal(7), normal(7, seed=1)
    many = [np.tile(array, (BLOCK // 3, 1)) for array in (x, g)]
    assert_close(evaluate(op, many[0]), np.tile(FORMULAS[name](x), (BLOCK // 3, 1)))
    (few,), (found,) = gradients(op, x, seed=g), gradients(op, many[0], seed=many[1])
    assert_close(found, np.tile(few, (BLOCK // 3, 1)))


@pytest.mark.parametrize("op", [ops.gelu, ops.geluerf, ops.swish])
def test_gated_activations_far_from_zero(op):
    x = np.float32([-1e6, -200, 200, 1e6])
    assert_same(evaluate(op, x), np.maximum(x, 0))
    assert_same(gradients(op, x, seed=np.ones_like(x))[0], np.float32([0, 0, 1, 1]))


@pytest.mark.parametrize("repeats", [1, BLOCK])
def test_relu_keeps_nan_and_infinity(repeats):
    x, expected = np.tile(np.float32([[np.nan, np.inf, -np.inf], [np.nan, np.inf, 0]]), repeats)
    assert_same(evaluate(ops.relu_, x), expected)


def test_relu_passes_nothing_at_or_below_zero():
    x, g = np.float32([-1, 0, 1]), np.float32([np.nan, np.inf, 3])
    assert_same(gradients(ops.relu, x, seed=g)[0], np.float32([0, 0, 3]))


def test_sign_of_nan_and_of_integers():
    assert_same(evaluate(ops.sign, np.float32([np.nan, -2, 0, 3])), np.float32([0, -1, 0, 1]))
    assert_same(evaluate(ops.sign, np.int32([-2, 0, 3])), np.int32([-1, 0, 1]))
    assert_same(evaluate(ops.sign, np.uint32([0, 3])), np.uint32([0, 1]))


@pytest.mark.parametrize(
    ("x", "bounds", "expected"),
    [
        (np.float32([-2, 0.5, 2, np.nan]), {"min": -1, "max": 1}, [-1, 0.5, 1, np.nan]),
        (np.float32([-np.inf, np.inf]), {}, [-np.inf, np.inf]),
        (np.float16([-np.inf, np.inf]), {}, [-65504, 65504]),
        (np.int32([-5, 2**31 - 1]), {"min": 0}, [0, 2**31 - 1]),
        (np.int32([-(2**31), 2**30]), {"max": 2**24 + 1}, [-(2**31), 2**24 + 1]),
    ],
)
def test_clip(x, bounds, expected):
    assert ops.clamp is ops.clip
    assert_same(evaluate(lambda t: ops.clip(t, **bounds), x), np.array(expected, x.dtype))


def test_clip_passes_no_gradient_at_a_bound():
    check_gradients(lambda t: ops.clip(t, -0.5, 0.5), normal(8))
    x = np.float16([-1, 0, 0.05, 0.1, 1])
    (found,) = gradients(lambda t: ops.clip(t, 0, 0.1), x, seed=np.ones_like(x))
    assert_same(found, np.float16([0, 0, 1, 0, 0]))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.float32([-1.9, 1.9]), np.int32([-1, 1])),
        (np.float32([0, 0.1, np.nan]), np.array([False, True, True])),
        (np.int32([-1, 7]), np.uint32([2**32 - 1, 7])),
        (np.uint32([2**32 - 1]), np.int32([-1])),
        (np.float32([1e6, 2049]), np.float16([np.inf, 2048])),
        (np.array([True, False]), np.float16([1, 0])),
        (np.complex64([1 + 2j]), np.float32([1])),
        (np.float32([1.5]), np.float32([1.5])),
    ],
)
def test_cast(x, expected):
    assert_same(evaluate(lambda t: ops.cast(t, rs.dtype.as_dtype(expected)), x), expected)


def test_cast_to_the_same_dtype_copies():
    def program(t):
        ops.add_(ops.cast(t, t.dtype), t)
        return t

    assert_same(evaluate(program, normal(3)), normal(3))


def test_cast_gives_the_gradient_its_inputs_dtype():
    g = normal(3, dtype=np.float32)
    for dtype in (np.float16, np.float64):
        (found,) = gradients(lambda t: ops.cast(t, rs.float32), normal(3, dtype=dtype), seed=g)
        assert_same(found, g.astype(dtype))


@pytest.mark.parametrize("name", [*FORMULAS, "clip", "isnan", "identity", "detach", "io_tile_copy"])
def test_a_shard_stays_a_shard(name):
    assert built(lambda: getattr(ops, name)(zeros(3, meta_shape=(2, 3)))).meta_shape == (2, 3)


@pytest.mark.parametrize("name", FLOAT_ONLY)
def test_integers_are_a_late_error(name):
    assert_late_error(lambda: getattr(ops, name)(ints(2)), r"int32 \(2,\).*needs floats")


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: ops.relu(1.0), "must be a Tensor"),
        (lambda: ops.clip(np.ones(2)), "must be a Tensor"),
        (lambda: ops.cast(zeros(2), rs.float8_143), "pow2scale_cast_to_fp8"),
        (lambda: ops.cast(zeros(2, dtype=rs.float8_152), rs.float32), "float8_152"),
        (lambda: ops.cast(zeros(2), np.float32), "Expected a dtype"),
    ],
)
def test_type_errors(build, match):
    assert_refused(build, TypeError, match)


def test_a_fused_gradient_refuses_to_be_differentiated():
    with rs.Ir().main_graph:
        backward = rs.transforms.autodiff(rs.gir().create_graph(ops.gelu, zeros(2))).graph
        with pytest.raises(ProgramError, match="no gradient of its own"):
            rs.transforms.autodiff(backward)
