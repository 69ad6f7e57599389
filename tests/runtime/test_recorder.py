import time
from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._ir.op import Activity
from replicasim._passes.pipeline import compile_ir
from replicasim._program.options import Options
from replicasim._program.program import walk
from replicasim._reports.recording import Recording
from replicasim._runtime.execute import recorder
from replicasim._runtime.execute.executor import BoundBlock
from replicasim._runtime.execute.recorder import Recorder, clock_offset
from replicasim._runtime.execute.replica import BoundReplica
from replicasim._support import script_context
from tests.harness import store

collectives = ops.collectives


def bound_calls(block):
    """Each call's step and function, in loops too."""
    for step, call in zip(block.steps, block.calls, strict=True):
        function = call.func if isinstance(call, partial) else call
        yield step, function.__qualname__ if hasattr(function, "__qualname__") else function
        if step.blocks and isinstance(call.args[0], BoundBlock):
            yield from bound_calls(call.args[0])


def test_marks_are_all_that_timing_adds_and_without_it_there_are_none():
    ir = rs.Ir()
    with ir.main_graph:
        x = ops.exp(rs.variable(np.ones(3, np.float32)))
        store(ops.repeat(ir.create_graph(ops.sin, x), 2, x)[0])
    program = compile_ir(ir, Options()).program
    plain, timed = BoundReplica(program, 0, {}), BoundReplica(program, 0, {}, mark_limit=10)
    plain_calls, timed_calls = (list(bound_calls(r._blocks["run"])) for r in (plain, timed))

    mark = Recorder.mark.__qualname__
    assert [call for call in timed_calls if call[1] != mark] == plain_calls
    assert [step for step, function in timed_calls if function == mark] == list(walk(program.run))
    assert plain.run() is None


def sharded(x):
    return collectives.replicated_reduce_scatter(x, "add", None, True)


@pytest.mark.parametrize(
    ("collective", "dtype", "kinds"),
    [
        (lambda x: collectives.replicated_all_reduce(x), np.float32, set()),
        (lambda x: collectives.replicated_all_reduce(x, "mean"), np.float32, {Activity.COMPUTE}),
        (lambda x: collectives.replicated_all_reduce(x), np.float16, {Activity.COMPUTE}),
        (lambda x: collectives.replicated_all_gather(sharded(x)), np.float32, {Activity.REORDER}),
    ],
)
def test_a_collective_is_split_by_kind(collective, dtype, kinds):
    recording = Recording(0)
    ir = rs.Ir(2)
    with ir.main_graph:
        store(collective(rs.variable(np.ones((33, 7), dtype))))
    with script_context.entered(listener=recording), rs.Session(ir) as session:
        session.run()
    totals = recording.totals[2]
    places = [index for place, index in totals.places.items() if "replicated" in place.op]
    spent = totals.nanoseconds[:, places].sum((0, 1))
    assert {kind for kind in Activity if spent[kind]} == {Activity.COMMUNICATION, *kinds}
    assert not recording.first


def test_a_shared_clock_has_no_offset():
    assert clock_offset(time.perf_counter_ns) == 0


@pytest.mark.parametrize("ahead", [10**15, -(10**15)])
def test_another_clock_is_placed_by_its_quickest_round_trips(monkeypatch, ahead):
    # Three times a round: when it was asked, read and answered.
    times = iter([0, 900, 1000, 2000, 2010, 2020, 3000, 3100, 9000])
    monkeypatch.setattr(recorder, "perf_counter_ns", lambda: next(times))
    assert clock_offset(lambda: next(times) + ahead, rounds=3) == ahead
