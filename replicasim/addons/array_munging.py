"""Cutting host arrays into shards, and laying them out for the replicas."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from replicasim._support.arrays import Array, from_torch

__all__ = [
    "handle_negative_axis",
    "pad_axis",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "tensor_parallel_input",
    "tensor_parallel_output",
    "unshard",
    "unshard2D",
    "unshard_arrays",
]


def _array(x: object) -> Array:
    # Data loaders and `nn.Module`s give torch tensors.
    return np.asarray(from_torch(x))


def handle_negative_axis(x: Array, axis: int) -> int:
    """An axis of `x`, counted from the front. Raises `IndexError` if there is no such axis."""
    rank = len(x.shape)
    if not -rank <= axis < rank:
        raise IndexError(f"There is no axis {axis} in the shape {tuple(x.shape)}.")
    return axis % rank


def _split(x: Array, n: int, axis: int) -> list[Array]:
    x = _array(x)
    if n < 1 or x.shape[handle_negative_axis(x, axis)] % n:
        raise ValueError(f"Axis {axis} of the shape {x.shape} does not divide into {n} parts.")
    return np.split(x, n, axis)


def shard(x: Array, n: int, axis: int) -> Array:
    """`x` cut into `n` equal parts along `axis`, which are stacked on a new first axis."""
    return np.stack(_split(x, n, axis))


def unshard(x: Array, axis: int) -> Array:
    """The inverse of `shard`. `axis` is one of the result's."""
    return np.concatenate(list(_array(x)), axis)


def unshard_arrays(xs: Iterable[Array], axis: int) -> Array:
    """As `unshard`, for a list of shards that each have a first axis of length 1."""
    arrays = [_array(x) for x in xs]
    if len({x.ndim for x in arrays}) > 1:
        raise ValueError(f"The shards differ in rank: {[x.shape for x in arrays]}.")
    return np.concatenate([x.squeeze(0) for x in arrays], axis)


def repeat(x: Array, n: int, axis: int = 0) -> Array:
    """`n` copies of `x` along a new axis, which is `axis` of the result."""
    return np.repeat(np.expand_dims(_array(x), axis), n, axis)


def repeat_axis(x: Array, n: int, axis: int = 0) -> Array:
    """`n` copies of `x`, end to end along one of its axes."""
    return np.concatenate([_array(x)] * n, axis)


def split2D(x: Array, n_1: int, n_2: int, axis_1: int, axis_2: int) -> list[list[Array]]:
    """`x` cut along two axes, as `n_1` lists of `n_2` blocks."""
    return [_split(part, n_2, axis_2) for part in _split(x, n_1, axis_1)]


def shard2D(x: Array, n_1: int, n_2: int, axis_1: int, axis_2: int) -> Array:
    """The blocks of `split2D` on a new first axis, with block `(i, j)` at `i * n_2 + j`."""
    return np.stack([block for row in split2D(x, n_1, n_2, axis_1, axis_2) for block in row])


def unshard2D(x: Array, n_1: int, n_2: int, axis_1: int, axis_2: int) -> Array:
    """The inverse of `shard2D`."""
    if len(x) != n_1 * n_2:
        raise ValueError(f"There are {len(x)} blocks, not {n_1} times {n_2}.")
    return np.concatenate([unshard(row, axis_2) for row in _split(x, n_1, 0)], axis_1)


def repeat_shard(
    x: Array,
    n_repeats: int,
    n_shards: int,
    shard_axis: int,
    sharded_tensor: Literal["contiguous", "strided"] = "contiguous",
) -> Array:
    """The shards of `x`, repeated: 0, 1, 0, 1 if `"contiguous"`, and 0, 0, 1, 1 if `"strided"`."""
    if sharded_tensor not in ("contiguous", "strided"):
        raise ValueError(
            f"sharded_tensor must be 'contiguous' or 'strided', not {sharded_tensor!r}."
        )
    shards = shard(x, n_shards, shard_axis)
    if sharded_tensor == "contiguous":
        return repeat_axis(shards, n_repeats)
    return np.repeat(shards, n_repeats, 0)


def pad_axis(x: Array, n: int, axis: int, value: float = 0) -> Array:
    """`x` with `value` added at the end of an axis, until that is `n` long."""
    x = _array(x)
    axis = handle_negative_axis(x, axis)
    if x.shape[axis] > n:
        raise AssertionError(f"Axis {axis} of the shape {x.shape} is already longer than {n}.")
    widths = [(0, n - extent if a == axis else 0) for a, extent in enumerate(x.shape)]
    return np.pad(x, widths, constant_values=value)


def squeeze_safe(x: Array, axis: int | Iterable[int] | None = None) -> Array:
    """`x` without those of the given axes that are 1 long. By default, all are given."""
    x = _array(x)
    axis = range(x.ndim) if axis is None else axis
    axes = {handle_negative_axis(x, a) for a in (axis if isinstance(axis, Iterable) else [axis])}
    return x.squeeze(tuple(a for a in axes if x.shape[a] == 1))


def _check_divides(tp: int, rf: int) -> None:
    if not 1 <= tp <= rf or rf % tp:
        raise ValueError(f"The {rf} replicas do not divide into tensor-parallel groups of {tp}.")


def tensor_parallel_input(
    input_data: Array, tp: int, rf: int, repeat_fn: Callable[[Array, int], Array] | None = None
) -> Array:
    """Samples as a stream's data, for `rf` replicas of which each run of `tp` shares a sample.

    Member `i` of each run gets its sample from `repeat_fn(data, i)`, where `data` is a copy of all
    samples with a new axis 1.
    """
    _check_divides(tp, rf)
    data = _array(input_data)[:, None]
    if len(data) % (rf // tp):
        raise ValueError(f"{len(data)} samples do not divide among {rf // tp} groups of replicas.")
    copies = [repeat_fn(data.copy(), i) if repeat_fn else data for i in range(tp)]
    return squeeze_safe(np.concatenate(copies, 1).reshape(-1, rf, *data.shape[2:]), (0, 1))


def tensor_parallel_output(
    output_data: Array,
    num_host_transfers: int,
    tp: int,
    rf: int,
    data_shape: Sequence[int],
    tp_identical: bool = True,
    true_num_host_transfers: int | None = None,
) -> Array:
    """A stream's data by sample: the inverse of `tensor_parallel_input`.

    Without `tp_identical`, axis 1 holds the results of all `tp` members.
    """
    _check_divides(tp, rf)
    data = _array(output_data).reshape(num_host_transfers, rf // tp, tp, *data_shape)
    samples = data[:true_num_host_transfers].reshape(-1, tp, *data_shape)
    return samples[:, 0] if tp_identical else samples
