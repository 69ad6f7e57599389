import math

import ml_dtypes
import numpy as np
import pytest

import replicasim as rs
from replicasim.fp8_utils import host_fp8_mse_scale, host_fp8_mse_scale_pb
from replicasim.fp8_utils import host_pow2scale_cast_from_fp8 as from_fp8
from replicasim.fp8_utils import host_pow2scale_cast_to_fp8 as to_fp8

TWINS = {rs.float8_143: ml_dtypes.float8_e4m3fnuz, rs.float8_152: ml_dtypes.float8_e5m2fnuz}
CODES = np.arange(256, dtype=np.uint8)
each_format = pytest.mark.parametrize("dtype", TWINS, ids=str)


@each_format
@pytest.mark.parametrize("target", [rs.float16, rs.float32, rs.float64], ids=str)
@pytest.mark.parametrize("scale", [-32, -9, 0, 3, 31])
def test_every_code_decodes_as_in_ml_dtypes(dtype, target, scale):
    with np.errstate(all="ignore"):
        expected = (CODES.view(TWINS[dtype]).astype(float) * 2.0**scale).astype(target.as_numpy())
    found = from_fp8(CODES.view(dtype.as_numpy()), target, scale)
    np.testing.assert_array_equal(found, expected, strict=True)


@each_format
@pytest.mark.parametrize("scale", [-32, -5, 0, 7, 31])
@pytest.mark.parametrize("nan_on_overflow", [True, False])
def test_every_float16_encodes_as_in_ml_dtypes(dtype, scale, nan_on_overflow):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        scaled = x.astype(float) * 2.0**scale
        if not nan_on_overflow:
            largest = float(ml_dtypes.finfo(TWINS[dtype]).max)
            scaled = np.where(np.isfinite(x), scaled.clip(-largest, largest), scaled)
        expected = scaled.astype(TWINS[dtype]).view(np.uint8)
    found = to_fp8(x, dtype, scale, nan_on_overflow)
    np.testing.assert_array_equal(found[dtype.name], expected)


@each_format
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_values_beside_a_tie_are_rounded_once(dtype, source):
    values = CODES[:128].view(TWINS[dtype]).astype(source)
    ties = (values[:-1] + values[1:]) / 2
    for toward, expected in [(0, CODES[:127]), (np.inf, CODES[1:128])]:
        found = to_fp8(np.nextafter(ties, source(toward)), dtype)
        np.testing.assert_array_equal(found[dtype.name], expected)


def test_scaling_past_the_source_range_still_saturates():
    found = to_fp8([1e308, -1e308, np.inf, -1e-300], rs.float8_143, 31, nan_on_overflow=False)
    assert found["float8_143"].tolist() == [0x7F, 0xFF, 0x80, 0]


@pytest.mark.parametrize("x", [1.5, np.ones((0, 2)), np.arange(6.0).reshape(2, 3).T.astype(">f4")])
def test_a_round_trip_keeps_shape_and_order(x):
    back = from_fp8(to_fp8(x, rs.float8_143, 2), rs.float64, -2)
    assert isinstance(back, np.ndarray)
    np.testing.assert_array_equal(back, np.asarray(x, float), strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: to_fp8([1.0]),
        lambda: to_fp8([1.0], rs.float16),
        lambda: to_fp8([1], rs.float8_143),
        lambda: to_fp8([1.0], rs.float8_143, 32),
        lambda: from_fp8(to_fp8([1.0], rs.float8_143)),
        lambda: from_fp8(to_fp8([1.0], rs.float8_143), rs.int32),
        lambda: from_fp8(to_fp8([1.0], rs.float8_143), rs.float32, -33),
        lambda: from_fp8(CODES, rs.float32),
        lambda: host_fp8_mse_scale(np.ones(2), rs.float8_143),
        lambda: host_fp8_mse_scale_pb(np.ones(2, np.float32)),
    ],
)
def test_unsupported_arguments(call):
    with pytest.raises(RuntimeError, match=r"not supported|must be in the range"):
        call()


@pytest.mark.parametrize(
    ("dtype", "low", "high", "bits"), [(None, -10, 7, 3), (rs.float8_152, -17, 15, 2)]
)
@pytest.mark.parametrize(("source", "precision"), [(np.float16, 10), (np.float32, 23)])
@pytest.mark.parametrize("size", [0, 1e-4, 1, 3000])
def test_the_scale_has_the_least_cost(dtype, low, high, bits, source, precision, size):
    x = (np.random.default_rng(0).normal(size=64) ** 2 * size).astype(source)
    exponents = [math.floor(math.log2(value)) for value in x.tolist() if value]
    costs = dict.fromkeys(range(-31, 32), 0.0)
    for b in costs:
        for k in sorted(set(exponents)):
            weight = 4.0 ** (bits - precision) if low + b <= k <= high + b else 1
            costs[b] += exponents.count(k) / x.size * 4.0**k * weight
    best = [b for b, cost in costs.items() if cost == min(costs.values())]
    assert host_fp8_mse_scale(x, dtype) == (costs[best[0]], -best[len(best) // 2])
    assert host_fp8_mse_scale_pb(x, dtype or rs.float8_143) == -best[len(best) // 2]
