import sys
from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim.errors import ProgramError
from replicasim.ops.collectives import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_reduce_scatter,
)
from tests.harness import evaluate, store
from tests.tiles.oracle import shard_indices, shard_of_each_element, tile_of_each_element

MATRIX = np.arange(1, 40 * 56 + 1, dtype=np.float32).reshape(40, 56)
FEW_TILES = rs.Options(target=rs.Target(tiles=12))

scatter = partial(replicated_reduce_scatter, configure_output_for_replicated_tensor_sharding=True)


def multiplied(t):
    """`t`, which now has a matmul's layout."""
    store(rs.constant(np.ones((1, t.shape[0])), t.dtype) @ t)
    return t


def run(ir, options=FEW_TILES):
    with rs.Session(ir, options=options) as session:
        return session.run(), session


def here():
    return f"test_sharding.py:{sys._getframe(1).f_lineno}"


def fault(ir):
    with pytest.raises(ProgramError) as caught:
        compile_ir(ir, rs.Options())
    return str(caught.value)


@pytest.mark.parametrize("seed", range(12))
def test_the_host_and_the_replicas_agree_on_order(seed):
    rng = np.random.default_rng(seed)
    replicas = int(rng.integers(2, 5))
    options = rs.Options(target=rs.Target(tiles=int(rng.integers(1, 30))))
    shapes = [(0, 3), (1, 1), (1, replicas - 1), (7, 13), *rng.integers(1, 70, (3, 2))]
    ir, cases = rs.Ir(replicas), []
    with ir.main_graph:
        for shape in shapes:
            data = rng.integers(1, 1000, shape).astype(np.float32)
            variable, shard = rs.replica_sharded_variable(data)
            whole = replicated_all_gather(shard)
            if data.size and rng.random() < 0.7:
                multiplied(whole.T if rng.random() < 0.5 else whole)
            cut, summed = replica_sharded_slice(whole), scatter(whole)
            cases.append((data, variable, [store(t) for t in (whole, shard, cut, summed)]))
            store(shard + cut + summed)
    outputs, session = run(ir, options)
    for data, variable, streams in cases:
        whole, shards, cut, summed = (outputs[stream] for stream in streams)
        tiles = tile_of_each_element(rs.tile_mapping(variable, options.target))
        expected = np.zeros_like(shards)
        for row, indices in zip(expected, shard_indices(tiles, replicas), strict=True):
            row[: len(indices)] = data.flat[indices]
        for found in (shards, cut, summed / replicas):
            np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(whole, [data] * replicas)
        np.testing.assert_array_equal(session.get_tensor_data(variable), data)


@pytest.mark.parametrize("options", [FEW_TILES, rs.Options()])
def test_a_shard_is_no_plain_slice_and_gathering_undoes_it(options):
    def program(x):
        shard = replica_sharded_slice(multiplied(x))
        return shard, replicated_all_gather(shard)

    shards, wholes = evaluate(program, [MATRIX] * 4, replicas=4, options=options)
    for shard, plain in zip(shards, MATRIX.reshape(4, -1), strict=True):
        assert set(shard) != set(plain)
    assert sorted(shards.flat) == sorted(MATRIX.flat)
    np.testing.assert_array_equal(wholes, [MATRIX] * 4)


def through_call(a, b):
    return ops.call(rs.gir().create_graph(lambda x, y: x + y, a, b), a, b)[0]


def through_loop(a, b):
    return ops.repeat(rs.gir().create_graph(lambda x, y: x + y / 2, a, b), 2, a, b)[0]


def through_branch(a, b):
    same = rs.gir().create_graph(lambda x: x * 1, a)
    (chosen,) = ops.conditional(rs.constant(False), same, same, then_inputs=[a], else_inputs=[b])
    return a + chosen


def through_buffer(a, b):
    buffer = rs.replica_sharded_buffer(MATRIX.shape, rs.float32, entries=2)
    ops.remote_store(buffer, rs.constant(1), b)
    return a + ops.remote_load(buffer, 1)


def through_update(a, b):
    return ops.var_updates.accumulate_(a, ops.cast(b, rs.float64))


def through_all_reduce(a, b):
    return a + replicated_all_reduce(b, group=rs.gir().replica_grouping(group_size=1))


def through_plain_variable(a, b):
    total = rs.variable(np.zeros(b.shape))
    ops.var_updates.accumulate_(total, b)
    return a + total


@pytest.mark.parametrize(
    "add",
    [
        ops.add,
        through_call,
        through_loop,
        through_branch,
        through_buffer,
        through_update,
        through_all_reduce,
        through_plain_variable,
    ],
)
def test_shards_of_different_layouts_line_up_where_they_meet(add):
    def program(x, y):
        return replicated_all_gather(add(*map(replica_sharded_slice, (multiplied(x), y))))

    found = evaluate(program, [MATRIX] * 3, [MATRIX * 4] * 3, replicas=3, options=FEW_TILES)
    np.testing.assert_array_equal(found, [MATRIX * 5] * 3)


def test_a_mask_keeps_its_shards_order():
    def program(x, y):
        a, b = replica_sharded_slice(multiplied(x)), replica_sharded_slice(y)
        return replicated_all_gather(ops.where(ops.greater(b, rs.constant(999.0)), a, -a))

    found = evaluate(program, [MATRIX] * 2, [MATRIX] * 2, replicas=2, options=FEW_TILES)
    np.testing.assert_array_equal(found[0], np.where(MATRIX > 999, MATRIX, -MATRIX))


@pytest.mark.parametrize("merge", [True, False])
def test_uneven_gathers_in_one_call_put_no_padding_in_place_of_data(merge):
    ir, datas = rs.Ir(4), [np.arange(1.0, 6), np.arange(11.0, 14)]
    with ir.main_graph:
        shards = [rs.replica_sharded_variable(data)[1] for data in datas]
        streams = [store(replicated_all_gather(shard)) for shard in shards]
    options = rs.Options(merge=merge)
    program = compile_ir(ir, options).program
    assert sum(len(step.mpi_calls) for step in program.run) == (1 if merge else 2)
    outputs, _ = run(ir, options)
    for stream, data in zip(streams, datas, strict=True):
        np.testing.assert_array_equal(outputs[stream], [data] * 4)


def test_shards_and_plain_slices_share_a_call():
    ir = rs.Ir(3)
    with ir.main_graph:
        x = multiplied(rs.variable(MATRIX))
        parts = scatter(x), replicated_reduce_scatter(x), scatter(x.T)
        streams = [store(replicated_all_gather(part)) for part in parts]
    compiled = compile_ir(ir, FEW_TILES)
    merged = [step.op.members for step in compiled.program.run if step.merged]
    flags = [[op.reorder is not None for op in members] for members in merged]
    assert flags == [[True, False, True]] * 2
    assert len(compiled.bundle.groups) == 2
    outputs, _ = run(ir)
    for stream, total in zip(streams, (MATRIX, np.append(MATRIX, 0), MATRIX.T), strict=True):
        np.testing.assert_array_equal(outputs[stream], [total * 3] * 3)


def test_the_bundle():
    ir = rs.Ir(2)
    with ir.main_graph:
        w, w_shard = rs.replica_sharded_variable(MATRIX, name="w")
        buffer = rs.replica_sharded_buffer(MATRIX.shape, rs.float32)
        other = rs.remote_replica_sharded_variable(MATRIX, buffer, name="other")
        plain = rs.remote_variable(0.0, rs.remote_buffer((), rs.float32), name="plain")
        loaded, rate = ops.remote_load(buffer, 0), rs.variable(0.1, name="rate")
        scaled = [shard * rate for shard in (w_shard, loaded)]
    bundle = compile_ir(ir, rs.Options()).bundle
    assert [bundle[t].id for t in (w, w_shard, scaled[0])] == [0, 0, 0]
    assert [bundle[t].id for t in (other, loaded, scaled[1])] == [1, 1, 1]
    assert bundle.groups[0].tensors == ["w", "w_rts", scaled[0].id]
    assert bundle.get(rate) is None
    assert np.bincount(shard_of_each_element(bundle[w].reorder).flat).tolist() == [1120, 1120]
    with pytest.raises(KeyError, match="'plain' or its remote buffer 2"):
        bundle[plain]


def test_a_big_ragged_layout_gets_the_balanced_reorder():
    ir, data = rs.Ir(2), np.arange(270 * 250, dtype=np.float32).reshape(270, 250)
    with ir.main_graph:
        ragged = (rs.variable(data) + 1).T
        shard = scatter(ragged)
        streams = [store(t) for t in (shard, replica_sharded_slice(ragged))]
        gathered = store(replicated_all_gather(shard))
    mapping = rs.tile_mapping(ragged, FEW_TILES.target)
    assert not mapping._cover.one_box_per_tile
    outputs, _ = run(ir)
    expected = (data.T + 1).ravel()[shard_indices(tile_of_each_element(mapping), 2)]
    assert np.array_equal(outputs[streams[0]], 2 * expected)
    assert np.array_equal(outputs[streams[1]], expected)
    assert np.array_equal(outputs[gathered][1], 2 * (data.T + 1))


@pytest.mark.parametrize(("length", "gathered_over", "shards"), [(9, 4, 4), (9, 0, 2), (3, 0, 4)])
def test_a_buffer_made_by_hand(length, gathered_over, shards):
    ir, data = rs.Ir(4), np.arange(1, 11, dtype=np.float32).reshape(2, 5)
    with ir.main_graph:
        buffer = rs.remote_buffer((length,), rs.float32)
        variable = rs.remote_replica_sharded_variable(data, buffer)
        shard = ops.remote_load(buffer, 0)
        ops.remote_store(buffer, 0, shard * 2)
        held, whole = store(shard), store(replicated_all_gather(shard)) if gathered_over else None
    assert buffer.meta_shape == shard.meta_shape == (2, 5)
    assert compile_ir(ir, rs.Options()).bundle[variable].reorder.shards == shards
    outputs, session = run(ir)
    assert np.count_nonzero(outputs[held]) == 10 * 4 // shards
    np.testing.assert_array_equal(session.get_tensor_data(variable), data * 2)
    if whole:
        np.testing.assert_array_equal(outputs[whole], [data] * 4)


def test_two_shard_counts_in_one_group():
    ir = rs.Ir(4)
    with ir.main_graph:
        x = rs.variable(np.zeros(1), name="x")
        a, first = scatter(x), here()
        b, second = replica_sharded_slice(x, ir.replica_grouping(group_size=2)), here()
        store(a + b)
    assert fault(ir).startswith(
        f"{second}: replica_sharded_slice of 'x' is over 2 replicas, but "
        f"replicated_reduce_scatter of 'x' ({first}) has 4 shards"
    )


def test_two_meta_shapes_in_one_group():
    ir = rs.Ir(2)
    with ir.main_graph:
        buffer = rs.remote_buffer((3,), rs.float32, 2)
        a, first = scatter(rs.variable(np.zeros((2, 3)))), here()
        b, second = scatter(rs.variable(np.zeros((3, 2)))), here()
        ops.remote_store(buffer, 0, a)
        ops.remote_store(buffer, 1, b)
    assert all(words in fault(ir) for words in (first, second, "(2, 3)", "(3, 2)"))


@pytest.mark.parametrize("gathered", [True, False])
def test_a_buffer_that_is_too_short(gathered):
    ir = rs.Ir(4)
    with ir.main_graph:
        buffer, made = rs.remote_buffer((2,), rs.float32), here()
        _, used = rs.remote_replica_sharded_variable(np.zeros(10), buffer), here()
        shard = ops.remote_load(buffer, 0)
        if gathered:
            _, used = replicated_all_gather(shard), here()
    assert fault(ir).startswith(f"{made}: remote buffer 1 is too short: it holds 2 elements")
    assert f"({used}) needs 3 for each of 4 shards" in fault(ir)


@pytest.mark.parametrize(
    ("shard_over", "grouping", "words"),
    [
        (4, {"group_size": 2}, "is over 2 replicas"),
        (2, {}, "is over 4 replicas"),
    ],
)
def test_a_gather_over_the_wrong_group(shard_over, grouping, words):
    ir = rs.Ir(4)
    with ir.main_graph:
        (_, shard), made = rs.replica_sharded_variable(MATRIX, shard_over=shard_over), here()
        _, gathered = replicated_all_gather(shard, group=ir.replica_grouping(**grouping)), here()
    assert fault(ir).startswith(f"{gathered}: replicated_all_gather of 't_rts' {words}")
    assert f"variable 't' ({made})" in fault(ir)


def test_more_shards_than_the_variables_group_has_members():
    ir = rs.Ir(4)
    with ir.main_graph:
        buffer, pairs = rs.remote_buffer((4,), rs.float32), ir.replica_grouping(group_size=2)
        rs.remote_replica_sharded_variable(np.zeros((2, 8)), buffer, replica_grouping=pairs)
        replicated_all_gather(ops.remote_load(buffer, 0))
    assert "is kept in groups of 2" in fault(ir)


def test_the_constructors_refuse_what_cannot_be_sharded():
    with rs.Ir(4).main_graph as graph:
        pairs = graph.ir.replica_grouping(group_size=2)
        buffer = rs.replica_sharded_buffer((2, 3, 5), rs.float32, pairs)
        assert (buffer.tensor_shape, buffer.meta_shape) == ((8,), (3, 5))
        for shard_over in (0, 3, 8):
            with pytest.raises(ValueError, match="does not divide the group size, 4"):
                rs.replica_sharded_variable(MATRIX, shard_over=shard_over)
        with pytest.raises(ValueError, match="first axis is 2 long"):
            rs.replica_sharded_buffer((3, 5), rs.float32, pairs)
        with pytest.raises(ValueError, match="another meta_shape"):
            rs.remote_replica_sharded_variable(np.zeros((5, 3)), buffer)
        with pytest.raises(ValueError, match="does not match buffer"):
            rs.remote_replica_sharded_variable(np.zeros((3, 5), np.int32), buffer)
        assert not graph.variables
    with rs.Ir(1).main_graph, pytest.raises(ValueError, match="single replica"):
        rs.remote_replica_sharded_variable(MATRIX, rs.remote_buffer((2240,), rs.float32))
