"""A shard's elements keep their order through any op, or the program is refused."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim.ops import collectives

A = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)


def weight(shape=A.shape):
    """A sharded variable that has a matmul's layout."""
    w, shard = rs.replica_sharded_variable(np.zeros(shape, np.float32), name="w")
    rs.constant(np.ones((8, shape[0]), np.float32)) @ collectives.replicated_all_gather(shard)
    return w, shard


def gradient(data=A):
    return collectives.replicated_reduce_scatter(rs.variable(data), "mean", None, True)


def updated_by(detour):
    ir = rs.Ir(4)
    with ir.main_graph:
        w, shard = weight()
        ops.add_(shard, detour(gradient()))
    return ir, w


def in_chunks(g):
    def move(out, i, g):
        chunk = ops.dynamic_slice(g, i, [0], [192], True)
        return ops.dynamic_update(out, i, chunk, [0], [192], True), i + 192

    start = rs.constant(np.zeros(768, np.float32)), rs.constant([0]), g
    return ops.repeat(rs.gir().create_graph(move, *start), 4, *start)[0]


def scaled_by_block(g):
    blocks = g.reshape((-1, 64))
    scale = ops.max(blocks, 1, keepdims=True) * 0 + 2
    return (blocks / scale * scale).flatten()


def reduced_in_two_levels(g):
    single = rs.gir().replica_grouping(group_size=1)
    part = collectives.replicated_reduce_scatter(g, "add", single)
    return collectives.replicated_all_gather(part, group=single)


def gathered_as_rows(g):
    rows = collectives.replicated_all_gather(g, output_shape="new_axis")
    return collectives.replicated_slice(rows)


def sharded_again(g):
    single = rs.gir().replica_grouping(group_size=1)
    return collectives.replicated_all_gather(
        collectives.replica_sharded_slice(g, single), 0, single
    )


def swapped_and_back(g):
    swapped = ops.concat([g[300:], g[:300]])
    return ops.concat([swapped[468:], swapped[:468]])


def reused_bucket(g):
    bucket = rs.variable(np.zeros(800, np.float32), retrieval_mode="all_replicas")
    ops.var_updates.copy_var_update_(ops.slice_(bucket, 0, 768), gradient(A.T.copy()))
    ops.var_updates.copy_var_update_(ops.slice_(bucket, 10, 778), g)
    return bucket[10:778]


def columns_with_a_single_element(g):
    row = ops.concat([g[:1] * 1, g[1:] * 1]).reshape((1, -1))
    return ops.max(ops.concat([row, row]).T, 1)


KEPT = {
    "columns with a single element": columns_with_a_single_element,
    "custom op": ops.custom_op(np.copy, deterministic=True),
    "sum of a stack": lambda g: ops.sum(g.reshape((1, -1)), 0),
    "mean of columns": lambda g: ops.mean(ops.concat([g.reshape((-1, 1))] * 2, 1), 1),
    "product with a stack": lambda g: rs.constant([0.5, 0.5]) @ ops.concat([g, g]).reshape((2, -1)),
    "broadcast over a stack": lambda g: (rs.constant(np.ones((3, 1), np.float32)) * g)[1],
    "bucket": lambda g: ops.split(ops.concat([gradient(A.T.copy()), g]), 2)[1],
    "known window": lambda g: ops.dynamic_slice(g, rs.constant([0]), [0], [g.nelms], True),
    "chunks in a loop": in_chunks,
    "scaled by block": scaled_by_block,
    "two levels": reduced_in_two_levels,
    "gathered as rows": gathered_as_rows,
    "sharded again": sharded_again,
    "swapped and back": swapped_and_back,
    "reused bucket": reused_bucket,
}


@pytest.mark.parametrize("name", KEPT)
def test_a_detour_that_keeps_positions_gives_the_right_weights(name):
    ir, w = updated_by(KEPT[name])
    with rs.Session(ir) as session:
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(w), A)


LOST = {
    "reversed": lambda g: g[::-1],
    "rolled": lambda g: ops.concat([g[1:], g[:1]]),
    "rolled by a window": lambda g: ops.dynamic_slice(g, rs.constant([5]), [0], [768], True),
    "wrong offset": lambda g: ops.concat([g, g])[3:771],
    "transposed": lambda g: g.reshape((24, 32)).T.flatten(),
    "running sum": ops.cumsum,
    "permuted": lambda g: ops.gather(g, rs.constant(np.arange(768)[::-1].copy())),
    "product": lambda g: rs.constant(np.ones((768, 768), np.float32)) @ g,
    "another shape": lambda g: gradient(A.T.copy()).reshape((768,)),
    "wrong part of a bucket": lambda g: ops.split(ops.concat([gradient(A.T.copy()), g]), 2)[0],
    "custom op of another shape": lambda g: ops.custom_op(np.copy)(gradient(A.T.copy())),
}


@pytest.mark.parametrize("name", LOST)
def test_a_detour_that_moves_elements_is_refused_with_both_lines(name):
    ir, _ = updated_by(LOST[name])
    with pytest.raises(rs.errors.ProgramError) as caught:
        compile_ir(ir, rs.Options())
    update = f"test_shard_order.py:{updated_by.__code__.co_firstlineno + 4}: "
    cut = f"(test_shard_order.py:{gradient.__code__.co_firstlineno + 1})"
    assert str(caught.value).startswith(update)
    assert cut in str(caught.value)


@pytest.mark.parametrize("name", LOST)
def test_moved_elements_may_still_be_summed(name):
    ir, _ = updated_by(lambda g: g * ops.sum(LOST[name](g)))
    assert compile_ir(ir, rs.Options()).bundle.groups


def test_the_dot_product_of_two_shards():
    ir = rs.Ir(4)
    with ir.main_graph:
        (_, shard), total = weight(), rs.variable(0.0)
        ops.add_(shard, collectives.replica_sharded_slice(rs.variable(A % 7)))
        ops.add_(total, collectives.replicated_all_reduce(shard @ gradient(A % 5)))
    with rs.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(total) == np.sum((A % 7) * (A % 5))


@pytest.mark.parametrize("shape", [(64, 48), (37, 41)])
def test_a_bucket_that_is_gathered_and_unpacked_by_hand(shape):
    ir, data = rs.Ir(4), A.flat[: np.prod(shape)].reshape(shape)
    with ir.main_graph:
        _, shard = rs.replica_sharded_variable(data)
        rows = collectives.replicated_all_gather(
            ops.concat([shard, shard]), output_shape="new_axis"
        )
        whole = rows[:, shard.nelms :].flatten()[: data.size].reshape(shape)
        ops.add_(copy := rs.variable(np.zeros_like(data)), whole)
    with rs.Session(ir) as session:
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(copy), data)


def test_a_bucket_keeps_the_balanced_reorder():
    ir, w = updated_by(KEPT["bucket"])
    shards = compile_ir(ir, rs.Options()).bundle[w].reorder.rearrange(A)
    assert not np.array_equal(shards.flat, A.flat)


def test_a_plain_slice_is_found_behind_a_bucket():
    def detour(g):
        plain = collectives.replicated_reduce_scatter(rs.variable(A), "mean")
        return ops.split(ops.concat([g, plain]), 2)[1]

    ir, _ = updated_by(detour)
    assert [f.code for f in rs.check(ir) if f.is_fault] == ["mixed-shard-order"]


@pytest.mark.parametrize("sharded_buffer", [True, False])
def test_a_load_into_a_shard_leaves_its_meta_shape(sharded_buffer):
    ir = rs.Ir(4)
    with ir.main_graph:
        make = rs.replica_sharded_buffer if sharded_buffer else rs.remote_buffer
        buffer = make((7,) if sharded_buffer else (2,), rs.float32)
        shard = collectives.replica_sharded_slice(rs.variable(np.ones(8)))
        ops.remote_load_(buffer, 0, shard)
    assert shard.meta_shape == (8,)
    if sharded_buffer:
        with pytest.raises(rs.errors.ProgramError, match=r"py:\d+: .*\(7,\), but .*py:\d+.*\(8,\)"):
            compile_ir(ir, rs.Options())
    else:
        assert len(compile_ir(ir, rs.Options()).bundle.groups) == 1
