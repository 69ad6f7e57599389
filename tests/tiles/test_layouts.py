from functools import partial
from random import Random

import numpy as np
import pytest

from replicasim._tiles import Target, blocks, columns, linear
from tests.tiles.oracle import random_shape, random_target, tile_of_each_element

LAYOUTS = [linear, blocks, partial(columns, axis=0), partial(columns, axis=-1)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_first_tile_is_the_fullest_and_keeps_the_floor(layout):
    for seed in range(300):
        rng = Random(seed)
        shape, itemsize = random_shape(rng) or (1,), rng.choice([1, 2, 4, 8])
        sizes = layout(shape, itemsize, random_target(rng)).elements_per_tile() * itemsize
        assert sizes.sum() == np.prod(shape) * itemsize, seed
        assert sizes[0] == sizes.max() >= min(128, sizes.sum()), seed


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1024, 1024), (50257, 768), (10**6, 4), (12, 512, 64), (10**7,)])
def test_big_tensors_fit_the_target(layout, shape):
    assert layout(shape, 4, Target()).elements_per_tile().max() * 4 <= Target().tile_memory


def test_linear_runs_are_whole_grains():
    mapping = linear((3, 67), 4, Target(tiles=3))
    assert [mapping.intervals(tile) for tile in range(3)] == [
        [range(68)],
        [range(68, 136)],
        [range(136, 201)],
    ]


def test_tiles_wrap_round_from_the_first():
    mapping = linear((70,), 4, Target(tiles=4), first_tile=7)
    assert mapping.elements_per_tile().tolist() == [32, 6, 0, 32]


def test_blocks_are_rectangles():
    table = tile_of_each_element(blocks((32, 32), 4, Target(tiles=4)))
    assert np.array_equal(table, np.kron([[0, 1], [2, 3]], np.ones((16, 16))))


@pytest.mark.parametrize("shape", [(1024, 1024), (768, 3072), (1000, 1049), (10**6,)])
def test_blocks_use_most_tiles(shape):
    assert blocks(shape, 4, Target()).tiles_used > 0.8 * Target().tiles


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_column_is_on_one_tile(axis):
    mapping = columns((20, 30, 10), 4, Target(tiles=16), axis=axis)
    assert not np.ptp(tile_of_each_element(mapping), axis=axis).any()
    assert mapping.tiles_used >= 8
