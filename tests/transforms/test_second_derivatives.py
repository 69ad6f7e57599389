"""The gradients of gradient ops, against finite differences of the first derivative."""

from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import check_gradients, gradients

IMAGE = np.random.default_rng(0).normal(size=(1, 2, 4, 4))


def slope_of(layer):
    """The gradient of the sum of the layer's cubes, which depends on the input in every op."""

    def slope(x):
        graph = rs.gir().create_graph(lambda x: ops.sum((y := layer(x)) * y * y), x)
        info, site = rs.transforms.autodiff(graph), ops.call_with_info(graph, x)
        return ops.call(info.graph, rs.constant(1, x.dtype), inputs_dict=info.inputs_dict(site))[0]

    return slope


def regions(x):
    boxes = rs.constant([[0.2, 0.4, 2.5, 3], [1, 0, 3, 2]], x.dtype)
    return ops.roi_align(x, boxes, rs.constant([0, 0]), (2, 2), 1.0, 2)


LAYERS = {
    "gather": lambda x: ops.gather(x, rs.constant([3, 0, 3]), 2),
    "slice": lambda x: x[:, 1:, ::-2],
    "broadcast": lambda x: x + ops.sum(x, 2, keepdims=True),
    "where": lambda x: ops.where(ops.greater(x, rs.constant(0, x.dtype)), x, x * 2),
    "mean": partial(ops.mean, axis=(1, 3)),
    "average pool": partial(ops.average_pool, kernel_size=(2, 3), stride=(1, 1)),
    "interpolate": partial(ops.interpolate, scale_factor=(1, 1, 1.5, 0.75), mode="linear"),
    "roi align": regions,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_second_derivative(name):
    check_gradients(slope_of(LAYERS[name]), IMAGE)


def test_a_max_pool_has_none():
    slope = slope_of(partial(ops.max_pool, kernel_size=(2, 2)))
    with pytest.raises(ProgramError, match="max_pool can be differentiated"):
        gradients(slope, IMAGE, seed=IMAGE)


def test_a_second_derivative_through_a_broadcast():
    """All three replicas cube the root's `x`, so only the root has a slope, of 9 x²."""
    slope = slope_of(partial(ops.collectives.replicated_broadcast, root=1))
    x = np.array([[1.0], [2], [3]])
    (found,) = gradients(slope, x, seed=x + 4, replicas=3)
    np.testing.assert_allclose(found, [[0], [18 * 2 * 6], [0]])
