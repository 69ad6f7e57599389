"""The sharded part of a random program: gradients take detours on their way to the weights.

A detour keeps each element at its place in its shard, so no result depends on the reorder. Weights
and gradients have different layouts, so that any of them which the compiler fails to link shows.
"""

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives

SHAPES = [(12, 10), (12, 10), (10, 12), (7, 19), (5, 3)]


def write_shards(writer, count, detours):
    random, replicas = writer.random, writer.replicas
    size = random.choice(
        [n for n in range(1, replicas + 1) if replicas % n == 0 and n * n >= replicas]
    )
    group = writer.ir.replica_grouping(random.choice([1, replicas // size]), size)
    dtype = writer.dtypes[0]
    weights, gradients, write_backs = [], [], []
    for shape in random.choices(SHAPES, k=count):
        data = writer.data((group.num_groups,)[: group.num_groups > 1] + shape, dtype)
        if replicas > 1 and writer.chance(0.3):
            writer.note("remote shard")
            buffer = rs.replica_sharded_buffer(data.shape, dtype, group)
            rs.remote_replica_sharded_variable(data, buffer, 0, dtype, replica_grouping=group)
            shard = ops.remote_load(buffer, 0)
            write_backs.append((buffer, 0, shard))
        else:
            _, shard = rs.replica_sharded_variable(data, dtype, replica_grouping=group)
        whole = collectives.replicated_all_gather(shard, group=group)
        # A table's layout, which differs from the gradient's.
        writer.store(ops.gather(whole, rs.constant([0, 2])))
        weights.append(shard)

        gradient = writer.streamed(shape[::-1], dtype).T
        if writer.chance(0.3):
            writer.note("shard slice")
            gradient = collectives.replicated_all_reduce(gradient, "add", group)
            gradients.append(collectives.replica_sharded_slice(gradient, group))
        else:
            gradients.append(collectives.replicated_reduce_scatter(gradient, "add", group, True))

    for detour in detours:
        writer.note(f"shards through {detour}")
        gradients = DETOURS[detour](gradients, random)
    if writer.chance(0.3):
        writer.note("fused shard update")
        ops.scaled_add_(ops.concat_(weights), ops.concat(gradients), b=2)
    else:
        for shard, gradient in zip(weights, gradients, strict=True):
            ops.scaled_add_(shard, gradient, b=2)
    for arguments in write_backs:
        ops.remote_store(*arguments)


def _zeros(like, *shape):
    return rs.variable(np.zeros(shape), like.dtype, retrieval_mode="all_replicas") * 0


def _unknown(number):
    """An index that the compiler cannot read."""
    return rs.variable([number], rs.int32)


def bucket(shards, random):
    return ops.split(ops.concat(shards) * 3, [t.nelms for t in shards])


def bucket_of_views(shards, random):
    flat, parts, start = _zeros(shards[0], sum(t.nelms for t in shards)), [], 0
    for t in shards:
        ops.add_(ops.slice_(flat, start, start + t.nelms), t)
        start += t.nelms
    for t in reversed(shards):
        parts.insert(0, flat[start - t.nelms : start])
        start -= t.nelms
    return parts


def flat_stash(shards, random):
    index = random.choice([_unknown, lambda number: rs.constant([number])])
    stash, starts = _zeros(shards[0], 400 * len(shards)), range(0, 400 * len(shards), 400)
    for t, start in zip(shards, starts, strict=True):
        ops.dynamic_update_(stash, index(start), t, [0], [t.nelms], True)
    return [
        ops.dynamic_slice(stash, index(start), [0], [t.nelms], True)
        for t, start in zip(shards, starts, strict=True)
    ]


def stash_of_rows(shards, random):
    def stashed(t):
        stash = ops.dynamic_update(_zeros(t, 3, t.nelms), _unknown(1), t, [0], [1], True)
        if random.random() < 0.5:
            return ops.gather(stash, _unknown(1)).flatten()
        return ops.dynamic_slice(stash, _unknown(1), [0], [1], True).flatten()

    return list(map(stashed, shards))


def stack(shards, random):
    def summed(t):
        axis = random.randrange(2)
        part = t.reshape((1, -1) if axis == 0 else (-1, 1))
        stacked = ops.concat([part, part * 2], axis)
        return ops.sum(stacked, axis) if random.random() < 0.5 else ops.max(stacked.T, 1 - axis)

    return list(map(summed, shards))


def halves(shards, random):
    return [ops.concat([t[: t.nelms // 2] * 2, t[t.nelms // 2 :] * 2]) for t in shards]


def custom_op(shards, random):
    twice = ops.custom_op(
        lambda *xs: tuple(x + x for x in xs),
        shape_rule=lambda *specs: tuple(rs.TensorSpec(s.shape, s.dtype) for s in specs),
        deterministic=True,
    )
    return list(twice(*shards)) if len(shards) > 1 else [twice(*shards)]


def remote_bucket(shards, random):
    flat = ops.concat(shards)
    buffer = rs.remote_buffer(flat.shape, flat.dtype, 2)
    ops.remote_store(buffer, _unknown(1), flat)
    return ops.split(ops.remote_load(buffer, 1), [t.nelms for t in shards])


def loop(shards, random):
    flat = ops.concat(shards)
    body = rs.gir().create_graph(lambda total, x: total + x, flat, flat)
    (total,) = ops.repeat(body, 2, _zeros(flat, flat.nelms), flat)
    return ops.split(total, [t.nelms for t in shards])


DETOURS = {
    detour.__name__: detour
    for detour in (
        bucket,
        bucket_of_views,
        flat_stash,
        stash_of_rows,
        stack,
        halves,
        custom_op,
        remote_bucket,
        loop,
    )
}
