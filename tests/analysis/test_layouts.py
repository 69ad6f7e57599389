import tracemalloc

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim._reports.tiles import TileReport
from replicasim._tiles import blocks, columns, linear
from tests.harness import store
from tests.tiles.oracle import tile_of_each_element

TARGET = rs.Target(tiles=16)
SHAPE = (48, 80)
BLOCKS, LINEAR = blocks(SHAPE, 4, TARGET), linear(SHAPE, 4, TARGET)


@pytest.fixture(autouse=True)
def ir():
    ir = rs.Ir(4)
    with ir.main_graph:
        yield ir


def weight(shape=SHAPE):
    return rs.variable(np.zeros(shape, np.float32))


def stream(shape=SHAPE, dtype=rs.float32):
    return ops.host_load(rs.h2d_stream(shape, dtype))


def multiply(t):
    store(stream((8, t.shape[0]), t.dtype) @ t)


def layout(t):
    """The tile of each element, counted from that of the first."""
    return pattern(rs.tile_mapping(t, TARGET))


def pattern(mapping):
    tiles = tile_of_each_element(mapping)
    return ((tiles - tiles.flat[0]) % mapping.tiles).tolist()


def test_the_fallback_is_linear():
    w = weight()
    store(w)
    assert layout(w) == pattern(LINEAR) != pattern(BLOCKS)


@pytest.mark.parametrize("make", [weight, stream])
def test_matmul_asks_for_blocks(make):
    multiply(t := make())
    assert layout(t) == pattern(BLOCKS)


def test_gather_asks_for_columns_and_the_first_consumer_wins():
    table = weight()
    store(ops.gather(table, stream((3,), rs.int32)))
    multiply(table)
    assert layout(table) == pattern(columns(SHAPE, 4, TARGET, axis=0)) != pattern(BLOCKS)


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((80, 48), lambda t: t.T),
        ((80, 48), lambda t: t.T_),
        ((48 * 80,), lambda t: t.reshape(SHAPE)),
        ((80, 6, 8), lambda t: t.transpose((1, 2, 0)).reshape(SHAPE)),
        ((48, 240), lambda t: t[:, 80:160]),
        ((48, 30), lambda t: ops.concat([t, weight((48, 50))], 1)),
        (SHAPE, lambda t: -(t * 2 + 1)),
        (SHAPE, lambda t: ops.add_n([weight(), t, weight()])),
        (SHAPE, lambda t: ops.call(rs.gir().create_graph(lambda x: x + x, t), t)[0]),
    ],
)
def test_unwinding_gives_the_consumer_what_it_asked_for(shape, view):
    source = weight(shape)
    multiply(operand := view(source))
    assert layout(source) != pattern(linear(shape, 4, TARGET))
    assert layout(operand) == pattern(BLOCKS)


def test_every_term_of_a_sum_unwinds():
    terms = [weight() for _ in range(3)]
    multiply(ops.add_n(terms))
    assert [layout(t) for t in terms] == [pattern(BLOCKS)] * 3


def test_a_broadcast_operand_and_a_cast_are_dead_ends():
    full, row, half = weight(), weight((1, 80)), stream(dtype=rs.float16)
    multiply(row + full)
    multiply(ops.cast(half, rs.float32))
    assert layout(full) == pattern(BLOCKS)
    assert layout(row) == pattern(linear((1, 80), 4, TARGET))
    assert layout(half) == pattern(linear(SHAPE, 2, TARGET))


def test_an_elementwise_result_follows_its_first_full_input():
    blocked, plain = weight(), weight()
    multiply(blocked)
    assert layout(weight((80,)) + blocked + plain) == pattern(BLOCKS)
    assert layout(plain + blocked) == pattern(LINEAR)


def test_optimiser_state_lines_up_with_its_weight():
    w, momentum = weight(), weight()
    multiply(w)
    w += momentum
    assert layout(momentum) == pattern(BLOCKS)


def test_unwinding_passes_through_the_gather_of_a_shard():
    variable, shard = rs.replica_sharded_variable(np.zeros(SHAPE))
    multiply(ops.collectives.replicated_all_gather(shard))
    whole = rs.tile_mapping(variable, TARGET)
    assert pattern(whole) == pattern(BLOCKS)
    quarters = rs.tile_mapping(shard, TARGET).elements_per_tile()
    assert np.abs(quarters - whole.elements_per_tile() / 4).max() < 1


def test_small_tensors_take_one_tile_each_in_turn():
    small = [weight((32,)) for _ in range(3)]
    across = weight()[:8, :4] * 2
    tiles = [np.flatnonzero(rs.tile_mapping(t, TARGET).elements_per_tile()) for t in small]
    assert np.ravel(tiles).tolist() == [0, 1, 2]
    assert rs.tile_mapping(across, TARGET).tiles_used == 1


def test_the_values_on_a_tile():
    data = np.arange(100, dtype=np.float32)
    mapping = rs.tile_mapping(rs.variable(data))
    assert mapping.tiles == 1472
    assert mapping.values(data, 1).tolist() == list(range(32, 64))


def test_a_tensor_on_no_tile_is_refused():
    remote = rs.remote_variable(np.zeros(4), rs.remote_buffer((4,), rs.float32), name="far")
    with pytest.raises(ValueError, match=r"'far' is on no tile.*remote buffer"):
        rs.tile_mapping(remote)
    with pytest.raises(ValueError, match="never uses it"):
        rs.tile_mapping(rs.constant(1.0))
    with pytest.raises(TypeError, match="must be a Tensor"):
        rs.tile_mapping(np.zeros(4))


def test_a_long_chain_needs_no_recursion():
    t = w = weight()
    for _ in range(3000):
        t = -t
    multiply(t)
    assert layout(t) == layout(w) == pattern(BLOCKS)


def test_a_billion_elements_take_memory_for_tiles_only(ir):
    shape = (31_623, 31_627)
    buffer = rs.replica_sharded_buffer(shape, rs.float32)
    shard = ops.remote_load(buffer, 0)
    whole = ops.collectives.replicated_all_gather(shard)
    multiply(whole)
    ops.remote_store(buffer, 0, shard + ops.collectives.replica_sharded_slice(stream(shape)))
    tracemalloc.start()
    try:
        summary = TileReport(compile_ir(ir, rs.Options())).summary()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert summary["reorders"][0]["elements"] > 10**9
    assert not summary["fits"]
    assert peak < 1472 * 8 * 1024
