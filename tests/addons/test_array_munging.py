import numpy as np
import pytest
from numpy.testing import assert_array_equal

from replicasim import addons
from replicasim.addons.array_munging import tensor_parallel_output

X = np.arange(48).reshape(2, 4, 6)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_shards_and_their_inverses(axis):
    shards, half = addons.shard(X, 2, axis), X.shape[axis] // 2
    assert_array_equal(shards, [X.take(range(half), axis), X.take(range(half, 2 * half), axis)])
    assert_array_equal(addons.unshard(shards, axis), X)
    assert_array_equal(addons.unshard_arrays([shards[:1], shards[1:]], axis), X)


def test_repeats():
    assert_array_equal(addons.repeat(X, 3), [X, X, X])
    assert_array_equal(addons.repeat(X, 3, -1), np.stack([X] * 3, -1))
    assert_array_equal(addons.repeat_axis(X, 2), [*X, *X])
    assert_array_equal(addons.repeat_axis(X, 3, -1), np.tile(X, 3))


def test_blocks():
    blocks = addons.split2D(X, 2, 3, 1, -1)
    assert [len(row) for row in blocks] == [3, 3]
    assert_array_equal(blocks[1][2], X[:, 2:, 4:])
    stacked = addons.shard2D(X, 2, 3, 1, -1)
    assert_array_equal(stacked, [*blocks[0], *blocks[1]])
    assert_array_equal(addons.unshard2D(stacked, 2, 3, 1, -1), X)


def test_repeated_shards():
    a, b = X[..., :3], X[..., 3:]
    assert_array_equal(addons.repeat_shard(X, 3, 2, -1), [a, b, a, b, a, b])
    assert_array_equal(addons.repeat_shard(X, 3, 2, -1, "strided"), [a, a, a, b, b, b])


def test_padding_squeezing_and_axes():
    assert addons.pad_axis(np.array([[1], [2]]), 3, -1, 7).tolist() == [[1, 7, 7], [2, 7, 7]]
    assert addons.pad_axis(np.array([1]), 2, 0).tolist() == [1, 0]
    shapes = [addons.squeeze_safe(np.zeros((1, 2, 1)), a).shape for a in (None, 1, -1, [0, 1])]
    assert shapes == [(2,), (1, 2, 1), (1, 2), (2, 1)]
    assert [addons.handle_negative_axis(X, axis) for axis in (-3, -1, 2)] == [0, 2, 2]


def test_tensor_parallel_layout():
    samples = np.arange(8).reshape(4, 2)

    def shifted(data, member):
        assert data.shape == (4, 1, 2)
        data += 100 * member
        return data

    laid_out = addons.tensor_parallel_input(samples, 2, 4, shifted)
    assert laid_out[..., 0].tolist() == [[0, 100, 2, 102], [4, 104, 6, 106]]
    assert addons.tensor_parallel_input(samples, 2, 8).shape == (8, 2)
    assert addons.tensor_parallel_input(samples, 1, 1).shape == (4, 2)
    assert addons.tensor_parallel_input(samples[:1, :1], 1, 1).shape == (1,)
    assert_array_equal(tensor_parallel_output(laid_out, 2, 2, 4, (2,)), samples)
    every = tensor_parallel_output(laid_out, 2, 2, 4, (2,), False, true_num_host_transfers=1)
    assert every[..., 0].tolist() == [[0, 100], [2, 102]]


@pytest.mark.parametrize(
    ("error", "function", "arguments"),
    [
        (ValueError, addons.shard, (X, 4, -1)),
        (ValueError, addons.unshard_arrays, ([X[:1], X[:1, 0]], 0)),
        (ValueError, addons.unshard2D, (X, 2, 3, 0, 1)),
        (ValueError, addons.repeat_shard, (X, 1, 2, 0, "other")),
        (AssertionError, addons.pad_axis, (X, 5, -1)),
        (IndexError, addons.handle_negative_axis, (X, 3)),
        (IndexError, addons.handle_negative_axis, (X, -4)),
        (IndexError, addons.handle_negative_axis, (np.array(1), 0)),
        (ValueError, addons.tensor_parallel_input, (X, 3, 4)),
        (ValueError, addons.tensor_parallel_input, (X, 1, 4)),
        (ValueError, tensor_parallel_output, (X, 1, 3, 4, (12,))),
    ],
)
def test_faults(error, function, arguments):
    with pytest.raises(error):
        function(*arguments)
