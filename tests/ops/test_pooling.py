from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import check_gradients, evaluate, gradients
from tests.ops.image_checks import refused_at_the_call, refused_by_the_session, tensor

each_pool = pytest.mark.parametrize("pool", [ops.average_pool, ops.max_pool])

# The input's extents, the kernel, the arguments, the leading pads, and the result's extents.
CASES = [
    ((4, 5), (2, 3), {}, (0, 0), (3, 3)),
    ((5, 4), (3, 2), {"stride": (2, 2), "padding": (1, 0, 2, 1)}, (1, 0), (3, 2)),
    ((5, 4), (2, 2), {"stride": (2,), "padding": (1,)}, (1, 0), (3, 3)),
    ((5, 6), (2, 3), {"stride": (2, 2), "ceil_mode": True}, (0, 0), (3, 3)),
    ((5, 3), (1, 2), {"stride": (3, 1), "ceil_mode": True}, (0, 0), (3, 2)),
    ((3, 3), (1, 2), {"padding": (1, 2, 0, 0)}, (1, 2), (4, 4)),
    ((7,), (3,), {"dilation": (2,), "out_pads": (0, 0), "in_dilations": (1,)}, (0,), (3,)),
    ((3, 2, 4), (2, 2, 2), {"stride": (1, 1, 2)}, (0, 0, 0), (2, 1, 2)),
    ((5, 4), (2, 3), {"auto_pad": "same_upper", "stride": (2, 1)}, (0, 1), (3, 4)),
    ((5, 4), (2, 3), {"auto_pad": "same_lower", "stride": (2, 1)}, (1, 1), (3, 4)),
    ((5, 5), (2, 2), {"auto_pad": "valid", "stride": (2, 2), "ceil_mode": True}, (0, 0), (2, 2)),
]


@pytest.mark.parametrize(("pool", "reduce"), [(ops.average_pool, np.mean), (ops.max_pool, np.max)])
@pytest.mark.parametrize(("extents", "kernel", "arguments", "begin", "counts"), CASES)
def test_values_and_gradients(pool, reduce, extents, kernel, arguments, begin, counts):
    x = np.random.default_rng(0).normal(size=(2, 2, *extents)) - 1
    stride, dilation = (
        np.array((*arguments.get(name, ()), 1, 1, 1)[: len(kernel)])
        for name in ("stride", "dilation")
    )
    expected = np.zeros((2, 2, *counts))
    for at in np.ndindex(counts):
        places = [at * stride + tap * dilation - begin for tap in np.ndindex(kernel)]
        if real := [x[:, :, *p] for p in places if np.all((p >= 0) & (p < extents))]:
            expected[:, :, *at] = reduce(real, axis=0)

    pool = partial(pool, kernel_size=kernel, **arguments)
    np.testing.assert_allclose(evaluate(pool, x), expected, strict=True)
    check_gradients(pool, x)


def test_every_tied_maximum_gets_the_whole_gradient():
    x = np.array([[[[5, 5, 1], [5, 0, 5]]]], np.float32)
    seed = np.array([[[[1, 10]]]], np.float32)
    (found,) = gradients(lambda t: ops.max_pool(t, (2, 2)), x, seed=seed)
    assert found[0, 0].tolist() == [[1, 11, 0], [1, 0, 10]]


@each_pool
@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"kernel_size": (2,)}, ProgramError, "the data is 2-D"),
        ({"kernel_size": (2, 0)}, ProgramError, "at least 1"),
        ({"kernel_size": (2, 5)}, ProgramError, "spans 5"),
        ({"stride": (1, 1, 2)}, ProgramError, "at most 2"),
        ({"out_pads": (0, 1)}, ProgramError, "out_pads"),
        ({"in_dilations": (2, 1)}, ProgramError, "in_dilations"),
        ({"auto_pad": "same"}, KeyError, "auto_pad"),
    ],
)
def test_bad_arguments(pool, arguments, kind, message):
    arguments = {"kernel_size": (2, 2)} | arguments
    refused_at_the_call(lambda: pool(tensor(1, 1, 4, 4), **arguments), kind, message)


def test_column_order_is_refused():
    refused_at_the_call(
        lambda: ops.max_pool(tensor(1, 1, 4), (2,), storage_order="column"), ProgramError, "column"
    )


@each_pool
def test_integers_are_refused_late(pool):
    refused_by_the_session(lambda: pool(tensor(1, 1, 4, dtype=rs.int32), (2,)), "needs floats")
