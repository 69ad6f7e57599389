"""Every rank runs the script."""

import sys

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._runtime.launch import environment
from replicasim.errors import ProgramError
from tests.harness import evaluate, store
from tests.processes import Job, cli, execute, write_script
from tests.runtime.ways import command

RANKED = """
    import sys
    import replicasim as rs
    from replicasim import ops

    rank = rs._runtime.launch.environment.launched().rank
    ir = rs.Ir(4)
    with ir.main_graph:
        ops.collectives.replicated_all_reduce_(rs.variable(1.0), {reduction})
    print(flush=True)
    with rs.Session(ir) as session:
        session.run()
        {then}
"""


def failure(tmp_path, way, reduction="'add'", then=""):
    script = write_script(tmp_path, RANKED.format(reduction=reduction, then=then))
    with Job(*command(way, script)) as job:
        for _ in range(4):
            job.process.stdout.read(1)
        result = job.finish(8)
    assert result.returncode != 0
    return result.stderr


both_ways = pytest.mark.parametrize("way", ["spmd", "bare mpirun"])


@both_ways
def test_different_graphs_are_named_once(tmp_path, way):
    message = failure(tmp_path, way, reduction="'max' if rank == 2 else 'add'")
    assert message.count("The ranks built different programs") == 1
    same, odd = message.split("The first difference:\n")[1].splitlines()[:2]
    assert same.startswith("  ranks 0-1, 3: model.py:8: replicated_all_reduce(")
    assert odd.startswith("  rank 2: model.py:8: replicated_all_reduce(")
    assert "add" in same
    assert "max" in odd


@both_ways
def test_one_run_too_many_is_named_once(tmp_path, way):
    message = failure(tmp_path, way, then="rank == 3 and session.run()")
    assert message.count("out of step") == 1
    assert "rank 3: runs session 1 at model.py:12" in message
    assert "ranks 0-2: reads variables of session 1" in message


@both_ways
def test_an_exception_on_one_rank_is_named_once(tmp_path, way):
    message = failure(tmp_path, way, then="1 / (rank - 1)")
    assert message.count("ZeroDivisionError") == 1
    assert "rank 1" in message


@both_ways
def test_a_rank_that_leaves_early_is_named(tmp_path, way):
    then = "pass\n    if rank == 1: sys.exit()\n    with session: pass"
    assert "rank 1: ends the script" in failure(tmp_path, way, then=then)


@both_ways
def test_an_exception_before_any_session_ends_the_job(tmp_path, way):
    assert (
        failure(tmp_path, way, reduction="print() or 1 / (rank - 1) and 'add'").count("ZeroDiv")
        == 1
    )


POPDIST = """
    import numpy as np
    import popdist, popxl
    from popxl import ops

    ir = popxl.Ir(replication="popdist")
    with ir.main_graph:
        stream, total = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
        ops.host_store(total, ops.collectives.replicated_all_reduce(ops.host_load(stream)))
    with popxl.Session(ir, "ipu_hw") as session:
        rank = popdist.getInstanceIndex()
        found = session.run({stream: 10**rank})[total]
    print(f"{rank} of {ir.replication_factor}: {found}\\n", end="")
"""


@pytest.mark.parametrize("how", [{"ranks": 3}, {}])
def test_popdist_instances_feed_their_own_replicas(tmp_path, how):
    result = cli("run", "--spmd", "-n", 3, write_script(tmp_path, POPDIST), **how)
    assert sorted(result.stdout.splitlines()) == [f"{r} of 3: 111" for r in range(3)], result.stderr


def test_popdist_under_a_bare_launcher_and_without_one(tmp_path):
    script = write_script(
        tmp_path, "\n    import replicasim; replicasim.compat.install()" + POPDIST
    )
    assert execute(sys.executable, script).stdout == "0 of 1: 1\n"
    assert "3 of 4: 1111" in execute(*command("bare mpirun", script)).stdout


@pytest.mark.mpi
def test_rank_zeros_data_counts_and_all_get_the_outputs():
    rank = environment.launched().rank
    found = evaluate(
        lambda x: x + rs.variable(100 * (rank + 1)), np.int32([1, 2, 3]) + rank, replicas=3
    )
    assert list(found) == [101, 102, 103]


@pytest.mark.mpi
def test_host_copies_become_rank_zeros():
    ir = rs.Ir(2)
    with ir.main_graph:
        w = rs.variable(environment.launched().rank + 5)
        store(w)
    with rs.Session(ir) as session:
        assert session.get_tensor_data(w) == 5


@pytest.mark.mpi
def test_ranks_stay_in_step_after_building_different_graphs():
    shape = (2, 3 if environment.launched().rank == 1 else 4)
    with pytest.raises(ProgramError, match=r"rank 1: stream 'h2d_stream': float32 \(3,\)"):
        evaluate(ops.negate, np.ones(shape, np.float32), replicas=2)
    assert list(evaluate(ops.negate, [1, 2], replicas=2)) == [-1, -2]


@pytest.mark.mpi
def test_popdist_variables_are_global():
    rank, size = environment.launched()
    ir = rs.Ir("popdist")
    ir.num_host_transfers = 2
    with ir.main_graph:
        w = rs.variable(np.arange(size), replica_grouping=ir.replica_grouping(group_size=1))
        stream = rs.h2d_stream((), rs.int32)
        w += ops.host_load(stream) * ops.host_load(stream)
        result = store(w)
    with rs.Session(ir) as session:
        assert session.run({stream: [rank, 10]})[result][0] == 11 * rank
    assert (ir.replication_factor, ir.instance_replication_factor) == (size, 1)
    assert list(session.get_tensor_data(w)) == [11 * r for r in range(size)]


def popdist_doubler(length, equal=False):
    ir = rs.Ir("popdist")
    with ir.main_graph:
        within = ir.replica_grouping() if equal else None
        stream = rs.h2d_stream((length,), rs.int32, equal_within=within)
        result = store(ops.host_load(stream) * 2)
    return rs.Session(ir), stream, result


@pytest.mark.mpi
@pytest.mark.parametrize("equal", [False, True])
def test_popdist_sends_no_stream_data_between_ranks(monkeypatch, equal):
    # Importing this starts MPI, which plain pytest must not do.
    from replicasim._runtime.comm.world import MpiChannel

    sent, send = [], MpiChannel.send

    def counting(channel, tag, data):
        sent.append(data.nbytes)
        send(channel, tag, data)

    data = np.arange(2**18, dtype=np.int32) + (0 if equal else environment.launched().rank)
    session, stream, result = popdist_doubler(data.size, equal)
    with session, monkeypatch.context() as patch:
        patch.setattr(MpiChannel, "send", counting)
        assert np.array_equal(session.run({stream: data})[result], 2 * data)
    assert 0 < sum(sent) < data.nbytes / 50


@pytest.mark.mpi
def test_popdist_refuses_unequal_data_for_a_stream_declared_equal():
    session, stream, result = popdist_doubler(1, equal=True)
    with session:
        with pytest.raises(ValueError, match="data for replica 1 differs from replica 0's"):
            session.run({stream: np.int32([environment.launched().rank == 1])})
        assert session.run({stream: np.int32([4])})[result] == 8
