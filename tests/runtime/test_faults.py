"""Whatever goes wrong, it shows within five seconds, is said once, and leaves nothing behind."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.processes import Job, execute, write_script
from tests.runtime.ways import WAYS, command, each_way

PROMPTLY = 5

# Replicas report their process ids. One whose input is 1 then hangs in a kernel.
ENDLESS = """
    import os, time
    import numpy as np
    import replicasim as rs
    from replicasim import ops

    def report_pid(x):
        time.sleep(1000 * int(x))
        return np.int32(os.getpid())

    ir = rs.Ir(4)
    with ir.main_graph:
        hang, pids = rs.h2d_stream((), rs.int32), rs.d2h_stream((), rs.int32)
        pid = ops.custom_op(report_pid)(ops.host_load(hang))
        ops.host_store(pids, pid)
        ops.collectives.replicated_all_reduce(pid)

    with rs.Session(ir) as session:
        found = session.run({hang: [0, 0, 0, 0]})[pids]
        if rs._runtime.launch.environment.speaks():
            print(os.getpid(), *found, flush=True)
        while True:
            session.run({hang: [0, 0, int(os.environ.get("HANG", 0)), 0]})
"""


def shared_memory():
    return set(Path("/dev/shm").glob("*")) if sys.platform == "linux" else set()


def strike(tmp_path, way, act, *flags, env=None, within=PROMPTLY):
    """Run the endless script, call `act(job, host, replicas)`, and return how the job ended."""
    with Job(*command(way, write_script(tmp_path, ENDLESS), *flags), env=env) as job:
        host, *replicas = (
            psutil.Process(int(pid)) for pid in job.process.stdout.readline().split()
        )
        mapped = {Path(region.path) for region in replicas[1].memory_maps()}
        act(job, host, replicas)
        result = job.finish(within)
    assert result.returncode != 0
    assert not mapped & shared_memory()
    return result


@each_way
def test_a_killed_rank_ends_the_job(tmp_path, way):
    result = strike(tmp_path, way, lambda job, host, replicas: replicas[2].kill())
    if way == "self-started":
        assert result.stderr.count("died") == 1


@each_way
@pytest.mark.parametrize("hang", ["0", "1"])
def test_a_killed_host_ends_the_job(tmp_path, way, hang):
    strike(tmp_path, way, lambda job, host, replicas: host.kill(), env={"HANG": hang})


@each_way
@pytest.mark.parametrize("hang", ["0", "1"])
def test_ctrl_c_ends_the_job(tmp_path, way, hang):
    def interrupt(job, host, replicas):
        time.sleep(0.2)
        os.killpg(job.process.pid, signal.SIGINT)

    strike(tmp_path, way, interrupt, env={"HANG": hang})


@each_way
def test_a_stuck_rank_times_out_and_is_named(tmp_path, way):
    result = strike(tmp_path, way, lambda *_: None, "--timeout", 1, env={"HANG": "1"}, within=6)
    assert result.stderr.count("timed out after 1 s") == 1
    assert "model.py:13: report_pid is stuck on replica 2." in result.stderr
    waiting = "model.py:15: replicated_all_reduce is waiting on replicas 0-1, 3 for replica 2."
    assert waiting in result.stderr


@each_way
@pytest.mark.parametrize("stopped", [0, 2])
def test_a_stopped_rank_times_out_and_is_named(tmp_path, way, stopped):
    def stop(job, host, replicas):
        time.sleep(0.1)
        replicas[stopped].suspend()

    # Between two runs, a stopped rank 0 that is the host is only a slow host. So hold it in one.
    hang = {"HANG": str(int(stopped == 0 and way != "self-started"))}
    result = strike(tmp_path, way, stop, "--timeout", 2, env=hang, within=7)
    assert result.stderr.count("timed out after 2 s") == 1
    assert f"no answer from replica {stopped}" in result.stderr


@each_way
def test_a_slow_host_and_a_long_run_are_no_fault(tmp_path, way):
    script = """
        import time
        import replicasim as rs
        from replicasim import ops

        def nap(x):
            time.sleep(0.1 * float(x))
            return x

        ir = rs.Ir(4)
        with ir.main_graph:
            slow = rs.h2d_stream((), rs.float32)
            x = ops.host_load(slow)
            (x,) = ops.repeat(ir.create_graph(lambda x: ops.custom_op(nap)(x), x), 25, x)
            ops.collectives.replicated_all_reduce(x)
        with rs.Session(ir) as session:
            time.sleep(2.5 * rs._runtime.launch.environment.speaks())
            session.run({slow: [0.0, 0.0, 1.0, 0.0]})
    """
    result = execute(*command(way, write_script(tmp_path, script), "--timeout", 1.5))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("way", [*WAYS, "bare mpirun"])
def test_an_exception_in_the_script_shows_once_and_ends_all_ranks(tmp_path, way):
    script = """
        import time
        import replicasim as rs

        ir = rs.Ir(4)
        with ir.main_graph:
            rs.ops.collectives.replicated_all_reduce_(rs.variable(1.0))
        with rs.Session(ir) as session:
            session.run()
            print(time.time(), flush=True)
            {}["missing"]
    """
    with Job(*command(way, write_script(tmp_path, script))) as job:
        job.process.stdout.readline()
        result = job.finish(PROMPTLY)
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == result.stderr.count("KeyError: 'missing'") == 1
    assert result.stderr.count('File "') == 1
    assert 'model.py", line 10' in result.stderr


def test_a_host_outlives_its_replicas_and_starts_new_ones(tmp_path):
    script = """
        import os, signal, tempfile
        import numpy as np
        import replicasim as rs
        from replicasim import ops

        ir = rs.Ir(3)
        with ir.main_graph:
            w, pids = rs.variable(1.0), rs.d2h_stream((), rs.int32)
            ops.host_store(pids, ops.custom_op(lambda _: np.int32(os.getpid()))(rs.constant(0)))
            ops.collectives.replicated_all_reduce_(w)

        session = rs.Session(ir)
        try:
            with session:
                victim = session.run()[pids][1]
                session.weights_to_host()
                session.run()
                os.kill(victim, signal.SIGKILL)
                session.run()
        except rs.errors.ReplicaLostError:
            print("lost", session.get_tensor_data(w), os.listdir(tempfile.gettempdir()))
        with rs.Session(ir) as again:
            again.run()
        print(again.get_tensor_data(w))
    """
    (tmp_path / "tmp").mkdir()
    result = execute(
        sys.executable, write_script(tmp_path, script), env={"TMPDIR": str(tmp_path / "tmp")}
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-2:] == ["lost 3.0 []", "9.0"]


@each_way
def test_a_session_survives_a_raising_kernel_and_a_split_branch(tmp_path, way):
    script = """
        import numpy as np
        import replicasim as rs
        from replicasim import ops

        ir = rs.Ir(4)
        with ir.main_graph:
            data, total = rs.h2d_stream((), rs.int32), rs.d2h_stream((), rs.int32)
            x = ops.custom_op(lambda x: np.int32(12 // int(x)), name="share")(ops.host_load(data))
            reduce = ir.create_graph(ops.collectives.replicated_all_reduce, x)
            (y,) = ops.conditional(ops.greater(x, rs.constant(0)), reduce, reduce, [x], [x])
            ops.host_store(total, y)
        with rs.Session(ir) as session:
            for values in ([1, 0, 1, 1], [1, 1, 1, -1], [1, 2, 3, 4]):
                try:
                    outcome = session.run({data: values})[total]
                except rs.errors.RunError as error:
                    outcome = str(error).splitlines()[0]
                if rs._runtime.launch.environment.speaks():
                    print(outcome)
    """
    result = execute(*command(way, write_script(tmp_path, script)))
    raised, split, total = result.stdout.splitlines()
    assert raised.startswith("model.py:8: share failed on replica 1: ZeroDivisionError")
    assert split.startswith("model.py:10: conditional failed on replicas 0-3: the condition is")
    assert (total, result.returncode) == ("[25 25 25 25]", 0)
