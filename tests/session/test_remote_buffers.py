import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError, RunError
from tests.harness import evaluate, store


@pytest.fixture
def buffer():
    """A buffer of a new Ir whose main graph is current."""
    with rs.Ir().main_graph:
        yield rs.remote_buffer([2], rs.int32)


def test_members(buffer):
    assert (buffer.tensor_shape, buffer.tensor_dtype) == ((2,), rs.int32)
    assert (buffer.entries, buffer.meta_shape, buffer.remote_buffer_id) == (1, (), 1)
    assert rs.RemoteBuffer((), rs.int32, np.int64(2)).remote_buffer_id == 2
    buffer.set_remote_buffer_info(rs.float16, [3], 4)
    assert (buffer.tensor_shape, buffer.tensor_dtype, buffer.entries) == ((3,), rs.float16, 4)
    for name in ("tensor_shape", "tensor_dtype", "remote_buffer_id"):
        with pytest.raises(AttributeError):
            setattr(buffer, name, None)


def test_entries_are_positive(buffer):
    with pytest.raises(ValueError, match="positive integer"):
        buffer.entries = 0
    with pytest.raises(ValueError, match="positive integer"):
        rs.remote_buffer([2], rs.int32, -1)


@pytest.mark.parametrize("data", [[1.0, 2.0], [[1, 2]]])
def test_tensors_must_match(buffer, data):
    for transfer in (ops.remote_store, ops.remote_load_):
        with pytest.raises(ValueError, match="does not match buffer"):
            transfer(buffer, 0, rs.variable(data))


def test_loads_give_the_meta_shape(buffer):
    buffer.meta_shape = [2, 2]
    t = rs.variable([0, 0]) + 0
    loaded = ops.remote_load(buffer, 0), ops.remote_load_(buffer, 0, t), t
    assert [t.meta_shape for t in loaded] == [(2, 2)] * 3
    buffer.validate_tensor_matches_buffer(rs.constant([[1, 2], [3, 4]]), num_shards=2)
    with pytest.raises(ValueError, match="does not match buffer"):
        buffer.validate_tensor_matches_buffer(t, num_shards=2)


@pytest.mark.any_launch
def test_each_replica_has_its_own_entries():
    def fn(x, offset):
        buffer = rs.remote_buffer([], rs.int32)
        ops.remote_store(buffer, 0, -x)
        ops.remote_store(buffer, np.int64(1), x)
        buffer.entries = 2
        loaded = ops.remote_load(buffer, offset)
        loaded += 100
        alias = ops.remote_load_(buffer, offset, x)
        alias += 10
        return loaded, x

    results = evaluate(fn, np.int32([1, 2]), np.uint32([0, 1]), replicas=2)
    assert [result.tolist() for result in results] == [[99, 102], [9, 12]]


def test_an_offset_may_lie_elsewhere(buffer):
    offset = rs.constant(0) + 0
    with rs.ipu(1), rs.io_tiles():
        t = rs.variable([1, 2]) + 1
        ops.remote_store(buffer, offset, t)
        t += 5
        out = store(ops.remote_load_(buffer, offset, t))
    with rs.Session(rs.gir()) as session:
        assert session.run()[out].tolist() == [2, 3]


@pytest.mark.parametrize("offset", [-1, 1])
def test_a_fixed_offset_is_checked_by_the_session(buffer, offset):
    ops.remote_load(buffer, offset)
    with pytest.raises(ProgramError, match=rf"test_remote_buffers\.py:\d+: .* offset {offset} "):
        rs.Session(rs.gir())


def test_a_buffer_that_changed_under_an_op_is_reported(buffer):
    store(ops.remote_load(buffer, 0))
    buffer.set_remote_buffer_info(rs.int32, [3], 1)
    with pytest.raises(ProgramError, match=r"remote_load.*does not match buffer"):
        rs.Session(rs.gir())


def test_a_computed_offset_is_checked_by_the_run(buffer):
    offset = rs.h2d_stream([], rs.int32)
    rs.remote_variable([3, 4], buffer)
    out = store(ops.remote_load(buffer, ops.host_load(offset)))
    with rs.Session(rs.gir()) as session:
        for bad in (-1, 1):
            with pytest.raises(RunError, match=f"offset {bad} "):
                session.run({offset: bad})
        assert session.run({offset: 0})[out].tolist() == [3, 4]


def test_a_remote_variable_changes_only_by_stores(buffer):
    buffer.entries = 2
    kept = rs.remote_variable([1, 2], buffer, 0)
    stored = rs.remote_variable([[3, 4]], buffer, 1)

    def body():
        first, second = ops.remote_load(buffer, 0), ops.remote_load(buffer, 1)
        first += second
        ops.remote_store(buffer, 1, first)

    ops.call(rs.gir().create_graph(body))
    with rs.Session(rs.gir()) as session:
        session.run()
        session.run()
    assert session.get_tensor_data(kept).tolist() == [1, 2]
    assert session.get_tensor_data(stored).tolist() == [[5, 8]]


@pytest.mark.parametrize("data", [[1.0, 2.0], [1, 2, 3]])
def test_a_remote_variable_must_fit(buffer, data):
    with pytest.raises(ValueError, match="does not match buffer"):
        rs.remote_variable(data, buffer)


def test_code_loads(buffer):
    graph = rs.gir().create_graph(lambda: None)
    with pytest.raises(ValueError, match="cannot load the code"):
        ops.remote_code_load(rs.gcg(), "executable")
    with pytest.raises(NotImplementedError):
        ops.remote_code_load(graph, "buffer")
    with pytest.raises(TypeError):
        ops.remote_code_load("graph", "executable")
    ops.remote_code_load(graph, "executable")
    with rs.Session(rs.gir()) as session:
        assert session.run() == {}
