import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError, RunError
from tests.harness import store
from tests.session.programs import echo

any_launch = pytest.mark.any_launch


def test_a_stream_belongs_to_the_main_graph():
    ir = rs.Ir()
    with ir.create_empty_graph():
        source = rs.h2d_stream(iter([np.int64(2)]), rs.int32)
        sink = rs.d2h_stream([2], rs.int32)
    assert (source.tensor_id, sink.tensor_id) == ("h2d_stream", "d2h_stream")
    assert (source.shape, source.dtype, source.spec) == ((2,), rs.int32, sink.spec)
    with ir.main_graph:
        assert rs.variable(1, name="h2d_stream").name.startswith("h2d_stream__t")
        assert ops.host_load(source, "x").name == "x"
        for data in ([[1, 2]], [1.0, 2.0]):
            with pytest.raises(ValueError):
                ops.host_store(sink, rs.constant(data))
        with pytest.raises(TypeError):
            ops.host_load(sink)
    with rs.Ir().main_graph, pytest.raises(ValueError, match="another Ir"):
        ops.host_load(source)
    with pytest.raises(NotImplementedError):
        rs.streams.Stream()


@pytest.mark.parametrize("shape", [(), (1,), (1, 3), (0,)])
@pytest.mark.parametrize("transfers", [1, 3])
@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=any_launch)])
def test_host_shapes(shape, transfers, replicas):
    session, source, sink = echo(shape, transfers=transfers, replicas=replicas)
    full = (*(count for count in (transfers, replicas) if count > 1), *shape)
    data = np.arange(np.prod(full), dtype="float32").reshape(full)
    assert session._full_input_shape(shape) == session.create_host_outputs()[sink].shape == full
    assert session.expected_inputs() == {source}
    with session:
        first, second = session.run({source: data}), session.run({source: -data})
    assert type(first) is dict and type(first[sink]) is np.ndarray
    np.testing.assert_array_equal(first[sink], data, strict=True)
    np.testing.assert_array_equal(second[sink], -data, strict=True)


@any_launch
def test_each_replica_counts_the_transfers_that_it_executes():
    ir = rs.Ir(2)
    ir.num_host_transfers = 2
    with ir.main_graph:
        source = rs.h2d_stream([], rs.int32)
        skips = rs.variable([True, False], replica_grouping=ir.replica_grouping(group_size=1))

        def skip():
            ops.host_load(source)

        ops.conditional(skips, ir.create_graph(skip), ir.create_graph(lambda: None))
        out = store(ops.host_load(source))
    with rs.Session(ir) as session:
        for _ in range(2):
            assert session.run({source: [[1, 2], [3, 4]]})[out][0].tolist() == [3, 2]


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=any_launch)])
def test_slices_left_over_keep_what_they_held(replicas):
    session, source, sink = echo([], transfers=3, replicas=replicas, repeats=2)
    shape = (5, replicas) if replicas > 1 else (5,)
    result = np.full(shape, -1, "float32")
    with session:
        assert session.run_with_outputs({source: np.ones(shape)}, {sink: result}) is None
    assert np.all(result[:2] == 1) and np.all(result[2:] == -1)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=any_launch)])
def test_too_many_transfers_fail_even_with_a_longer_array(replicas):
    session, source, _ = echo([], transfers=2, replicas=replicas, repeats=3)
    with session:
        for _ in range(2):
            with pytest.raises(RunError, match="Unable to fetch"):
                session.run({source: np.ones((5, replicas))})


def test_loads_and_stores_are_snapshots():
    ir = rs.Ir()
    with ir.main_graph:
        source = rs.h2d_stream([2], rs.int32)
        x = ops.host_load(source)
        before = store(x)
        x += 1
        after = store(x)
    data = np.int32([1, 2])
    with rs.Session(ir) as session:
        outputs = session.run({source: data})
    assert [a.tolist() for a in (data, outputs[before], outputs[after])] == [[1, 2], [1, 2], [2, 3]]


@pytest.mark.parametrize(
    ("shape", "dtype", "data"),
    [
        ((), rs.float32, 1.5),
        ((1,), rs.int32, 3),
        ((), rs.bool, [[True]]),
        ((2,), rs.uint32, np.uint64([1, 2])),
        ((2, 2), rs.float32, np.arange(8.0).reshape(4, 2)[::-2].T),
        ((2,), rs.float32, np.array([1, 2], ">f4")),
        ((2,), rs.int64, np.array([2**40, 1])),
        ((), rs.float64, np.float64(0.1)),
    ],
)
def test_inputs_that_are_accepted(shape, dtype, data):
    session, source, sink = echo(shape, dtype)
    with session:
        assert session.run({source: data})[sink].tolist() == np.reshape(data, shape).tolist()


@pytest.mark.parametrize("dtype", [rs.float32, rs.float64])
def test_torch_inputs_and_outputs(dtype):
    torch = pytest.importorskip("torch")
    data = torch.arange(6.0, dtype=torch.float64, requires_grad=True).reshape(2, 3).T
    session, source, sink = echo(data.shape, dtype)
    result = torch.zeros(data.shape, dtype=dtype.as_torch())
    with session:
        session.run_with_outputs({source: data}, {sink: result})
    assert type(source.shape) is tuple and result.tolist() == data.tolist()


def test_a_wide_memory_map_is_an_input_like_any_other(tmp_path):
    data = np.memmap(tmp_path / "x", "float64", "w+", shape=2)
    data[:] = 1, 2
    session, source, sink = echo([2])
    with session:
        assert session.run({source: data})[sink].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "data", "stored"),
    [(rs.int32, np.int64([7]), np.int32([7])), (rs.float8_143, np.uint8([7]), np.uint8([7]))],
)
def test_the_two_dtypes_that_may_feed_another(dtype, data, stored):
    session, source, sink = echo([1], dtype)
    with session:
        result = session.run({source: data}, downcast_inputs=False)[sink]
    assert (result.dtype, result.tobytes()) == (dtype.as_numpy(), stored.tobytes())


@pytest.mark.parametrize(("data", "downcast"), [(1, True), (np.float16(1), True), (1.0, False)])
def test_inputs_are_not_cast(data, downcast):
    session, source, _ = echo([])
    with session, pytest.raises(RunError, match="Type discrepancy"):
        session.run({source: data}, downcast_inputs=downcast)


def test_keys_are_exactly_the_used_streams():
    session, source, sink = echo([])
    data = np.zeros((), "float32")
    for keys in ([], [sink], [source, sink], ["source"]):
        with session, pytest.raises(ValueError, match="Unexpected/Missing"):
            session.run(dict.fromkeys(keys, data))
    for keys in ([], [source], [source, sink]):
        with session, pytest.raises(ValueError, match="Unexpected/Missing"):
            session.run_with_outputs({source: data}, dict.fromkeys(keys, data))


@pytest.mark.parametrize("shape", [(), (3, 2), (2, 2, 4), (3, 3, 4), (3, 2, 1), (3, 2, 1, 4)])
def test_shapes_are_checked_even_while_detached(shape):
    session, source, sink = echo([4], transfers=3, replicas=2)
    session._validate_run_inputs({source: np.zeros((4, 2, 4))})
    with pytest.raises(ValueError, match=r"'source'.*\(3, 2, 4\)"):
        session._validate_run_inputs({source: np.zeros(shape)})
    with pytest.raises(ValueError, match=r"'sink'.*\(3, 2, 4\)"):
        session._validate_run_outputs({sink: np.zeros(shape)})


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (np.zeros(4, "float32")[::2], ProgramError),
        (np.zeros(2, "int32"), ValueError),
        (np.broadcast_to(np.float32(0), 2), ValueError),
        ([0.0, 0.0], ValueError),
    ],
)
def test_outputs_that_cannot_be_filled(output, error):
    session, source, sink = echo([2])
    with session, pytest.raises(error, match="'sink'"):
        session.run_with_outputs({source: [1.0, 2.0]}, {sink: output})
