import pickle
import tracemalloc
from itertools import pairwise
from random import Random

import numpy as np
import pytest

from replicasim._tiles import (
    Reorder,
    Target,
    blocks,
    columns,
    concatenate,
    cover,
    elements_moved,
    from_intervals,
    linear,
    undo_slice,
)
from replicasim.ops._indexing.shape import Transpose
from tests.tiles.oracle import (
    random_layout,
    random_mapping,
    random_reshape,
    random_slices,
    tile_of_each_element,
)

SEEDS = range(400)


def test_views_of_mappings_follow_views_of_their_tables():
    for seed in SEEDS:
        mapping, table = random_mapping(Random(seed), views=seed % 5)
        assert mapping.shape == table.shape, seed
        assert np.array_equal(tile_of_each_element(mapping), table), seed
        counts = np.bincount(table.ravel(), minlength=mapping.tiles)
        assert np.array_equal(mapping.elements_per_tile(), counts), seed
        assert mapping.tiles_used == np.count_nonzero(counts), seed


def test_a_tile_gives_its_values_and_longest_intervals():
    for seed in SEEDS:
        mapping, table = random_mapping(Random(seed), views=2)
        array = np.array(np.arange(table.size).reshape(table.shape), order="F")
        tile = seed % mapping.tiles
        assert np.array_equal(mapping.values(array, tile), array[table == tile]), seed
        assert all(a.stop < b.start for a, b in pairwise(mapping.intervals(tile))), seed


@pytest.mark.parametrize("small_tensor", [0, cover.SMALL_TENSOR])
def test_elements_moved_is_exact(small_tensor, monkeypatch):
    monkeypatch.setattr(cover, "SMALL_TENSOR", small_tensor)
    cover.elements_in_place.cache_clear()
    for seed in SEEDS:
        rng = Random(seed)
        mapping, table = random_mapping(rng, views=seed % 4)
        other = random_layout(rng, random_reshape(rng, table.size), Target(mapping.tiles))
        other = other.transpose(range(len(other.shape))[::-1]) or other
        other = other.reshape(table.shape)
        moved = np.count_nonzero(table != tile_of_each_element(other))
        assert elements_moved(mapping, other) == elements_moved(other, mapping) == moved, seed


def test_an_undone_transpose_gives_the_wanted_mapping():
    for seed in SEEDS:
        rng = Random(seed)
        wanted, table = random_mapping(rng, views=0)
        axes = rng.sample(range(table.ndim), table.ndim)
        undone = tile_of_each_element(Transpose(tuple(axes)).undo(wanted, table.shape))
        assert np.array_equal(undone.transpose(axes), table), seed


def test_an_undone_slice_gives_the_wanted_mapping():
    for seed in SEEDS:
        rng = Random(seed)
        shape = tuple(rng.randint(3, 14) for _ in range(rng.randint(1, 3)))
        slices = random_slices(rng, shape, steps=(1, 1, -1))
        wanted = random_layout(rng, np.empty(shape)[slices].shape, Target(16))
        undone = tile_of_each_element(undo_slice(wanted, shape, slices, 4))
        assert undone.shape == shape, seed
        assert np.array_equal(undone[slices], tile_of_each_element(wanted)), seed


def test_a_slice_that_skips_elements_is_not_undone():
    assert undo_slice(linear((50,), 4, Target()), (100,), (slice(0, 100, 2),), 4) is None


@pytest.mark.parametrize("layout", [linear, blocks])
def test_the_views_of_attention_have_a_compact_form(layout):
    mapping = layout((2, 50, 3 * 96), 4, Target())
    table = tile_of_each_element(mapping)
    views = [
        lambda t: t[:, :, 96:192],
        lambda t: t.reshape((2, 50, 4, 24)),
        lambda t: t.transpose((0, 2, 3, 1)),
        lambda t: t.transpose((0, 3, 1, 2)),
        lambda t: t.reshape((100, 96)),
        lambda t: t.transpose((1, 0)),
    ]
    for view in views:
        mapping, table = view(mapping), view(table)
    assert np.array_equal(tile_of_each_element(mapping), table)


def test_a_view_without_a_compact_form_is_none():
    mapping = columns((10007, 10009), 4, Target(tiles=4), axis=0)
    assert mapping.reshape((10009, 10007)).transpose((1, 0)) is None


def test_mappings_are_values():
    mapping = blocks((100, 70), 4, Target(), 3)
    mapping.elements_per_tile()
    copy = pickle.loads(pickle.dumps(mapping))
    assert {mapping, copy, mapping.transpose((1, 0)).transpose((1, 0))} == {mapping}
    assert mapping != blocks((100, 70), 4, Target(), 4)
    assert len(pickle.dumps(mapping)) < 1000


def test_a_billion_elements_take_little_memory():
    shape, target = (31_250, 32_000), Target()
    tracemalloc.start()
    try:
        rows, squares = linear(shape, 4, target), blocks(shape, 4, target)
        strips = columns(shape, 4, target, axis=0)
        for mapping in (rows, squares, strips):
            assert mapping.transpose((1, 0)).elements_per_tile().sum() == 10**9
        assert squares[5:, ::3].elements_per_tile().sum() == 31_245 * 10_667
        assert rows.reshape((10**9,))[:: 10**6 + 3].elements_per_tile().sum() == 1000
        assert 0.9 * 10**9 < elements_moved(rows, squares) < 10**9
        assert 0.9 * 10**9 < elements_moved(strips, squares) < 10**9
        assert Reorder(squares, 4096).shard_size == 244_141
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda m: m.reshape((5, 5)), ValueError, r"\(4, 6\) to \(5, 5\)"),
        (lambda m: m.transpose((0,)), ValueError, "not a permutation"),
        (lambda m: m[0], TypeError, "slices only"),
        (lambda m: m[:, :, :], IndexError, "too many"),
        (lambda m: m.intervals(8), IndexError, "no tile 8"),
        (lambda m: m.values(np.zeros(24), 0), ValueError, r"not \(24,\)"),
        (lambda m: elements_moved(m, m.reshape((24,))), ValueError, "differ in shape"),
        (lambda m: concatenate([m, m.reshape((6, 4))], 0), ValueError, "cannot concatenate"),
        (lambda m: from_intervals([[range(3)], [range(2, 5)]]), ValueError, "element 2"),
    ],
)
def test_misuse_is_named(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(linear((4, 6), 4, Target(8)))
