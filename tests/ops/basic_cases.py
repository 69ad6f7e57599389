"""Data and assertions that the tests of the basic ops share."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import store


def normal(*shape, dtype=np.float64, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def positive(*shape, dtype=np.float64, seed=0):
    return np.asarray(abs(normal(*shape, seed=seed)) + 0.5, dtype)


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


def assert_close(found, expected, dtype=np.float64, tolerance=None):
    tolerance = tolerance or 16 * np.finfo(dtype).eps
    assert (found.shape, found.dtype) == (np.shape(expected), dtype)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def zeros(*shape, dtype=rs.float32, meta_shape=None):
    return ops.init(shape, dtype, meta_shape=meta_shape)


def ints(*shape):
    return zeros(*shape, dtype=rs.int32)


def built(build):
    """What `build` returns, called in a fresh main graph."""
    with rs.Ir().main_graph:
        return build()


def assert_refused(build, error, match):
    """The call itself raises. A ProgramError opens with the line in the test."""
    with pytest.raises(error, match=match) as caught:
        built(build)
    if error is ProgramError:
        assert "test_" in str(caught.value).split(":")[0]


def assert_late_error(build, match):
    """The call succeeds, and the session refuses it, naming the line in the test."""
    ir = rs.Ir()
    with ir.main_graph:
        store(build())
    with pytest.raises(ProgramError, match=match) as caught:
        rs.Session(ir)
    assert "test_" in str(caught.value).split(":")[0]
