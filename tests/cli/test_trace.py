import json
import os
import re
import textwrap

import pytest

from replicasim._reports.recording import EVENT_LIMIT
from tests.cli.perfetto import read_trace
from tests.processes import cli, execute, write_script
from tests.runtime.ways import command, each_way

NAME = '</b>"[red]\\x'
MODEL = """
import os, sys, time
import numpy as np
import popxl
from popxl import ops

all_reduce = ops.collectives.replicated_all_reduce

def nap(x):
    time.sleep(max(0, float(x)))
    if x < 0:
        raise ArithmeticError("negative")
    return x

def session_of(fn, replicas=4):
    ir = popxl.Ir(replicas)
    with ir.main_graph:
        stream = popxl.h2d_stream((), popxl.float32)
        x = ops.custom_op(nap)(ops.host_load(stream))  # the nap
        y = fn(x)
        ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
    session = popxl.Session(ir)
    return session, lambda *v: session.run({stream: np.float32(v or [0] * replicas).squeeze()})
"""
NAP_LINE = f"model.py:{MODEL.split('# the nap')[0].count(chr(10))}"


def model(folder, text):
    return write_script(folder, MODEL + textwrap.dedent(text))


def names(slices):
    return [s.name for s in slices]


def runs_of(slices, replica=0):
    track = f"replica {replica}"
    return [s for s in slices if s.track == track and s.name.startswith("run ")]


@each_way
def test_perfetto_reads_a_track_for_each_replica_and_a_slice_for_each_step(tmp_path, way):
    script = f"""
        def step(x):
            graph, pairs = popxl.gir().create_graph, popxl.gir().replica_grouping(2, 2)
            a = popxl.variable(np.ones(8, np.float32), name={NAME!r})
            b = popxl.variable(np.ones(4, np.float32), name="b")
            x = x + ops.sum(all_reduce(a, "mean", pairs)) + ops.sum(all_reduce(b, "mean", pairs))
            (x,) = ops.repeat(graph(lambda x: all_reduce(ops.sin(x)), x), 2, x)
            sides = graph(ops.exp, x), graph(ops.cos, x)
            return ops.conditional(ops.greater(x, popxl.constant(9.0)), *sides, [x], [x])[0]

        os.chdir("/")
        session, run = session_of(step)
        with session:
            run(0, 0, 0.3, 0)
        other, run_other = session_of(ops.exp, 1)
        with other, session:
            run_other()
            run()
    """
    flags = "--trace", "t.json", "--profile"
    result = execute(*command(way, model(tmp_path, script), *flags), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert result.stderr.count("Wrote the trace to t.json") == 1
    slices = read_trace(tmp_path / "t.json")
    assert {(s.session, s.track) for s in slices} == {
        *(("session 1 (4 replicas)", f"replica {r}") for r in range(4)),
        ("session 2 (1 replica)", "replica 0"),
    }
    assert names(runs_of(slices)) == ["run 1", "run 1", "run 2"]

    firsts = [{s.name: s for s in runs_of(slices, r)[0].children} for r in range(4)]
    for replica, steps in enumerate(firsts):
        assert steps["nap"].args["source"] == NAP_LINE
        inner = [name for name in names(steps["repeat"].children) if name in ("sin", "cos")]
        assert inner == ["sin", "sin"]
        assert {"exp", "cos"} & set(names(steps["conditional"].children)) == {"cos"}
        merged = steps["MultiReplicatedAllReduce"]
        assert merged.args["replicas"] == ["0, 2", "1, 3"][replica % 2]
        assert (merged.args["bytes"], merged.args["members"]) == (48, f"{NAME}, b")
        assert "stride 2" in merged.args["grouping"]
        assert names(merged.children)[:3] == ["reorder", "communication", "compute"]
        # On one time base, no replica leaves a collective of all before the last has joined it.
        assert steps["repeat"].end > firsts[2]["nap"].end

    assert result.stderr.count("Profile of 2 runs on 4 replicas") == 1
    assert "Profile of 1 run on 1 replica:" in result.stderr
    assert "Slowest: replica 2," in result.stderr
    assert f"in nap ({NAP_LINE})" in result.stderr
    assert "Waiting for it: replicas 0-1, 3," in result.stderr


@each_way
@pytest.mark.parametrize(
    ("ending", "code"),
    [("with session: run(); 1 / 0", 1), ("session.__enter__(); run(); sys.exit(3)", 3)],
)
def test_the_trace_is_written_however_the_script_ends(tmp_path, way, ending, code):
    script = model(tmp_path, f"session, run = session_of(all_reduce)\n{ending}")
    result = execute(*command(way, script, "--trace", tmp_path / "t.json"))
    assert result.returncode == code, result.stderr
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events].count("run 1") == 4


def test_a_rank_that_fails_alone_in_a_session_leaves_a_trace(tmp_path):
    script = """
        from mpi4py import MPI
        session, run = session_of(all_reduce)
        with session:
            run()
            assert MPI.COMM_WORLD.rank != 2
            run()
    """
    result = execute(*command("spmd", model(tmp_path, script), "--trace", tmp_path / "t.json"))
    assert result.returncode == 1
    assert "AssertionError" in result.stderr
    assert names(runs_of(read_trace(tmp_path / "t.json"), 2)) == ["run 1"]


def test_a_failed_run_ends_in_step_and_is_marked(tmp_path):
    script = """
        body = lambda x: all_reduce(x + 1, "mean")
        session, run = session_of(lambda x: ops.repeat(popxl.gir().create_graph(body, x), 3, x)[0])
        with session:
            try:
                run(0, -1, 0, 0)
            except Exception as error:
                print(str(error).splitlines()[0])
            print(*run().values())
    """
    result = cli("run", "--trace", tmp_path / "t.json", model(tmp_path, script))
    failure = f"{NAP_LINE}: nap failed on replica 1: ArithmeticError: negative"
    assert result.stdout.splitlines() == [failure, "[3. 3. 3. 3.]"]
    failed, sound = runs_of(read_trace(tmp_path / "t.json"), 1)
    assert (failed.name, sound.name) == ("run 1 (failed)", "run 2")
    assert failed.children[-1].name == "nap"


@each_way
def test_a_timeout_names_the_step_and_leaves_the_earlier_runs(tmp_path, way):
    script = "session, run = session_of(all_reduce)\nwith session: run(); run(0, 0, 0, 60)"
    flags = "--timeout", 3, "--trace", tmp_path / "t.json"
    result = execute(*command(way, model(tmp_path, script), *flags))
    assert f"{NAP_LINE}: nap is stuck on replica 3." in result.stderr
    assert "replicated_all_reduce is waiting on replicas 0-2 for replica 3" in result.stderr
    assert names(runs_of(read_trace(tmp_path / "t.json"), 3)) == ["run 1"]


def test_a_long_run_keeps_its_first_and_latest_events_and_all_its_totals(tmp_path):
    script = """
        loop = lambda x: ops.repeat(popxl.gir().create_graph(ops.sin, x), 60_000, x)[0]
        session, run = session_of(loop, 1)
        with session:
            for _ in range(7):
                run()
    """
    path = tmp_path / "t.json"
    result = cli("run", "--trace", path, "--profile", model(tmp_path, script))
    trace = json.loads(path.read_text())
    assert trace["otherData"]["left_out"] in result.stderr
    assert f"the limit is {EVENT_LIMIT:,}" in result.stderr
    assert len(trace["traceEvents"]) <= EVENT_LIMIT + 20
    assert re.search(r"^sin +420,000 ", result.stderr, re.MULTILINE)
    marked = [event["name"] for event in trace["traceEvents"] if "run" in event["name"]]
    assert (marked[0], marked[-1]) == ("run 1", "run 7")
    assert any(name.endswith("runs left out") for name in marked)


@pytest.mark.parametrize(
    ("file", "ranks", "cause"),
    [
        ("missing/t.json", None, "No such file or directory"),
        ("missing/t.json", 2, "No such file or directory"),
        (".", None, "it is a directory"),
        ("model.py", None, "it is an input of this command"),
    ],
)
def test_a_file_that_cannot_be_written_is_refused_first(tmp_path, file, ranks, cause):
    write_script(tmp_path, "print('ran')")
    result = cli("run", "--spmd", "--trace", file, "model.py", ranks=ranks, cwd=tmp_path)
    assert result.returncode == 2
    assert "ran" not in result.stdout.split()
    assert result.stderr.count(f"Cannot write {file!r}: {cause}.") == 1


def test_a_script_that_fails_at_once_leaves_the_old_trace(tmp_path):
    (tmp_path / "t.json").write_text("old")
    result = cli("run", "--trace", "t.json", write_script(tmp_path, "1 / 0"), cwd=tmp_path)
    assert result.returncode == 1
    assert "t.json was not written" in result.stderr
    assert (tmp_path / "t.json").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["model.py", "t.json"]


def test_a_step_with_a_grouping_but_no_input_is_traced(tmp_path):
    script = """
        session, run = session_of(lambda x: ops.replica_index(), 2)
        with session:
            run()
    """
    result = cli("run", "--trace", tmp_path / "t.json", model(tmp_path, script))
    assert result.returncode == 0, result.stderr
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [e["args"]["replicas"] for e in events if e["name"] == "replica_index"] == ["0-1"] * 2


def test_the_name_of_the_file_is_shown_as_text(tmp_path):
    script = """
        session, run = session_of(ops.exp, 1)
        with session:
            run()
    """
    result = cli("run", "--trace", "a\tb.json", model(tmp_path, script), cwd=tmp_path)
    assert "Wrote the trace to a\\tb.json." in result.stderr
    assert json.loads((tmp_path / "a\tb.json").read_text())["traceEvents"]
