"""The collectives' gradients against finite differences, under their two conventions."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives
from tests.harness import check_gradients, evaluate, gradients, store

pytestmark = pytest.mark.any_launch
GROUPS = np.array([0, 1, 1, 0])
SHAPE = (2, 3)


def in_groups(name, **arguments):
    def fn(t):
        group = rs.gir().replica_grouping_from_assignments(GROUPS)
        return getattr(collectives, name)(t, group=group, **arguments)

    return fn


def check(fn, shape=SHAPE, *, equal_input=False, equal_output=False):
    """A tensor that is equal inside a group is one value: it moves as one, and counts once."""
    ir, rng = rs.Ir(4), np.random.default_rng(0)
    with ir.main_graph:
        source = rs.h2d_stream(shape, rs.float64)
        result = store(fn(ops.host_load(source)))
    owners = GROUPS if equal_input else np.arange(4)
    free = rng.normal(size=(owners.max() + 1, *shape))
    seed = rng.normal(size=(4, *result.shape))[GROUPS if equal_output else ...]
    counted = [0, 1] if equal_output else ...

    expected = np.zeros(free.shape)
    with rs.Session(ir) as session:
        for index in np.ndindex(free.shape):
            for step in (1e-5, -1e-5):
                moved = free.copy()
                moved[index] += step
                y = session.run({source: moved[owners]}, downcast_inputs=False)[result]
                expected[index] += (y * seed)[counted].sum() / (2 * step)
    (found,) = gradients(fn, free[owners], seed=seed, replicas=4)
    np.testing.assert_allclose(found, expected[owners], rtol=1e-6, atol=1e-8, strict=True)


@pytest.mark.parametrize("shape", [SHAPE, (3,), ()])
@pytest.mark.parametrize("op", ["add", "mean"])
@pytest.mark.parametrize("name", ["replicated_all_reduce", "replicated_reduce_scatter"])
def test_reductions_differentiate_the_sum_of_the_members_losses(name, op, shape):
    check(in_groups(name, op=op), shape)


@pytest.mark.parametrize(
    "shape, arguments",
    [(SHAPE, {}), (SHAPE, {"axis": -1}), (SHAPE, {"output_shape": "new_axis"}), ((), {})],
)
def test_all_gather_differentiates_one_shared_loss(shape, arguments):
    check(in_groups("replicated_all_gather", **arguments), shape, equal_output=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_slice_differentiates_one_shared_input(axis):
    check(in_groups("replicated_slice", axis=axis), (4, 2), equal_input=True)


def test_the_identical_forms_enclose_a_tensor_parallel_block():
    enter = in_groups("replicated_all_reduce_identical_inputs")
    leave = in_groups("replicated_all_reduce_identical_grad_inputs")
    check(enter, equal_input=True)
    check(leave, equal_output=True)
    check(lambda t: leave(enter(t) * enter(t)), equal_input=True, equal_output=True)


def test_the_local_all_reduce():
    def fn(*ts):
        first, second = collectives.all_reduce(ts, [0, 0])
        return first * first + second

    check_gradients(fn, *np.random.default_rng(0).normal(size=(2, 3)))


@pytest.mark.parametrize(
    "name, values, grads",
    [
        ("all_reduce_identical_inputs", [1, 2], [30, 30]),
        ("all_reduce_identical_grad_inputs", [3, 3], [10, 20]),
    ],
)
def test_the_local_identical_forms_reduce_in_one_direction(name, values, grads):
    def fn(*ts):
        return ops.concat(getattr(collectives, name)(ts, [0, 0]))

    parts = np.array([[1.0], [2.0]])
    assert evaluate(fn, *parts).tolist() == values
    assert np.concatenate(gradients(fn, *parts, seed=np.array([10.0, 20.0]))).tolist() == grads


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("replicated_all_to_all", {"split_axis": 1, "concat_axis": 0}),
        ("replicated_permute", {"pairs": [(0, 1)]}),
        ("replicated_permute", {"pairs": [(1, 0), (1, 1)]}),
        ("replicated_permute", {"pairs": []}),
        ("replicated_broadcast", {"root": 1}),
        ("replicated_reduce_scatter", {"op": "mean", "axis": 1}),
        ("replicated_all_gather", {"axis": 1, "gradient": "reduce_scatter"}),
        ("replicated_all_gather", {"output_shape": "new_axis", "gradient": "reduce_scatter"}),
    ],
    ids=str,
)
def test_moves_differentiate_the_sum_of_the_members_losses(name, arguments):
    check(in_groups(name, **arguments), (1, 2))


def test_a_gathered_shard_gets_the_sum_of_its_members_gradients():
    def through_shards(t):
        shard = collectives.replica_sharded_slice(t)
        return collectives.replicated_all_gather(shard, gradient="reduce_scatter")

    seed = np.arange(4 * 15.0).reshape(4, 3, 5)
    (found,) = gradients(through_shards, np.ones_like(seed), seed=seed, replicas=4)
    np.testing.assert_array_equal(found, np.broadcast_to(seed.sum(0), seed.shape))
