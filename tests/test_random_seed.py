import numpy as np
import pytest

from replicasim.random_seed import (
    MAX_UINT64,
    create_seeds,
    two_uint32_to_uint64,
    uint64_to_two_uint32,
)


@pytest.mark.parametrize(
    ("counts", "shape"), [((1, 1, 1), (2,)), ((3, 1, 4), (3, 4, 2)), ((2, 3, 4), (2, 3, 4, 2))]
)
def test_seeds_are_the_halves_of_one_draw(counts, shape):
    drawn = np.random.default_rng(47).integers(
        0, 2**64 - 1, np.prod(counts), np.uint64, endpoint=True
    )
    expected = np.uint32([(n >> 32, n & 0xFFFFFFFF) for n in drawn.tolist()]).reshape(shape)
    np.testing.assert_array_equal(create_seeds(42, 5, *counts), expected, strict=True)


@pytest.mark.parametrize(
    ("number", "halves"), [(0, (0, 0)), (2**32 + 2, (1, 2)), (MAX_UINT64, (2**32 - 1,) * 2)]
)
def test_splitting_and_joining(number, halves):
    assert uint64_to_two_uint32(number) == uint64_to_two_uint32(np.uint64(number)) == halves
    assert two_uint32_to_uint64(*halves) == two_uint32_to_uint64(*np.uint32(halves)) == number


def test_out_of_range():
    for number in (-1, 2**64):
        with pytest.raises(ValueError):
            uint64_to_two_uint32(number)
    for halves in ((-1, 0), (0, 2**32)):
        with pytest.raises(ValueError):
            two_uint32_to_uint64(*halves)
