import pickle
import tracemalloc
from functools import cache
from random import Random

import ml_dtypes
import numpy as np
import pytest

from replicasim._tiles import PlainOrder, Reorder, Target, blocks, from_intervals, linear, plans
from replicasim._tiles import reorder as reorder_module
from tests.tiles.oracle import random_mapping, shard_indices, tile_of_each_element


@pytest.fixture(params=["small", "big", "listed", "listed by a table"])
def either_size(request, monkeypatch):
    """Runs a test on small tensors as they are, and then in each way that big ones are moved."""
    if request.param != "small":
        monkeypatch.setattr(plans, "SMALL_TENSOR", 0)
        monkeypatch.setattr(plans, "INDICES_PER_COPY", 1)
    if request.param.startswith("listed"):
        monkeypatch.setattr(plans, "_FEW_COPIES", 0)
    if request.param == "listed":
        monkeypatch.setattr(reorder_module, "INDICES_PER_COPY", 1)
    monkeypatch.setattr(reorder_module, "plan_for", cache(plans.plan_for.__wrapped__))


def run(calls):
    for call in calls:
        call()


def numbered(shape):
    """Elements numbered from 1, so that none looks like padding."""
    return np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.int32).reshape(shape)


def random_reorders():
    for seed in range(300):
        rng = Random(seed)
        mapping, table = random_mapping(rng, views=seed % 4)
        yield seed, Reorder(mapping, rng.choice([1, 2, 3, 4, 7, 8, 13])), table


def test_leftovers_go_round_the_members(either_size):
    reorder = Reorder(from_intervals([[range(5)], [range(5, 9)], [range(9, 11)]]), 3)
    rows = reorder.rearrange(np.arange(11))
    assert rows.tolist() == [[0, 1, 5, 9], [2, 3, 6, 10], [4, 7, 8, 0]]
    assert (reorder.shard_size, reorder.padding) == (4, 1)
    assert [reorder.elements(member) for member in range(3)] == [4, 4, 3]


def test_shards_match_dealing_by_the_element(either_size):
    for seed, reorder, table in random_reorders():
        whole = numbered(table.shape)
        rows = reorder.rearrange(whole)
        for member, indices in enumerate(shard_indices(table, reorder.shards)):
            padding = [0] * (reorder.shard_size - reorder.elements(member))
            assert rows[member].tolist() == [i + 1 for i in indices] + padding, seed
        assert np.count_nonzero(rows == 0) == reorder.padding, seed
        assert np.array_equal(reorder.undo(rows), whole), seed


def test_shares_of_a_tile_differ_by_at_most_one():
    for seed, reorder, table in random_reorders():
        rows = reorder.rearrange(np.asarray(table + 1))
        shares = [np.bincount(row, minlength=reorder.mapping.tiles + 1) for row in rows]
        assert np.ptp(shares, axis=0).max() <= 1, seed


def test_bound_calls_agree_with_the_host_on_every_call(either_size):
    for seed, reorder, table in random_reorders():
        whole, back = np.zeros(table.shape, np.int32), np.zeros(table.shape, np.int32)
        buffer = np.empty((reorder.shards, reorder.shard_size + 5), np.int32)
        rows, shard = buffer[:, 2:-3], np.empty(reorder.shard_size, np.int32)
        member = seed % reorder.shards
        calls = reorder.bind_rearrange(whole, rows) + reorder.bind_undo(rows, back)
        calls += reorder.bind_shard(whole, member, shard)
        for step in (1, 2):
            whole[...] = numbered(table.shape) * step
            buffer[...] = shard[...] = -1
            run(calls)
            assert np.array_equal(rows, reorder.rearrange(whole)), seed
            assert np.array_equal(shard, rows[member]), seed
            assert np.array_equal(back, whole), seed
            assert np.count_nonzero(buffer == -1) == 5 * reorder.shards, seed


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((0,), [[], [], []]), ((), [[1], [0], [0]]), ((1,), [[1], [0], [0]]), ((2,), [[1], [2], [0]])],
)
def test_fewer_elements_than_shards(shape, expected, either_size):
    reorder = Reorder(linear(shape, 4, Target()), 3)
    rows = reorder.rearrange(numbered(shape))
    assert rows.tolist() == expected
    assert np.array_equal(reorder.undo(rows), numbered(shape))


@pytest.mark.parametrize(
    "dtype", ["?", "f2", "f8", "c16", [("float8", "u1")], ml_dtypes.float8_e4m3fnuz]
)
def test_any_dtype_keeps_its_bits(dtype, either_size):
    dtype = np.dtype(dtype)
    whole = np.frombuffer(Random(0).randbytes(37 * 41 * dtype.itemsize), dtype).reshape(37, 41)
    reorder = Reorder(blocks(whole.shape, dtype.itemsize, Target(7)), 3)
    rows = reorder.rearrange(whole)
    assert rows.dtype == dtype
    assert rows[2, -1:].tobytes() == bytes(dtype.itemsize)
    assert reorder.undo(rows).tobytes() == whole.tobytes()


@pytest.mark.parametrize("first_tile", [0, 700])
def test_a_matrix_on_the_default_target(first_tile):
    mapping = blocks((301, 299), 4, Target(), first_tile).transpose((1, 0))
    rows = Reorder(mapping, 3).rearrange(numbered(mapping.shape)) - 1
    assert [row[row >= 0].tolist() for row in rows] == shard_indices(
        tile_of_each_element(mapping), 3
    )
    assert rows[0].tolist() != list(range(rows.shape[1]))


@pytest.mark.parametrize("layout", [linear, blocks])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_binding_a_big_tensor_keeps_no_table(layout, axes):
    reorder = Reorder(layout((1024, 1024), 4, Target()).transpose(axes), 3)
    whole, rows = numbered((1024, 1024)), np.empty((3, reorder.shard_size), np.int32)
    scratch = np.empty(whole.size, np.uint32)
    tracemalloc.start()
    try:
        calls = reorder.bind_rearrange(whole, rows, lambda *_: scratch)
        run(calls)
        kept = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A ragged layout takes a few copies for each tile. A table would be twice the tensor's size.
    is_ragged = layout is linear and axes == (1, 0)
    assert kept < whole.nbytes / (1 if is_ragged else 4)
    assert len(calls) < (3 * Target().tiles if is_ragged else 100)
    assert np.array_equal(reorder.undo(rows), whole)


@pytest.mark.parametrize(
    ("order", "layout", "shape", "most"),
    [
        (PlainOrder, linear, (1021, 1031), 3),
        (Reorder, blocks, (100, 100), 3),
        (Reorder, linear, (1472, 512), 1),
        (Reorder, blocks, (1024, 1024), 128),
        # Tiles that do not divide evenly are cut in as many ways as there are tiles, at most.
        (Reorder, linear, (1021, 1031), 3 * 1472),
        (Reorder, blocks, (1021, 1031), 3 * 1472),
    ],
)
def test_members_that_are_cut_alike_share_their_calls(order, layout, shape, most):
    reorder = order(layout(shape, 4, Target()), 512)
    whole, rows = numbered(shape), np.empty((512, reorder.shard_size), np.int32)
    calls, shard = reorder.bind_rearrange(whole, rows), np.empty_like(rows[0])
    run(calls + reorder.bind_shard(whole, 300, shard))
    assert len(calls) <= most
    assert np.array_equal(shard, rows[300])
    assert np.array_equal(reorder.undo(rows), whole)


@pytest.mark.parametrize("size", range(12))
def test_the_plain_order_cuts_consecutive_slices(size):
    order, whole = PlainOrder(linear((size,), 4, Target()), 5), numbered((size,))
    expected = np.pad(whole, (0, order.padding)).reshape(5, order.shard_size)
    rows, shards = np.full_like(expected, -1), np.full_like(expected, -1)
    run(order.bind_rearrange(whole, rows))
    for member, shard in enumerate(shards):
        run(order.bind_shard(whole, member, shard))
    assert rows.tolist() == shards.tolist() == expected.tolist()
    assert np.array_equal(order.undo(rows), whole)


def test_plans_are_not_pickled():
    reorder = Reorder(blocks((100, 100), 4, Target()), 3)
    before = pickle.dumps(reorder)
    reorder.rearrange(numbered((100, 100)))
    assert pickle.dumps(reorder) == before
    assert pickle.loads(before) == reorder


@pytest.mark.parametrize(
    ("whole", "rows", "words"),
    [
        (np.zeros((6, 4)).T, np.zeros((2, 12)), "whole tensor must be C-contiguous"),
        (np.zeros((4, 6)), np.zeros((12, 2)).T, "shard must be C-contiguous"),
        (np.zeros((4, 6)), np.zeros((2, 12), "f4"), "of float64, not 12 of float32"),
        (np.zeros((4, 6)), np.zeros((3, 8)), r"shape \(2, 12\)"),
        (np.zeros((5, 6)), np.zeros((2, 12)), "needs 24 elements"),
    ],
)
def test_arrays_that_cannot_be_bound_are_refused(whole, rows, words):
    with pytest.raises(ValueError, match=words):
        Reorder(linear((4, 6), 8, Target()), 2).bind_rearrange(whole, rows)
