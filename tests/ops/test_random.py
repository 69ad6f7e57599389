import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._kernels.blocked import BLOCK
from replicasim.errors import ProgramError
from tests.harness import check_gradients, evaluate, store
from tests.ops.basic_cases import (
    assert_close,
    assert_late_error,
    assert_refused,
    assert_same,
    ints,
    normal,
    zeros,
)

SEED = np.uint32([7, 11])
COUNT = 2 * BLOCK + 5
DRAWS = [
    lambda seed: ops.random_uniform(seed, (COUNT,)),
    lambda seed: ops.random_normal(seed, (COUNT,)),
    lambda seed: ops.dropout(zeros(COUNT) + 1, seed, 0.5),
]


def seed():
    return rs.constant(SEED)


def test_every_seed_word_and_kind_of_op_gives_an_unrelated_stream():
    def program(seed):
        return [draw(seed + step) for draw in DRAWS for step in ([0, 0], [0, 1], [1, 0])]

    streams = np.array(evaluate(program, SEED))
    # A block's numbers must not repeat in the next.
    pieces = np.concatenate([streams[:, :BLOCK], streams[:, BLOCK : 2 * BLOCK]])
    assert abs(np.corrcoef(pieces) - np.eye(len(pieces))).max() < 0.02


@pytest.mark.parametrize("draw", DRAWS)
def test_numbers_depend_only_on_the_seeds_present_value(draw):
    ir = rs.Ir()
    with ir.main_graph:
        stream = rs.h2d_stream((2,), rs.uint32)
        result = store(draw(ops.host_load(stream)))
    with rs.Session(ir) as session:
        first, other, again = (session.run({stream: s})[result] for s in (SEED, SEED + 1, SEED))
    assert_same(again, first)
    assert (first != other).mean() > 0.4


def test_split_seeds_differ_and_do_not_depend_on_how_many():
    def program(seed):
        two = ops.split_random_seed(seed)
        assert isinstance(two, tuple)
        return [seed, *ops.split_random_seed(seed, 5), *ops.split_random_seed(two[0]), *two]

    found = np.array(evaluate(program, SEED))
    assert_same(found[0], SEED)
    assert_same(found[-2:], found[1:3])
    assert len(np.unique(found[:-2], axis=0)) == 8


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_dropout_zeroes_a_share_and_scales_the_rest(dtype):
    found = evaluate(lambda t: ops.dropout(t, seed(), 0.25), np.full(COUNT, 3, dtype))
    assert_same(np.unique(found), np.array([0, 4], dtype))
    assert (found == 0).mean() == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_dropout_at_the_ends_of_its_range(shape):
    x = normal(*shape)
    kept, dropped, half = evaluate(lambda t: [ops.dropout(t, seed(), p) for p in (0, 1, 0.5)], x)
    assert_same(kept, x)
    assert_same(dropped, np.zeros(shape))
    assert_close(half, np.where(half == 0, 0, 2 * x))


def test_shaped_dropout_broadcasts_its_mask():
    found = evaluate(lambda t: ops.shaped_dropout(t, seed(), (40, 1), 0.5), np.ones((2, 40, 3)))
    assert_same(found, np.broadcast_to(found[:1, :, :1], found.shape))
    assert set(found.flat) == {0, 2}


def test_gradients_use_the_same_mask():
    check_gradients(lambda t: ops.dropout(t, seed(), 0.4), normal(3, 4))
    check_gradients(lambda t: ops.shaped_dropout(t, seed(), [4], 0.4), normal(3, 4))


@pytest.mark.parametrize("dtype", [rs.float16, rs.float32, rs.float64])
def test_distributions(dtype):
    def program(seed):
        shape = (COUNT,)
        return [op(seed, shape, 2, 5, dtype) for op in (ops.random_uniform, ops.random_normal)]

    uniform, gaussian = evaluate(program, SEED)
    assert uniform.dtype == gaussian.dtype == dtype.as_numpy()
    assert 2 <= uniform.min() < uniform.max() <= 5
    shares = [0.1587, 0.5, 0.8413]
    np.testing.assert_allclose([(uniform < 2 + 3 * s).mean() for s in shares], shares, atol=0.01)
    np.testing.assert_allclose([(gaussian < x).mean() for x in (-3, 2, 7)], shares, atol=0.01)


def test_uniform_integers_include_both_ends():
    found = evaluate(lambda s: ops.random_uniform(s, (99,), -1.0, 2.0, rs.int32), SEED)
    assert_same(np.unique(found), np.int32([-1, 0, 1, 2]))


@pytest.mark.parametrize("shape", [(), (0, 2)])
@pytest.mark.parametrize("op", [ops.random_uniform, ops.random_normal])
def test_scalar_and_empty_draws(op, shape):
    assert evaluate(lambda s: op(s, shape), SEED).shape == shape


def test_errors():
    assert_refused(lambda: ops.split_random_seed(ints(2)), ValueError, "uint32")
    assert_refused(lambda: ops.shaped_dropout(zeros(4), seed(), [3], 0.5), ProgramError, "mask")
    assert_late_error(lambda: ops.dropout(zeros(2), seed(), 1.5), "from 0 to 1")
    assert_late_error(lambda: ops.dropout(ints(2), seed(), 0.5), "needs floats")
    assert_late_error(lambda: ops.dropout(zeros(2), ints(2), 0.5), "seed must be")
    assert_late_error(lambda: ops.random_normal(seed(), (2,), dtype=rs.int32), "cannot draw")
    assert_late_error(lambda: ops.random_uniform(seed(), (2,), 2, 1), "no finite range")
