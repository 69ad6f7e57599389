"""Threads get their own results, or the job is refused."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import store
from tests.processes import execute, write_script
from tests.runtime.ways import command, each_way
from tests.session.programs import counter, echo


def in_threads(work, count=4):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@pytest.mark.parametrize("replicas", [1, 2])
def test_threads_that_share_a_session_get_their_own_outputs(replicas):
    session, source, sink = echo([30_000], replicas=replicas)

    def work(value):
        data = np.full(session._full_input_shape([30_000]), value, np.float32)
        return all((session.run({source: data})[sink] == value).all() for _ in range(50))

    with session:
        assert in_threads(work) == [True] * 4


@pytest.mark.parametrize("replicas", [1, 2])
def test_threads_that_enter_run_and_read_lose_no_update(replicas):
    ir, w, _ = counter(replicas=replicas)
    session = rs.Session(ir)

    def work(_):
        for _ in range(10):
            with session:
                session.run()
                session.get_tensor_data(w)

    in_threads(work)
    assert (session.get_tensor_data(w), session.is_attached) == (40, False)


def test_threads_build_their_own_irs_beside_the_main_threads():
    barrier = threading.Barrier(4, timeout=20)

    def build(index):
        ir = rs.Ir()
        with rs.name_scope(f"s{index}"), rs.ipu(index), ir.main_graph:
            barrier.wait()
            w = rs.variable(index, name="w")
            y = w + 1
            out = store(y)
            barrier.wait()
        with rs.Session(ir) as session:
            return w.name, y.ipu, y.tile_set, int(session.run()[out])

    with rs.Ir().main_graph as graph, rs.name_scope("main"), rs.io_tiles():
        assert in_threads(build) == [(f"s{i}/w", i, "compute", i + 1) for i in range(4)]
    assert graph.tensors == ()


def test_a_thread_without_an_ir_helps_the_main_thread():
    def make(index):
        with rs.name_scope(f"layer{index}"):
            w = rs.variable(1.0, name="w")
            inner = rs.gir().create_graph(ops.negate, w)
        return w.name, w.ir, inner.outputs[0].ipu

    ir = rs.Ir()
    with ir.main_graph, rs.name_scope("model"), rs.ipu(1):
        assert in_threads(make) == [(f"model/layer{i}/w", ir, 1) for i in range(4)]
    with pytest.raises(RuntimeError, match="no current graph"):
        in_threads(make)


SCRIPT = """
    import threading, time
    import numpy as np
    import replicasim as rs
    from replicasim import ops

    def build(start, replicas):
        ir = rs.Ir(replicas)
        with ir.main_graph:
            x, y = rs.h2d_stream((), rs.int32), rs.d2h_stream((), rs.int32)
            ops.host_store(y, ops.host_load(x) + rs.variable(start))
        return rs.Session(ir), lambda session, v: session.run({{x: [v] * replicas}})[y][0] - start

    def work(v):
        # Under a launcher, odd ranks let their threads go in the opposite order.
        job = rs._support.script_context.current().instance
        time.sleep(0.2 * (2 - v if job and job.rank % 2 else v) if job else 0)
        session, run = shared or build(100 * v, 2 + v)
        with session:
            right = all(run(session, v) == v for _ in range(20))
        print(f"{{right}}\\n", end="", flush=True)

    shared = {shared} and build(0, 4)
    threads = [threading.Thread(target=work, args=[v]) for v in range({threads})]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
"""


@each_way
@pytest.mark.parametrize("shared", [True, False])
def test_racing_threads_are_right_with_one_host_and_refused_in_spmd(tmp_path, way, shared):
    script = write_script(tmp_path, SCRIPT.format(shared=shared, threads=3))
    if way == "spmd" and not shared:
        # One program, so that only the threads tell the sessions apart.
        script.write_text(script.read_text().replace("2 + v)", "4)"))
    result = execute(*command(way, script))
    if way == "spmd":
        assert result.returncode != 0 and "False" not in result.stdout
        assert result.stderr.count("the ranks' threads are out of step") == 1
    else:
        assert (result.stdout.split(), result.returncode) == (["True"] * 3, 0), result.stderr


def test_one_thread_may_drive_the_sessions_in_spmd(tmp_path):
    script = write_script(tmp_path, SCRIPT.format(shared=False, threads=1))
    result = execute(*command("bare mpirun", script))
    assert (result.stdout.split(), result.returncode) == (["True"] * 4, 0), result.stderr
