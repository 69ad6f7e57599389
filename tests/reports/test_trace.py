"""Traces of replicas that need no MPI, at sizes and with clocks that real ranks here lack."""

from dataclasses import replace

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim._program.options import Options
from replicasim._reports.profile import profile_lines
from replicasim._reports.recording import Recording
from replicasim._reports.trace import shortfall, trace_text
from replicasim._runtime.execute.replica import BoundReplica
from tests.cli.perfetto import read_trace
from tests.harness import store


def looping(replicas, count, op=ops.sin):
    ir = rs.Ir(replicas)
    with ir.main_graph:
        x = rs.variable(np.ones(2, np.float32))
        store(ops.repeat(ir.create_graph(lambda x: op(x), x), count, x)[0])
    return compile_ir(ir, Options()).program


def timing_of(program, recording):
    return BoundReplica(program, 0, {}, recording.mark_limit(program)).run().timing


def written(recording, folder):
    (folder / "t.json").write_text("".join(trace_text(recording)))
    return read_trace(folder / "t.json")


def test_the_limit_is_for_all_replicas_together():
    recording, program = Recording(), looping(256, 1000)
    sink, timing = recording.opened(program, [0] * 256), timing_of(program, recording)
    for _ in range(20):
        sink("run", [timing] * 256)
        kept = [*recording.first, *recording.latest]
        assert sum(run.events for run in kept) == recording.events_kept <= recording.limit
    assert (kept[0].number, kept[-1].number) == (1, 20)
    totals = recording.totals[256]
    calls = {place.op: totals.calls[index] for place, index in totals.places.items()}
    assert calls["sin"] == 20 * 256 * 1000


def test_steps_after_a_gap_are_still_inside_their_loop(tmp_path):
    recording, program = Recording(100), looping(1, 1000)
    recording.opened(program, [0])("run", [timing_of(program, recording)])
    assert "the limit is 100 in all" in shortfall(recording)
    slices = written(recording, tmp_path)
    assert {s.parent.name for s in slices if s.name == "sin"} == {"repeat"}
    before, gap, after, last = slices[0].children[-4:]
    assert (before.name, after.name, last.name) == ("repeat", "repeat", "host_store")
    assert gap.name.endswith("events left out")


def test_a_clock_that_is_ahead_is_set_back(tmp_path):
    recording, program, ahead = Recording(), looping(2, 2), 10**15
    here = timing_of(program, recording)
    marks = here.marks + np.array([0, 0, 0, ahead])
    there = replace(here, start=here.start + ahead, end=here.end + ahead, marks=marks)
    recording.opened(program, [0, ahead])("run", [here, there])
    assert shortfall(recording) is None
    slices = written(recording, tmp_path)
    first, second = (
        [(s.name, s.start, s.end) for s in slices if s.track == f"replica {r}"] for r in range(2)
    )
    assert first == second != []


def test_a_name_cannot_steer_the_terminal():
    def kernel(x):
        return x

    kernel.__name__ = "\x1b[2J[red]"
    recording, program = Recording(0), looping(1, 2, ops.custom_op(kernel))
    recording.opened(program, [0])("run", [timing_of(program, recording)])
    text = "\n".join(profile_lines(recording.totals[1]))
    assert "\\x1b[2J[red]" in text
    assert "\x1b" not in text
