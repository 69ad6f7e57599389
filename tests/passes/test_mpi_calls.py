"""The calls that a run really makes, counted at the communicator."""

import numpy as np
import pytest

import replicasim as rs
from replicasim._ir.replica import MESSAGE_LIMIT
from replicasim._passes.pipeline import compile_ir
from replicasim._program.program import Loop
from replicasim.ops.collectives import (
    replicated_all_gather,
    replicated_all_reduce,
    replicated_reduce_scatter,
)
from tests.counting import counted_calls, message_limit
from tests.harness import evaluate
from tests.random_programs import for_all, recipes

pytestmark = pytest.mark.mpi(min_size=4)
ONES = np.ones((4, 4), np.float32)


def calls_of(fn, *arrays, **options):
    with counted_calls() as calls:
        evaluate(fn, *arrays, replicas=4, options=options)
    return calls


@pytest.mark.parametrize("merge, expected", [(True, [64 * 16]), (False, [16] * 64)])
def test_a_steps_gradients_cross_in_one_call(merge, expected):
    def step(x):
        for _ in range(64):
            weight = rs.variable(ONES[0])
            weight += replicated_all_reduce(weight * x, "mean")
        return x

    assert calls_of(step, ONES, merge=merge) == [("Allreduce", size) for size in expected]


@pytest.mark.parametrize("limit, expected", [(16, [16, 16]), (31, [16, 16]), (32, [32])])
def test_the_merge_limit_cuts_calls(limit, expected):
    calls = calls_of(lambda *ts: [*map(replicated_all_reduce, ts)], ONES, ONES, merge_limit=limit)
    assert calls == [("Allreduce", size) for size in expected]


def test_a_group_of_one_makes_no_call():
    def alone(x):
        kinds = replicated_all_reduce, replicated_reduce_scatter, replicated_all_gather
        return [kind(x, group=rs.gir().replica_grouping(group_size=1)) for kind in kinds]

    assert calls_of(alone, ONES) == []


@pytest.mark.parametrize("limit, expected", [(63, [60, 4]), (64, [64]), (65, [64])])
def test_no_message_passes_the_limit(limit, expected):
    with message_limit(limit):
        calls = calls_of(replicated_all_reduce, np.ones((4, 16), np.float32))
    assert calls == [("Allreduce", size) for size in expected]


@pytest.mark.parametrize(
    "collective, mib, expected",
    [
        (replicated_all_reduce, 30, [("Allreduce", 30)]),
        (replicated_all_reduce, 64, [("Allreduce", 30), ("Allreduce", 30), ("Allreduce", 4)]),
        (replicated_reduce_scatter, 60, [("Reduce_scatter_block", 60)]),
        (replicated_reduce_scatter, 64, [("Alltoall", 64)]),
    ],
)
def test_mpi_reduces_to_no_result_of_32_mib(collective, mib, expected):
    ir = rs.Ir(2)
    with ir.main_graph:
        collective(rs.ops.host_load(rs.h2d_stream((mib, 2**18), rs.float32)))
    steps = compile_ir(ir, rs.Options()).program.run
    assert [(c.name, c.nbytes / 2**20) for step in steps for c in step.mpi_calls] == expected


def predicted(program, block):
    for step in block:
        yield from ((call.name, call.nbytes) for call in step.mpi_calls)
        if isinstance(step.op, Loop):
            yield from list(predicted(program, step.blocks[0])) * step.op.count


@pytest.mark.parametrize("limit", [MESSAGE_LIMIT, 40])
@pytest.mark.parametrize("settings", [{}, {"merge": False}, {"reproducible": True}], ids=str)
def test_programs_predict_their_calls(settings, limit):
    options, names = rs.Options(**settings), set()

    def check(recipe):
        generated = recipe.build()
        with (
            message_limit(limit),
            counted_calls() as calls,
            rs.Session(generated.ir, options=options) as session,
        ):
            session.run(generated.runs[0])
            program = compile_ir(generated.ir, options).program
        assert calls == list(predicted(program, program.run))
        names.update(name for name, _ in calls)

    for_all(recipes(4, branches=False), check, 10)
    assert names >= {"Allreduce", "Reduce_scatter_block", "Allgather"}
    assert ("Alltoall" in names) == options.reproducible
