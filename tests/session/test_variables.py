import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import store
from tests.session.programs import counter


@pytest.mark.parametrize("dtype", [rs.bool, *rs.testing.get_all_dtypes()], ids=repr)
@pytest.mark.parametrize("shape", [(), (2, 3), (0, 2)])
def test_every_dtype_and_shape_goes_there_and_back(dtype, shape):
    data = rs.utils.to_numpy(np.arange(1.0, np.prod(shape) + 1).reshape(shape), dtype)
    ir = rs.Ir()
    with ir.main_graph:
        w, c = rs.variable(data, dtype), rs.constant(data, dtype)
        out = store(w)
    with rs.Session(ir) as session:
        arrays = [session.run()[out], *session.get_tensors_data(t for t in (w, c)).values()]
    assert len(arrays) == 3
    for array in arrays:
        assert type(array) is np.ndarray and array.flags.c_contiguous
        np.testing.assert_array_equal(array, data, strict=True)


def test_the_callers_arrays_are_copied():
    data = np.int32([1])
    ir, w, _ = counter(data)
    data[0] = 50
    with rs.Session(ir) as session:
        session.run()
        assert session.get_tensor_data(w) == 2
        session.write_variable_data(w, data)
        session.run()
    assert (session.get_tensor_data(w), data) == (51, 50)


def test_reading_a_constant_does_not_fetch():
    ir, w, _ = counter()
    with rs.Session(ir) as session:
        session.run()
        assert session.get_tensor_data(ir.main_graph.constants[0]) == 1
        assert not w.in_sync_with_ipu


def test_a_write_changes_only_the_variables_named():
    ir, w, _ = counter()
    with ir.main_graph:
        a, b = rs.variable(1.0), rs.variable(2.0)
    session = rs.Session(ir)
    session.write_variable_data(w, 7.9)
    with session:
        values = session.get_tensors_data([a, b])
        session.run()
        session.write_variables_data({a: values[b], b: values[a]})
    assert session.get_tensors_data([w, a, b]) == {w: 8, a: 2, b: 1}


def test_refused_reads_and_writes():
    ir, w, _ = counter([1.0, 2.0])
    with ir.main_graph:
        computed, c = w + w, rs.constant(1, name="c")
        small = rs.variable(1.0, rs.float8_143)
    session = rs.Session(ir)
    with pytest.raises(TypeError, match="is not of type Constant or Variable"):
        session.get_tensor_data(computed)
    with pytest.raises(TypeError, match=r"^Tensor c is not of type"):
        session.write_variable_data(c, 1)
    with pytest.raises(TypeError):
        session.write_variables_data({w: np.float32([5, 5]), small: 1.0})
    with pytest.raises(TypeError):
        session.write_variable_data(w, np.zeros(3))
    with pytest.raises(ValueError):
        session.write_variable_data(w, np.zeros(3, "float32"))
    with pytest.raises(ValueError, match="another Ir"):
        session.get_tensor_data(counter()[1])
    assert session.get_tensor_data(w).tolist() == [1, 2]


@pytest.mark.any_launch
@pytest.mark.parametrize("assignment", [[0, 0, 0, 0], [0, 1, 0, 1], [0, 1, 1, 0], [0, 1, 2, 3]])
@pytest.mark.parametrize("mode", ["one_per_group", "all_replicas"])
def test_grouped_variables(assignment, mode):
    ir = rs.Ir(4)
    groups = max(assignment) + 1
    rows = np.arange(2 * groups, dtype="int32").reshape(groups, 2)
    data = rows if groups > 1 else rows[0]
    with ir.main_graph:
        grouping = ir.replica_grouping_from_assignments(assignment)
        w = rs.variable(data, replica_grouping=grouping, retrieval_mode=mode)
        step = rs.h2d_stream([], rs.int32)
        w += ops.host_load(step)
        out = store(w)
    steps = np.int32([100, 200, 300, 400])
    updated = rows[assignment] + steps[:, None]
    lowest = updated[[assignment.index(group) for group in range(groups)]]
    everyone = mode == "all_replicas"

    session = rs.Session(ir)
    assert session.get_tensor_data(w).tolist() == (rows[assignment] if everyone else data).tolist()
    with session:
        assert session.run({step: steps})[out].tolist() == updated.tolist()
    expected = updated if everyone else lowest.reshape(data.shape)
    assert session.get_tensor_data(w).tolist() == expected.tolist()
    with session:
        assert session.run({step: 0 * steps})[out].tolist() == lowest[assignment].tolist()
        if everyone and groups < 4:
            with pytest.raises(NotImplementedError):
                session.write_variable_data(w, data)
        else:
            session.write_variable_data(w, data)
            assert session.run({step: steps})[out].tolist() == updated.tolist()


@pytest.mark.any_launch
def test_the_replication_factor_can_be_set_last():
    ir, w, out = counter([0, 1], retrieval_mode="all_replicas")
    ir.replication_factor = 3
    with rs.Session(ir) as session:
        assert session.run()[out].tolist() == session.get_tensor_data(w).tolist() == [[1, 2]] * 3


def memory_map(path, mode):
    np.float32([[1, 2], [3, 4]]).tofile(path)
    return np.memmap(path, "float32", mode, shape=(2, 2))


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.any_launch)])
def test_a_memory_map_is_the_host_copy(tmp_path, replicas):
    data, flushed = memory_map(tmp_path / "w", "r+"), []
    ir, w, _ = counter(data, replicas)
    with rs.Session(ir) as session:
        data.flush = lambda: flushed.append(data[0, 0])
        session.run()
        assert (data[0, 0], flushed) == (1, [])
        assert session.get_tensor_data(w) is w._memmap_arr is data
        assert flushed == [2]
        session.run()
    assert np.fromfile(tmp_path / "w", "float32").tolist() == [3, 4, 5, 6]


def test_a_read_only_memory_map_stops_every_fetch(tmp_path):
    ir, w, out = counter()
    with ir.main_graph:
        mapped = rs.variable(memory_map(tmp_path / "w", "r"))
        mapped += 1
    with rs.Session(ir) as session:
        assert session.get_tensor_data(w) == 0
        assert session.run()[out] == 1
        for fetch in (session.weights_to_host, lambda: session.get_tensor_data(w)):
            with pytest.raises(ProgramError, match="read-only"):
                fetch()
    assert (session.get_tensor_data(w), session.get_tensor_data(mapped)[0, 0]) == (0, 1)


def test_a_memory_map_is_copied_for_a_grouping_without_a_stride(tmp_path, capsys, recwarn):
    data, ir = memory_map(tmp_path / "w", "r"), rs.Ir(4)
    with ir.main_graph:
        w = rs.variable(data, replica_grouping=ir.replica_grouping_from_assignments([0, 1, 1, 0]))
        w += 1
    assert capsys.readouterr().err.count("non-const replica grouping") == 1 and not recwarn
    with rs.Session(ir) as session:
        session.run()
    assert (session.get_tensor_data(w)[0, 0], data[0, 0]) == (2, 1)
