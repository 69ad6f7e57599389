import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._kernels.blocked import BLOCK
from replicasim.errors import ProgramError
from replicasim.ops import var_updates as updates
from tests.harness import evaluate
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

ACCUMULATORS = {
    updates.accumulate_: lambda t, x, f: t + f * x,
    updates.accumulate_square_: lambda t, x, f: t + f * x**2,
    updates.accumulate_mean_: lambda t, x, n: (n * t + x) / (n + 1),
    updates.accumulate_moving_average_: lambda t, x, f: x + f * (t - x),
    updates.accumulate_moving_average_square_: lambda t, x, f: x**2 + f * (t - x**2),
}
SHAPES = [(2, 3), (), (0,), (3, BLOCK // 2)]


def factor(value, as_tensor):
    return rs.variable(value, rs.float32) if as_tensor else value


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("f", [0, 0.75, 1])
@pytest.mark.parametrize("op", ACCUMULATORS)
def test_accumulators(op, f, as_tensor):
    for shape in SHAPES:
        t, x = normal(*shape), normal(*shape, dtype=np.float32, seed=1)
        for found in evaluate(lambda t, x: (op(t, x, factor(f, as_tensor)), t), t, x):
            assert_close(found, ACCUMULATORS[op](t, x.astype(float), f))


@pytest.mark.parametrize("op", ACCUMULATORS)
def test_float16_is_rounded_once(op):
    t, x = normal(2, 99, dtype=np.float16)
    wide = evaluate(lambda t, x: op(t, x, 0.3), t.astype(np.float32), x.astype(np.float32))
    assert_same(evaluate(lambda t, x: op(t, x, 0.3), t, x), wide.astype(np.float16))


@pytest.mark.parametrize(
    ("update", "t", "expected"),
    [
        (lambda t: updates.accumulate_(t, t), np.int32([2**24 + 1]), [2**25 + 2]),
        (lambda t: updates.accumulate_(t, t, 2**24 + 1), np.uint32([1]), [2**24 + 2]),
        (
            lambda t: updates.accumulate_square_(t, zeros(1, dtype=rs.half) + 300),
            np.ones(1),
            [90001],
        ),
        (lambda t: updates.accumulate_mean_(t, zeros(1) + 2, ints()), np.float32([np.nan]), [2]),
        (lambda t: updates.accumulator_scale_(t, 0.5), np.float16([3]), [1.5]),
        (lambda t: updates.accumulator_scale_(t, 0), np.float32([np.nan, np.inf]), [0, 0]),
        (lambda t: updates.accumulator_scale_(t, rs.constant([2, 3])), np.ones((1, 2)), [[2, 3]]),
        (lambda t: updates.accumulator_zero_(ops.slice_(t, 1)), np.int32([1, 2]), [1, 0]),
        (lambda t: updates.copy_var_update_(t, t.T_), np.int8([[1, 2], [3, 4]]), [[1, 3], [2, 4]]),
    ],
)
def test_exact_results(update, t, expected):
    assert_same(evaluate(lambda t: (update(t), t)[1], t), np.array(expected, t.dtype))


@pytest.mark.parametrize(
    "indices", [np.int32([[2, 0], [2, -1], [3, 1]]), np.uint32(1), np.int32(5)]
)
@pytest.mark.parametrize(("axis", "f"), [(0, None), (1, 0.5)])
def test_sparse_accumulate(indices, axis, f):
    t = normal(3, 3)
    x = normal(*t.shape[:axis], *indices.shape, *t.shape[axis + 1 :], seed=1)
    expected, lead = t.copy(), (slice(None),) * axis
    for position, index in np.ndenumerate(indices):
        if 0 <= index < 3:
            expected[(*lead, index)] += (f or 1) * x[(*lead, *position)]
    found = evaluate(lambda *ts: updates.sparse_accumulate_(*ts, axis, f), t, x, indices)
    assert_close(found, expected)


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("decay", [None, 0.25])
@pytest.mark.parametrize("op", [updates.adam_updater, updates.lamb_updater, updates.adamax_updater])
def test_updaters_count_the_step_and_correct_the_bias(op, decay, as_tensor):
    adamax = op is updates.adamax_updater

    def program(m, v, w, step):
        numbers = {"beta1": 0.5, "epsilon": 0.125} | ({} if adamax else {"beta2": 0.75})
        numbers |= {"weight_decay": decay} if decay else {}
        return op(m, v, w, step, **{k: factor(n, as_tensor) for k, n in numbers.items()}), step, m

    for shape in SHAPES:
        m, v, w = normal(*shape), positive(*shape, dtype="f"), normal(*shape, dtype="f", seed=1)
        term, step, after = evaluate(program, m, v, w, np.uint32(2) if as_tensor else np.half(2))
        spread = v if adamax else np.sqrt(v / (1 - 0.75**3))
        expected = m / (1 - 0.5**3) / (spread + 0.125) + (decay or 0) * w
        assert_close(term, expected, np.float32 if decay else np.float64, 1e-6)
        assert step == 3
        assert_same(after, m)


def test_adam_without_a_time_step_ignores_the_betas():
    m, v = normal(4, dtype=np.float16), positive(4, dtype=np.float32)
    found = evaluate(lambda m, v: updates.adam_updater(m, v, beta1=0.5), m, v)
    assert_same(found, (m / (np.sqrt(v) + np.float32(1e-7))).astype(np.float16))


@pytest.mark.parametrize(
    ("r1", "r2", "cap", "ratio"),
    [(36, 4, None, 3), (36, 4, 4, 2), (0, 4, 4, 1), (36, 0, 4, 1), (36, 4, 0, 1)],
)
def test_adam_var_update(r1, r2, cap, ratio):
    t, x = normal(2, 3)
    found = evaluate(
        lambda t, *rest: (updates.adam_var_update(t, *rest, 0.5, cap), t)[1],
        *(t, x, np.float32(r1), np.float32(r2)),
    )
    assert_close(found, t - 0.5 * ratio * x)


def test_meta_shapes():
    with rs.Ir().main_graph:
        shard, plain = zeros(3, meta_shape=(6,)), zeros(3)
        assert updates.accumulate_(shard, plain).meta_shape == (6,)
        assert updates.copy_var_update_(shard, plain).meta_shape == (6,)
        assert updates.adam_updater(plain, plain, shard, weight_decay=0.1).meta_shape == (6,)
        assert updates.adam_updater(plain, plain, shard, weight_decay=0).meta_shape == ()


@pytest.mark.parametrize(
    ("op", "options", "match"),
    [
        (updates.adamax_updater, {"weight_decay": 0.1}, "Weight decay requires weight"),
        (updates.adamax_updater, {}, "AdaMax requires time_step"),
        (lambda m, v: updates.lamb_updater(m, v, None, m, beta1=0.9), {}, "both beta1 and beta2"),
    ],
)
def test_updater_errors(op, options, match):
    assert_refused(lambda: op(zeros(), zeros(), **options), ValueError, match)


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (lambda: updates.accumulate_(zeros(2), zeros(1)), "does not broadcast"),
        (lambda: updates.accumulate_(rs.constant(1.0), zeros()), "constant"),
        (lambda: updates.accumulator_zero_(rs.constant(1.0)), "constant"),
        (lambda: updates.accumulate_mean_(ints(2), ints(2), 1), "needs floats"),
        (lambda: updates.accumulator_scale_(zeros(1), zeros(2)), "larger"),
        (lambda: updates.copy_var_update_(zeros(2), ints(2)), "one dtype"),
        (lambda: updates.sparse_accumulate_(zeros(4, 2), zeros(3), ints(3)), r"shape \(3, 2\)"),
        (lambda: updates.adam_updater(zeros(2), zeros(3)), "shapes must be equal"),
        (lambda: updates.adam_var_update(zeros(2), zeros(2), zeros(), zeros()), "learning_rate"),
    ],
)
def test_late_errors(build, match):
    assert_late_error(build, match)


def test_a_time_step_cannot_be_differentiated():
    def graph():
        def term(m, step):
            return updates.adam_updater(m, m, None, step, None, 0.9, 0.9)

        return rs.gir().create_graph(term, zeros(2), zeros())

    with pytest.raises(ProgramError):
        built(lambda: rs.transforms.autodiff(graph()))
