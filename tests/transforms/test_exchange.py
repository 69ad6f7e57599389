import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.transforms import io_tile_exchange, merge_exchange
from tests.harness import evaluate


@pytest.mark.parametrize("exchange", [merge_exchange, io_tile_exchange])
def test_an_exchange_needs_a_graph(exchange):
    with pytest.raises(RuntimeError, match="no current graph"), exchange():
        pass


@pytest.mark.parametrize(
    ("exchange", "tile_set"), [(merge_exchange, "compute"), (io_tile_exchange, "io")]
)
def test_an_exchange_keeps_values(exchange, tile_set):
    def program(a, b):
        buffer = rs.remote_buffer((), rs.int32, 2)
        with exchange():
            ops.remote_store(buffer, 0, a)
            ops.remote_store(buffer, 1, b)
        with exchange():
            first = ops.remote_load(buffer, 1)
            second = ops.remote_load_(buffer, 0, ops.init((), rs.int32))
        assert first.tile_set == second.tile_set == tile_set
        return first, second

    assert evaluate(program, np.int32(1), np.int32(2)) == [2, 1]


@pytest.mark.parametrize(
    ("use", "phrase"),
    [
        (lambda buffer, t: -t, "is not a transfer"),
        (lambda buffer, t: ops.remote_store(buffer, 0, t), "remote_store uses the result"),
    ],
)
def test_overlap_is_verified_unless_declined(use, phrase):
    with rs.Ir().main_graph:
        buffer = rs.remote_buffer((), rs.int32)
        with io_tile_exchange(verify_overlap=False):
            use(buffer, ops.remote_load(buffer, 0))
        with pytest.raises(RuntimeError, match=phrase), io_tile_exchange():
            use(buffer, ops.remote_load(buffer, 0))
