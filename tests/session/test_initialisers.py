"""Variables whose data is made only when a session needs it."""

import sys
import tracemalloc

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.processes import cli, execute, mpirun, write_script

KINDS = ("plain", "remote", "sharded", "remote sharded")
VALUES = np.arange(30, dtype=np.float32).reshape(2, 3, 5)


def doubled(kind, data, group, **how):
    """A variable of this kind with (3, 5) on each replica, which each run doubles."""
    how |= {"name": "w", "replica_grouping": group}
    if kind == "plain":
        w = t = rs.variable(data, **how)
    elif kind == "sharded":
        w, t = rs.replica_sharded_variable(data, **how)
    elif kind == "remote":
        buffer = rs.remote_buffer((3, 5), rs.float32)
        w = rs.remote_variable(data, buffer, **how)
    else:
        buffer = rs.replica_sharded_buffer(VALUES.shape, rs.float32, group)
        w = rs.remote_replica_sharded_variable(data, buffer, **how)
    with rs.in_sequence():
        if "remote" in kind:
            t = ops.remote_load(buffer, 0)
            ops.remote_store(buffer, 0, t + t)
        else:
            ops.scaled_add_(t, t)
    return w


def alone(data, **how):
    ir = rs.Ir()
    with ir.main_graph:
        w = rs.variable(data, name="w", **how)
        ops.add(w, w)
    return rs.Session(ir), w


@pytest.mark.parametrize("per_group", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_called_once_on_entering(kind, per_group):
    calls, source = [], VALUES.copy()

    def initialiser(*group):
        calls.append(group)
        return source[group]

    ir = rs.Ir(4)
    with ir.main_graph:
        shape = VALUES.shape[per_group:]
        w = doubled(kind, initialiser, ir.replica_grouping(2), shape=shape, per_group=per_group)
    session = rs.Session(ir)
    assert (w.shape, w.shape_on_host, w.dtype, calls) == ((3, 5), (2, 3, 5), rs.float32, [])
    for _ in range(2):
        with session:
            session.run()
    assert calls == ([(0,), (1,)] if per_group else [()])
    np.testing.assert_array_equal(session.get_tensor_data(w), 4 * VALUES)
    np.testing.assert_array_equal(source, VALUES)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_not_called_for_a_variable_that_was_written(kind):
    ir = rs.Ir(4)
    with ir.main_graph:
        w = doubled(kind, pytest.fail, ir.replica_grouping(2), shape=(3, 5), per_group=True)
    session = rs.Session(ir)
    session.write_variable_data(w, VALUES)
    with session:
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(w), 2 * VALUES)


@pytest.mark.parametrize("shape", [(), (0, 2), (2,)])
def test_reading_calls_it_and_casts(shape):
    session, w = alone(
        lambda g: np.full(shape, g + 3), dtype=rs.float16, shape=shape, per_group=True
    )
    np.testing.assert_array_equal(
        session.get_tensor_data(w), np.full(shape, 3, np.float16), strict=True
    )


def test_a_memory_map_that_it_returns_is_only_read(tmp_path):
    np.save(path := tmp_path / "w.npy", np.ones(3))
    session, w = alone(lambda: np.load(path, mmap_mode="r"), shape=(3,))
    with session:
        session.write_variable_data(w, np.zeros(3, np.float32))
    assert np.load(path).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("result", "error", "words"),
    [
        (np.zeros(1), ValueError, r"shape \(1,\), but `shape` is \(3,\)"),
        (None, TypeError, "what cannot be a variable's data.*None"),
        ([1, 2, 3], TypeError, "int32 data, but without a `dtype` the variable is float32"),
    ],
)
def test_a_wrong_result_is_refused(result, error, words):
    session, _ = alone(lambda: result, shape=(3,))
    start = r"test_initialisers.py:\d+: the initialiser of variable 'w' returned "
    with pytest.raises(error, match=start + words), session:
        pass
    assert not session.is_attached


def test_after_a_failure_only_the_missing_groups_are_made():
    calls = []

    def initialiser(group):
        calls.append(group)
        if calls == [0, 1]:
            raise OSError("no such checkpoint")
        return group

    ir = rs.Ir(3)
    with ir.main_graph:
        each = ir.replica_grouping(group_size=1)
        w = rs.variable(initialiser, rs.int32, "w", replica_grouping=each, shape=(), per_group=True)
        ops.add(w, w)
    session = rs.Session(ir)
    with pytest.raises(OSError, match="variable 'w' for group 1 raised this"):
        session.get_tensor_data(w)
    assert (session.get_tensor_data(w).tolist(), calls) == ([0, 1, 2], [0, 1, 1, 2])


def test_wrong_arguments_are_refused_at_once():
    ir = rs.Ir(4)
    with ir.main_graph:
        with pytest.raises(TypeError, match="needs `shape`"):
            rs.variable(pytest.fail)
        with pytest.raises(TypeError, match="`data` is no function"):
            rs.variable(np.zeros(3), shape=(3,))
        with pytest.raises(ProgramError, match="first axis is 2 long"):
            rs.variable(pytest.fail, shape=(3,), replica_grouping=ir.replica_grouping(2))
        assert not ir.main_graph.variables
        classes = rs.variable(pytest.fail, rs.int32, shape=())
        with pytest.raises(ProgramError, match="cannot have an initialiser"):
            ops.onehot(rs.constant([0]), classes, rs.constant([0, 1]), 0)


def test_only_one_group_is_held_beside_the_host_copy():
    ir, size = rs.Ir(8), 2**18
    with ir.main_graph:
        w = rs.variable(
            lambda g: np.full(size, g, np.float32),
            replica_grouping=ir.replica_grouping(group_size=1),
            shape=(size,),
            per_group=True,
        )
        ops.add(w, w)
    session = rs.Session(ir)
    tracemalloc.start()
    try:
        session.get_tensor_data(w)
        assert tracemalloc.get_traced_memory()[1] < 9.5 * 4 * size
    finally:
        tracemalloc.stop()


def test_a_broadcast_view_is_read_when_the_variable_is_made():
    row = np.arange(3.0)
    session, w = alone(np.broadcast_to(row, (2, 3)))
    row[:] = 9
    data = session.get_tensor_data(w)
    assert data.tolist() == [[0, 1, 2]] * 2 and data.flags.c_contiguous and data.flags.writeable


HUGE = """
    import sys, tracemalloc
    import numpy as np
    import replicasim as rs
    from replicasim.ops import collectives

    # Overlapping rows, so that 128 GiB of elements, none of them broadcast, lie in 2 MiB.
    array = np.lib.stride_tricks.sliding_window_view(np.zeros(2**18 - 1), 2**17)
    mapped = np.memmap(sys.argv[1], np.float32, "w+", shape=(2, 2**13, 2**13))
    tracemalloc.start()

    ir = rs.Ir(4)
    with ir.main_graph:
        uneven = ir.replica_grouping_from_assignments([0, 1, 1, 0])
        rs.variable(mapped, replica_grouping=uneven)
        for data, how in (
            (array, {}),
            (np.broadcast_to(0.0, array.shape), {}),
            (lambda: sys.exit("called"), {"shape": array.shape}),
        ):
            _, shard = rs.replica_sharded_variable(data, **how)
            whole = collectives.replicated_all_gather(shard)
            gradient = whole @ whole.T
            shard += collectives.replicated_reduce_scatter(gradient, "mean", None, True)
    print("MiB:", tracemalloc.get_traced_memory()[1] >> 20)
    tracemalloc.stop()
    rs.Session(ir)
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "schedule", "tiles", "estimate", "report"])
def test_inspecting_takes_no_memory_for_weights(tmp_path, command):
    flags = {
        "estimate": ["--machine", "docs/cluster.json"],
        "report": ["-o", tmp_path / "report.html"],
    }.get(command, [])
    result = cli(command, *flags, write_script(tmp_path, HUGE), tmp_path / "weights")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[1]) < 8


def test_sessions_before_the_inspected_one_have_their_data(tmp_path):
    script = """
        import replicasim as rs, numpy as np
        for _ in range(2):
            ir, data = rs.Ir(), np.ones(2)
            with ir.main_graph:
                w = rs.variable(data)
                w += 1
            data[:] = 0
            with rs.Session(ir) as session:
                print("read", session.get_tensor_data(w))
    """
    result = cli("check", "--session", "2", write_script(tmp_path, script))
    assert result.stdout.count("read [1. 1.]") == 1, result.stderr


def test_when_every_rank_runs_the_script_rank_0s_values_are_used(tmp_path):
    script = """
        import replicasim as rs, numpy as np
        from mpi4py import MPI
        ir = rs.Ir(2)
        with ir.main_graph:
            w = rs.variable(lambda: np.full(2, MPI.COMM_WORLD.rank + 5.0), shape=(2,))
            w += 1
        with rs.Session(ir) as session:
            assert session.get_tensor_data(w).tolist() == [5, 5]
            session.run()
        assert session.get_tensor_data(w).tolist() == [6, 6]
    """
    result = execute(*mpirun(2), sys.executable, write_script(tmp_path, script))
    assert result.returncode == 0, result.stderr
