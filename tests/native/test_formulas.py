"""Each op's native kernel agrees with its NumPy kernel."""

import math
from functools import partial

import numpy as np
import pytest
from scipy import special

import replicasim as rs
from replicasim import ops
from replicasim.ops import var_updates as updates
from tests.harness import evaluate
from tests.native.both import EPSILON, FLOATS, NATIVE, both, normal, schedule, with_gradients

# Two vectors and a remainder.
ROWS, ROW, IMAGE = (5, 37), (37,), (2, 3, 6, 38)

LAYERS = {
    **{
        name: (getattr(ops, name), ROWS)
        for name in ("relu", "tanh", "gelu", "geluerf", "sigmoid", "swish", "erf", "exp")
    },
    "roots": (lambda x: ops.log(ops.sqrt(x * x + 1)) * ops.rsqrt(x * x + 2), ROWS),
    "broadcast": (lambda x, row, column: (x - row) * column, ROWS, ROW, (5, 1)),
    "clip": (lambda x: ops.clip(x, -0.5, 1), ROWS),
    "softmax": (partial(ops.softmax, axis=1), ROWS),
    "short softmax": (partial(ops.softmax, axis=2), (4, 3, 5)),
    "layer norm": (ops.layer_norm, ROWS, ROW, ROW),
    "rms norm": (ops.rms_norm, (2, *ROWS), ROW),
    "row sum": (partial(ops.sum, axis=1), ROWS),
    "sum of squares": (ops.sumsquare, ROWS),
    "column sum of squares": (partial(ops.sumsquare, axis=0), ROWS),
    "l1": (partial(ops.l1, axis=1), ROWS),
    "long sum": (partial(ops.sum, axis=1), (2, 5000)),
    "column mean": (partial(ops.mean, axis=0), ROWS),
    "row max": (partial(ops.max, axis=1), ROWS),
    "max pool": (partial(ops.max_pool, kernel_size=(2, 2), stride=(2, 2)), IMAGE),
    "average pool": (partial(ops.average_pool, kernel_size=(3, 2), stride=(3, 2)), IMAGE),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(name, dtype):
    layer, *shapes = LAYERS[name]
    arrays = normal(0, dtype, *shapes)
    assert any("native" in step["parts"] for step in schedule(with_gradients(layer), *arrays))
    # In 16 bits, a float32 result that differs in its last place may round the other way.
    steps = 16 if dtype is rs.float32 else 2
    for found, wanted in both(with_gradients(layer), *arrays):
        np.testing.assert_allclose(found, wanted, atol=steps * EPSILON[dtype] * abs(wanted).max())


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_embedding(interleaved):
    def turned(x):
        cos, sin = ops.rotary_tables(rs.constant(np.arange(5, dtype=np.int32)), 36)
        return ops.rotary_embedding(x, cos, sin, interleaved=interleaved)

    for found, wanted in both(with_gradients(turned), *normal(0, rs.float32, (2, 5, 36))):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.name)
def test_adam_is_one_pass_with_the_same_bits(dtype):
    def adam(w, g, first, second):
        updates.accumulate_moving_average_(first, g, 0.9)
        updates.accumulate_moving_average_square_(second, g, 0.999)
        step = rs.variable(3, rs.float32)
        change = updates.adam_updater(
            first, second, weight=w, time_step=step, weight_decay=0.1, beta1=0.9, beta2=0.999
        )
        ops.scaled_add_(w, change, b=-0.01)
        return w, first, second

    w, g, first, second = normal(0, dtype, *[ROWS] * 4)
    arrays = w, g, first, abs(second)
    for found, wanted in both(adam, *arrays):
        np.testing.assert_array_equal(found, wanted)
    passes = [step for step in schedule(adam, *arrays) if step["bytes"] > 4]
    assert len(passes) == 1, [step["op"] for step in passes]


@pytest.mark.parametrize("norms", [(4, 9), (0, 9), (4, 0), (400, 9)], ids=str)
def test_lambs_update_and_a_scaled_accumulator(norms):
    def lamb(w, x, r1, r2):
        updates.accumulator_scale_(x, 0.3)
        return updates.adam_var_update(w, x, r1, r2, learning_rate=0.1, max_weight_norm=10)

    arrays = *normal(0, rs.float32, ROWS, ROWS), *np.float32(norms)
    (step,) = schedule(lamb, *arrays)
    assert step["parts"] == ["native"]
    for found, wanted in both(lamb, *arrays):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_logic_takes_any_number_but_zero_as_true():
    def logic(a, b):
        mask = ops.greater(a, b)
        return [~a, a | b, a & b, ~mask, mask | ops.isnan(b), ops.where(~mask, a, b)]

    values = np.array([0, -0.0, 1, -2.5, 0.25, math.nan], np.float32)
    arrays = [x.copy() for x in np.meshgrid(values, values)]
    assert all(step["parts"] == ["native"] for step in schedule(logic, *arrays))
    for found, wanted in both(logic, *arrays):
        np.testing.assert_array_equal(found, wanted)


def every_magnitude():
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    edges = [0, -0.0, math.inf, -math.inf, math.nan, 1e-45, 88.72, 88.73, -87.4, -103.9, -104.1]
    return np.concatenate([bits, edges, np.linspace(-15, 15, 20_001)], dtype=np.float32)


@pytest.mark.parametrize(
    ("op", "exact", "places"),
    [
        (ops.exp, np.exp, 2),
        (ops.log, np.log, 2),
        (ops.tanh, np.tanh, 3),
        (ops.sigmoid, special.expit, 4),
        (ops.erf, special.erf, 3),
        (ops.geluerf, lambda x: x * special.ndtr(x), 8),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_function_is_right_to_a_few_units_in_the_last_place(op, exact, places):
    x = every_magnitude()
    with np.errstate(all="ignore"):
        wanted = exact(x.astype(float)).astype(np.float32)
    found = evaluate(op, x, options=NATIVE)
    np.testing.assert_allclose(found, wanted, rtol=places * 2.0**-23, atol=2.0**-125)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=lambda dtype: dtype.name)
def test_conversions_round_to_the_nearest_with_ties_to_even(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype.as_numpy())
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = (wide[:-1].astype(float) / 2 + wide[1:].astype(float) / 2).astype(np.float32)
        around = [np.nextafter(ties, np.float32(side)) for side in (math.inf, -math.inf)]
    floats = np.concatenate([ties, *around, every_magnitude()])
    with np.errstate(all="ignore"):
        pairs = both(lambda a, b: [ops.cast(a, rs.float32), ops.cast(b, dtype)], halves, floats)
    for found, wanted in pairs:
        np.testing.assert_array_equal(found, wanted)


def test_special_values_go_through_comparisons_and_reductions_as_in_numpy():
    values = np.array([0, -0.0, 1, -2.5, math.inf, -math.inf, math.nan], np.float32)
    a, b = (x.copy() for x in np.meshgrid(values, values))

    def everything(a, b):
        binary = ops.maximum, ops.minimum, ops.greater, ops.less, ops.equal, ops.div
        unary = ops.relu, ops.sign, ops.floor, ops.ceil, ops.isnan, ops.isinf, ops.isfinite
        by_row = ops.max, ops.min, ops.sum, ops.softmax
        results = [op(a, b) for op in binary] + [op(a) for op in unary]
        return results + [op(ops.stack([a, b], 2), 2) for op in by_row]

    for found, wanted in both(everything, a, b):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_long_sum_keeps_its_digits():
    x = np.full(2**22, 0.1, np.float32)
    total = evaluate(ops.sum, x, options=NATIVE)
    assert total == pytest.approx(x.astype(float).sum(), rel=1e-6)


@pytest.mark.parametrize("shape", [(2**18 + 5, 3), (2**14, 37)], ids=str)
def test_sums_down_long_columns_keep_their_digits(shape):
    def sums(x):
        y = x * 2
        return ops.sum(y, 0), ops.sumsquare(y, 0)

    row = np.random.default_rng(0).uniform(0.1, 1, shape[1]).astype(np.float32)
    found = evaluate(sums, np.tile(row, (shape[0], 1)), options=NATIVE)
    np.testing.assert_allclose(found, [shape[0] * (2.0 * row) ** n for n in (1, 2)], rtol=3e-6)
