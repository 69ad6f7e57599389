import os
import shutil
import sys
from pathlib import Path

import pytest

import replicasim as rs
from replicasim._runtime.launch import launcher, start
from replicasim.errors import LaunchError
from tests.harness import evaluate
from tests.processes import CLI, cli, execute, mpirun, write_script
from tests.runtime.ways import WAYS, command

RANDOM_WEIGHTS = """
    import os
    import numpy as np
    import replicasim as rs
    from replicasim import ops

    def process_facts(_):
        from threadpoolctl import threadpool_info
        return np.float32([os.getpid(), max(i["num_threads"] for i in threadpool_info()), 0])

    ir = rs.Ir(rs.available_replicas())
    with ir.main_graph:
        w = rs.variable(np.random.rand(3))
        values, facts = (rs.d2h_stream((3,), rs.float32) for _ in "ab")
        ops.host_store(values, w + np.random.rand(3))
        ops.host_store(facts, ops.custom_op(process_facts)(w))
    with rs.Session(ir) as session:
        out = session.run()
    pids, threads, _ = out[facts].T
    distinct = len(np.unique(out[values], axis=0))
    print(distinct, len(set(pids)), int(threads.max()), os.getpid() in pids)
"""

SMALL = """
    import replicasim as rs

    ir = rs.Ir(4)
    with ir.main_graph:
        rs.ops.collectives.replicated_all_reduce_(rs.variable(1.0))
    with rs.Session(ir) as session:
        session.run()
"""


@pytest.mark.parametrize("way", [*WAYS, "bare mpirun"])
def test_replicas_are_processes_that_share_weights_and_cores(tmp_path, way):
    result = execute(
        *command(way, write_script(tmp_path, RANDOM_WEIGHTS)), env={"PYTHONUNBUFFERED": ""}
    )
    assert result.returncode == 0, result.stderr
    threads = max(1, len(os.sched_getaffinity(0)) // 4)
    copies = 1 if way in ("self-started", "single host") else 4
    assert result.stdout.splitlines() == [f"1 4 {threads} {way != 'self-started'}"] * copies


def test_a_self_started_host_never_loads_mpi(tmp_path):
    script = write_script(tmp_path, SMALL + "    import sys; print('mpi4py.MPI' in sys.modules)")
    assert execute(sys.executable, script).stdout == "False\n"


@pytest.mark.parametrize("way", ["single host", "spmd"])
def test_fewer_replicas_than_ranks_use_the_first(tmp_path, way):
    script = (
        SMALL.replace("Ir(4)", "Ir(3)")
        + "    assert session.get_tensor_data(ir.main_graph.variables[0]) == 3"
    )
    result = execute(*command(way, write_script(tmp_path, script)))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("flags", [[], ["--spmd"], ["-n", 4]])
def test_too_few_ranks_gives_the_command_to_use(tmp_path, flags):
    write_script(tmp_path, SMALL)
    result = cli("run", *flags, "model.py", ranks=2, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.count("the launcher started 2 ranks") == 1
    assert "mpirun -n 4 " in result.stderr
    assert " ".join(map(str, ["-m replicasim run", *flags, "model.py"])) in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_missing_library_gives_the_command_to_install_one(tmp_path, ranks):
    missing = {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    result = cli("run", write_script(tmp_path, SMALL), ranks=ranks, env=missing)
    assert result.returncode == 1
    assert result.stderr.count("-m pip install mpich") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("program", [[*CLI, "run"], [sys.executable]])
def test_the_wrong_launcher_gives_the_right_one(tmp_path, program):
    if launcher.library().is_open_mpi:
        wrong = [Path(sys.executable).with_name("mpiexec")]
    else:
        wrong = ["mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe"]
    if not shutil.which(wrong[0]):
        pytest.skip("needs a second MPI")
    result = execute(*wrong, "-n", 4, *program, write_script(tmp_path, SMALL))
    assert result.returncode != 0
    assert result.stderr.count(f"{launcher.library().mpiexec} -n 4 ") == 1


def test_more_replicas_than_memory_are_refused_at_once():
    ir = rs.Ir(2**22)
    with ir.main_graph:
        rs.ops.collectives.replicated_all_reduce_(rs.variable(1.0))
    pools = list(start._pools)
    with pytest.raises(LaunchError, match=r"(?s)4194304 replicas need about.*replicasim schedule"):
        rs.Session(ir)
    assert start._pools == pools


def test_tensors_too_large_for_memory_are_refused_at_once():
    with pytest.raises(LaunchError, match="replicasim schedule"):
        evaluate(lambda x: rs.ops.sum(rs.ops.init((2**43,), rs.float32)), [1, 2], replicas=2)


def test_a_larger_pool_leaves_open_sessions_alone(tmp_path):
    script = """
        import psutil
        import replicasim as rs

        def opened(replicas):
            ir = rs.Ir(replicas)
            with ir.main_graph:
                w = rs.variable(1)
                rs.ops.collectives.replicated_all_reduce_(w)
            return rs.Session(ir).__enter__(), w

        def launchers():
            return len(psutil.Process().children())

        sessions = [opened(2), opened(3), opened(2)]
        for session, w in sessions * 2:
            session.run()
        print([int(session.get_tensor_data(w)) for session, w in sessions], launchers())
        for session, _ in sessions:
            session.__exit__(None, None, None)
        opened(4)
        print(launchers())
    """
    result = execute(sys.executable, write_script(tmp_path, script))
    assert (result.stdout, result.stderr) == ("[4, 9, 4] 2\n1\n", "")


def test_ranks_need_no_script(tmp_path):
    write_script(tmp_path, SMALL + "    print('done')")
    (tmp_path / "empty").mkdir()
    run = [*CLI, "run", "model.py"]
    elsewhere = ["sh", "-c", 'cd empty && exec "$@"', "sh", *run]
    launch = mpirun(4)[:-2]
    result = execute(*launch, "-n", 1, *run, ":", "-n", 3, *elsewhere, cwd=tmp_path)
    assert result.stdout == "done\n", result.stderr
