"""Sessions and runs leak nothing, and idle ranks sleep."""

import json
import time

import numpy as np
import psutil
import pytest

from replicasim._runtime.launch import environment
from tests.processes import Job, execute, write_script
from tests.runtime.ways import command, each_way

PREAMBLE = """
    import gc, json, os, time
    import numpy as np
    import psutil
    import replicasim as rs
    from replicasim import ops

    ir = rs.Ir(4)
    with ir.main_graph:
        data, pids = rs.h2d_stream((2000,), rs.float32), rs.d2h_stream((), rs.int32)
        pairs = ir.replica_grouping(stride=2, group_size=2)
        w = rs.variable(np.zeros(2000))
        w += ops.collectives.replicated_all_reduce(ops.host_load(data), group=pairs)
        ops.host_store(pids, ops.custom_op(lambda _: np.int32(os.getpid()))(rs.constant(0)))
    feed = {data: np.ones((4, 2000), np.float32)}
    with rs.Session(ir) as session:
        processes = [psutil.Process(int(pid)) for pid in {*session.run(feed)[pids], os.getpid()}]

    def memory():
        gc.collect()
        return np.array([process.memory_full_info().uss for process in processes])

    def report_growth(work, warm_up, count):
        for _ in range(warm_up):
            work()
        before = memory()
        for _ in range(count):
            work()
        print(json.dumps(int((memory() - before).max())))
"""


def growth(tmp_path, way, body):
    result = execute(*command(way, write_script(tmp_path, PREAMBLE + body)), timeout=280)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.mpich
def test_sessions_leak_no_communicator_or_memory(tmp_path):
    # MPICH has 2,046 communicators, and each session here holds 8 KB many times over.
    body = """
    def open_and_close():
        with rs.Session(ir) as session:
            session.run(feed)

    report_growth(open_and_close, 100, 2100)
    """
    assert growth(tmp_path, "self-started", body) < 2 * 2**20


@pytest.mark.parametrize("way", ["self-started", "single host"])
def test_memory_is_flat_over_many_runs(tmp_path, way):
    body = """
    with session:
        report_growth(lambda: session.run(feed), 1000, 10_000)
    """
    assert growth(tmp_path, way, body) < 2**19


@each_way
def test_an_idle_rank_uses_under_two_percent_of_a_core(tmp_path, way):
    body = """
    with session:
        if rs._runtime.launch.environment.speaks():
            print(*(process.pid for process in processes), flush=True)
            time.sleep(60)
    """
    with Job(*command(way, write_script(tmp_path, PREAMBLE + body))) as job:
        processes = [psutil.Process(int(pid)) for pid in job.process.stdout.readline().split()]
        time.sleep(0.5)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(3)
        used = [sum(p.cpu_times()[:2]) - start for p, start in zip(processes, before, strict=True)]
    assert len(used) >= 4
    assert max(used) < 0.02 * 3


@pytest.mark.mpi
@pytest.mark.parametrize("size", [0, 63, 64, 65, 128, 1000])
def test_host_messages_over_the_limit_go_in_pieces(size):
    from mpi4py import MPI

    from replicasim._runtime.comm.world import MpiChannel

    rank, data = environment.launched().rank, np.arange(size).astype(np.uint8)
    channel = MpiChannel(MPI.COMM_WORLD, rank ^ 1, limit=64)
    channel.send(7, data)
    assert len(channel._sending) == max(1, -(-size // 64))
    received = np.zeros_like(data)
    assert channel.wait() == 7
    channel.receive_into(received)
    channel.flush()
    np.testing.assert_array_equal(received, data)
