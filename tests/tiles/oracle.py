"""Random mappings, and per-element tables of tiles to check them against."""

from math import prod

import numpy as np

from replicasim._tiles import Target, blocks, columns, concatenate, linear


def shard_of_each_element(reorder):
    return reorder.undo(np.arange(reorder.shards)[:, None].repeat(reorder.shard_size, axis=1))


def tile_of_each_element(mapping):
    """The mapping as a table, after checking that its intervals hold every element once."""
    table = np.full(prod(mapping.shape), -1)
    for tile in range(mapping.tiles):
        for run in mapping.intervals(tile):
            assert 0 <= run.start < run.stop <= table.size
            assert (table[run.start : run.stop] == -1).all()
            table[run.start : run.stop] = tile
    assert (table >= 0).all()
    return table.reshape(mapping.shape)


def random_target(rng):
    return Target(rng.choice([1, 2, 5, 16, 61]), rng.choice([256, 10**6]))


def random_shape(rng):
    rank = rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])
    longest = [1, 900, 48, 14, 7][rank]
    return tuple(rng.randint(0 if rng.random() < 0.1 else 1, longest) for _ in range(rank))


def random_layout(rng, shape, target):
    arguments = shape, rng.choice([1, 2, 4, 8]), target, rng.choice([0, rng.randrange(100)])
    if shape and rng.random() < 0.3:
        return columns(*arguments, axis=rng.randrange(len(shape)))
    return rng.choice([linear, blocks])(*arguments)


def random_slices(rng, shape, steps=(1, 1, 1, -1, 2, 3, -2, 7)):
    def one(length):
        low, high, step = (
            rng.randint(0, length // 3),
            rng.randint(0, length // 3),
            rng.choice(steps),
        )
        return (
            slice(low, length - high, step)
            if step > 0
            else slice(-1 - high, low - 1 if low else None, step)
        )

    return tuple(one(length) if rng.random() < 0.7 else slice(None) for length in shape)


def random_reshape(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [3]))
        size //= shape[-1]
    return (*shape, size)


def random_view(rng, mapping, table):
    """The same random view of a mapping and of its table."""
    kind = rng.choice(["reshape", "transpose", "slice", "concatenate"])
    if kind == "transpose":
        axes = rng.sample(range(table.ndim), table.ndim)
        return mapping.transpose(axes), table.transpose(axes)
    if kind == "slice":
        slices = random_slices(rng, table.shape)
        return mapping[slices], np.asarray(table[slices])
    if kind == "concatenate" and table.ndim:
        axis = rng.randrange(table.ndim)
        shape = (*table.shape[:axis], rng.randint(0, table.shape[axis]), *table.shape[axis + 1 :])
        other = random_layout(rng, shape, Target(mapping.tiles))
        tables = [table, tile_of_each_element(other)]
        return concatenate([mapping, other], axis), np.concatenate(tables, axis)
    shape = random_reshape(rng, table.size)
    return mapping.reshape(shape), table.reshape(shape)


def random_mapping(rng, views):
    """A layout seen through up to `views` views, and the table that NumPy gives for it."""
    mapping = random_layout(rng, random_shape(rng), random_target(rng))
    table = tile_of_each_element(mapping)
    for _ in range(views):
        view, view_table = random_view(rng, mapping, table)
        if view is not None:
            mapping, table = view, view_table
    return mapping, table


def shard_indices(table, shards):
    """The flat indices in each shard, scattered tile by tile."""
    scattered = [[] for _ in range(shards)]
    turn = 0
    for tile in np.unique(table):
        elements = np.flatnonzero(table.ravel() == tile).tolist()
        lengths = [len(elements) // shards] * shards
        for _ in range(len(elements) % shards):
            lengths[turn] += 1
            turn = (turn + 1) % shards
        for shard, length in zip(scattered, lengths, strict=True):
            shard += elements[:length]
            del elements[:length]
    return scattered
