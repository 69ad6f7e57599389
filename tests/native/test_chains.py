"""Fusing changes no bit, whatever the views, broadcasts and writes in place."""

from random import Random

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes import kernel_choice
from tests.harness import evaluate
from tests.native.both import FLOATS, NATIVE, both, normal, schedule

# IEEE 754 fixes their results, so NumPy's must be the same.
UNARY = [ops.negate, ops.abs, ops.relu, ops.floor, lambda x: ops.sqrt(ops.abs(x)), lambda x: x * 3]
BINARY = [ops.add, ops.sub, ops.mul, lambda a, b: ops.where(ops.less(a, b), a, -b)]
IN_PLACE = [ops.add_, ops.var_updates.copy_var_update_, ops.var_updates.accumulate_]
INEXACT = [
    ops.tanh,
    ops.gelu,
    lambda x: ops.softmax(x, 1),
    lambda x: x - ops.mean(x, 1, keepdims=True),
    lambda x: x * ops.max(x, 1, keepdims=True),
    lambda x: x + ops.sum(x, 0),
    lambda x: x / ops.sum(x * x + 1),
]


def random_chain(seed, side, unary):
    def chain(*pool):
        rng, pool = Random(seed), list(pool)

        def square():
            x = rng.choice(pool[-3:] if rng.random() < 0.7 else pool)
            views = [
                lambda: ops.transpose_(x),
                lambda: ops.slice_(x, side - 1, -side - 1, -1, rng.randrange(2)),
                lambda: ops.reshape_(-ops.reshape(x, (side * side,)), (side, side)),
            ]
            return rng.choice(views)() if rng.random() < 0.2 else x

        def like(x):
            y = square()
            y = y if y.dtype is x.dtype else ops.cast(y, x.dtype)
            parts = [((0, 0), (1, side)), ((0, 0), (side, 1)), ((1, 1), (2, 2))]
            return ops.slice_(y, *rng.choice(parts)) if rng.random() < 0.25 else y

        for _ in range(14):
            x, choice = square(), rng.random()
            if choice < 0.35:
                pool.append(rng.choice(unary)(x))
            elif choice < 0.7:
                pool.append(rng.choice(BINARY)(x, like(x)))
            elif choice < 0.8:
                pool.append(ops.cast(x, rng.choice(FLOATS)))
            else:
                y = like(x)
                (rng.choice(IN_PLACE) if y.shape == x.shape else ops.add_)(x, y)
        return [*rng.sample(pool, 3), pool[-1]]

    return chain


def case(seed, unary):
    side, dtype = [3, 16, 21, 40][seed % 4], FLOATS[seed % 3]
    return random_chain(seed, side, unary), *normal(seed, dtype, *[(side, side)] * 2)


@pytest.mark.parametrize("seed", range(36))
def test_exact_ops_give_numpy_s_bits(seed):
    for found, wanted in both(*case(seed, UNARY)):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("seed", range(24))
def test_an_op_gives_the_same_bits_alone_and_in_a_chain(seed, monkeypatch):
    fused = evaluate(*case(seed, INEXACT), options=NATIVE)
    monkeypatch.setattr(kernel_choice, "fuse_chains", lambda program: program)
    for found, wanted in zip(fused, evaluate(*case(seed, INEXACT), options=NATIVE), strict=True):
        np.testing.assert_array_equal(found.astype(float), wanted.astype(float))


def test_the_random_chains_are_fused():
    steps = [step for seed in range(12) for step in schedule(*case(seed, UNARY + INEXACT))]
    assert sum(len(step["members"]) for step in steps) > len(steps) / 2


def test_a_norm_with_its_conversions_and_neighbours_is_one_step():
    def block(x, residual, weight):
        wide = ops.cast(x + residual, rs.float32)
        return ops.cast(ops.swish(ops.rms_norm(wide, weight)), rs.bfloat16)

    arrays = *normal(0, rs.bfloat16, (8, 64), (8, 64)), *normal(1, rs.float32, (64,))
    (step,) = schedule(block, *arrays)
    assert step["op"] == "fused" and step["parts"] == ["native"]
    assert [m["op"] for m in step["members"]] == ["add", "cast", "rms_norm", "swish", "cast"]
    assert len(step["outputs"]) == 1


def test_a_result_that_overlaps_its_input_is_still_right():
    def shifted(x):
        ops.add_(ops.slice_(x, 1, 100), ops.slice_(x, 0, 99))
        return x

    x = np.arange(100, dtype=np.float32)
    np.testing.assert_array_equal(evaluate(shifted, x, options=NATIVE)[1:], x[1:] + x[:-1])


def test_a_long_column_sum_has_the_same_bits_however_a_chain_cuts_its_loops():
    def total(x, shift):
        return ops.sum(x + shift, (0, 1))

    x, shift = normal(0, rs.float32, (7, 100, 21), (7, 1, 21))
    assert [step["op"] for step in schedule(total, x, shift)] == ["fused"]
    alone = evaluate(lambda y: ops.sum(y, (0, 1)), x + shift, options=NATIVE)
    np.testing.assert_array_equal(evaluate(total, x, shift, options=NATIVE), alone)
