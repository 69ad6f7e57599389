"""What the tests of the network and indexing ops share."""

import numpy as np
import pytest

import replicasim as rs
from replicasim.errors import ProgramError
from tests.harness import evaluate, gradients


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def zeros(*shape, dtype=rs.float32):
    return rs.constant(np.zeros(shape, dtype.as_numpy()), dtype)


def ints(*shape):
    return zeros(*shape, dtype=rs.int32)


def assert_matches(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)


def assert_rounds_once(fn, *arrays, dtype=rs.float16):
    """`fn` of 16-bit inputs gives what it does in float32, rounded."""
    half = dtype.as_numpy()
    halves = [a.astype(half) if a.dtype.kind == "f" else a for a in arrays]
    singles = [a.astype(np.float32) if a.dtype == half else a for a in halves]
    expected = evaluate(fn, *singles).astype(half)
    np.testing.assert_array_equal(evaluate(fn, *halves), expected, strict=True)


def assert_gradients_survive(dtype, fn, *arrays):
    """Gradients in a 16-bit dtype are near those in float64, from the same inputs."""
    halves = [a.astype(dtype.as_numpy()) for a in arrays]
    seed = normal(*evaluate(fn, *halves).shape, seed=9).astype(dtype.as_numpy())
    exact = gradients(fn, *(a.astype(float) for a in halves), seed=seed.astype(float))
    for found, expected in zip(gradients(fn, *halves, seed=seed), exact, strict=True):
        assert found.dtype == seed.dtype
        np.testing.assert_allclose(found.astype(float), expected, atol=0.03 * abs(expected).max())


def _naming_the_line_and_shapes(phrase):
    return pytest.raises(ProgramError, match=rf"test_\w+\.py:\d+: \w+\(.*\(.*\).*\): .*{phrase}")


def assert_refused(build, phrase):
    with rs.Ir().main_graph, _naming_the_line_and_shapes(phrase):
        build()


def assert_refused_late(build, phrase):
    ir = rs.Ir()
    with ir.main_graph:
        build()
    with _naming_the_line_and_shapes(phrase):
        rs.Session(ir)
