import dataclasses
import math
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

import replicasim as rs
from replicasim import ops
from replicasim._cost.machine import DEFAULT, Link, MachineNode
from replicasim._cost.work import workload
from replicasim._passes.pipeline import compile_ir
from replicasim._reports.estimate import estimate
from replicasim.ops.collectives import (
    replicated_all_gather,
    replicated_all_reduce,
    replicated_reduce_scatter,
)
from tests.counting import counted_calls
from tests.passes.programs import compiled, load, weight
from tests.random_programs import for_all, recipes

MEBI = 2**20


def estimated(build, replicas=4, machine=DEFAULT, **options):
    ir = rs.Ir(replicas)
    with ir.main_graph:
        build()
    return estimate(compile_ir(ir, rs.Options(**options)), machine)


def store(t):
    ops.host_store(rs.d2h_stream(t.shape, t.dtype), t)


def cost_of(op, *shapes, dtype=rs.float32):
    def build():
        store(op(*(load(f"x{i}", shape, dtype) for i, shape in enumerate(shapes))))

    return workload(compiled(build)).run.cost


def step(weights=8, size=1024):
    for index in range(weights):
        w = weight(f"w{index}", (size,))
        w += replicated_all_reduce(w * w, "mean")


def test_the_parts_add_up():
    found = estimated(step)
    for figures in (found, found["unmerged"]):
        parts = [figures[f"{part}_seconds"] for part in ("compute", "communication", "host")]
        assert min(parts) > 0 and figures["step_seconds"] == pytest.approx(sum(parts))


def test_merging_saves_calls_and_time_but_no_bytes():
    merged = estimated(step, 64)
    unmerged = merged["unmerged"]
    assert (merged["mpi_calls"], unmerged["mpi_calls"]) == (1, 8)
    assert merged["mpi_bytes"] == unmerged["mpi_bytes"] == 8 * 4096
    assert merged["bytes_sent"] == unmerged["bytes_sent"] == 2 * 63 * 8 * 4096 // 64
    assert merged["communication_seconds"] < unmerged["communication_seconds"] / 2
    assert estimated(step, 64, merge=False).items() >= unmerged.items()


def test_more_replicas_communicate_for_longer():
    counts = (1, 2, 3, 4, 8, 16, 64, 1024, 65536)
    seconds = [estimated(step, count)["communication_seconds"] for count in counts]
    assert seconds[0] == 0 and all(a < b for a, b in pairwise(seconds))


@pytest.mark.parametrize(
    "collective", [replicated_all_reduce, replicated_reduce_scatter, replicated_all_gather]
)
@pytest.mark.parametrize("reproducible", [False, True])
def test_a_stride_that_leaves_the_node_costs_more(collective, reproducible):
    def seconds(stride, machine=DEFAULT):
        def build():
            group = rs.gir().replica_grouping(stride=stride, group_size=8)
            collective(load(shape=(MEBI,)), group=group)

        return estimated(build, 64, machine, reproducible=reproducible)["communication_seconds"]

    assert seconds(1) < seconds(2) < seconds(4) < seconds(8)
    slow = replace(DEFAULT, between_nodes=Link(1, 1))
    assert seconds(1, slow) == seconds(1) and seconds(8, slow) > 1


def test_a_gather_costs_what_its_algorithm_says():
    machine = replace(DEFAULT, inside_node=Link(1e-6, 1e9), between_nodes=Link(1e-4, 1e8))
    found = estimated(lambda: replicated_all_gather(load(shape=(250,))), 32, machine)
    warm_up = machine.core.mpi_warm_up_seconds
    # Each replica brings its peers' 1,000 bytes from three nodes, then seven eighths of all.
    between, inside = 2 * 1e-4 + 8 * 3_000 / 1e8, 3 * 1e-6 + 28_000 / 1e9
    assert found["communication_seconds"] == pytest.approx(between + inside + warm_up)
    assert (found["nodes"], found["mpi_bytes"], found["bytes_sent"]) == (4, 32_000, 31_000)


def test_replicas_that_share_a_core_take_turns():
    roomy, crowded = (
        estimated(step, 4, replace(DEFAULT, node=MachineNode(4, cores, 32e6))) for cores in (4, 2)
    )
    assert crowded["compute_seconds"] == pytest.approx(2 * roomy["compute_seconds"])
    assert crowded["communication_seconds"] > 2 * roomy["communication_seconds"]


def test_loops_multiply():
    def looped(count):
        def body(x):
            return replicated_all_reduce(x * x)

        x = load(shape=(4096,))
        store(*ops.repeat(rs.gir().create_graph(body, x), count, x))

    few, many = (estimated(lambda count=count: looped(count)) for count in (1_000, 1_000_000))
    assert (few["mpi_calls"], many["mpi_bytes"]) == (1_000, 16_384_000_000)
    for key in ("compute_seconds", "communication_seconds", "bytes_sent"):
        assert many[key] == pytest.approx(1000 * few[key], rel=0.01)
    assert many["peak_memory_bytes"] == few["peak_memory_bytes"]


def test_a_branch_costs_its_costlier_side():
    def heavy(x):
        return x @ x

    def light(x):
        return -x

    def seconds(*sides):
        def build():
            x, condition = load(shape=(512, 512)), load("c", (), rs.bool)
            graphs = [rs.gir().create_graph(side, x) for side in sides]
            store(*ops.conditional(condition, *graphs, then_inputs=[x], else_inputs=[x]))

        return estimated(build, 8)["compute_seconds"]

    either = [seconds(heavy, light), seconds(light, heavy)]
    assert either == pytest.approx([seconds(heavy, heavy)] * 2, rel=0.05)
    assert seconds(heavy, light) > 10 * seconds(light, light)


def test_sharding_saves_memory():
    def state(make):
        for _ in range(8):
            w = make(np.zeros(MEBI // 4, np.float32))
            w += 1.0

    whole = estimated(lambda: state(rs.variable), 8)
    sharded = estimated(lambda: state(lambda data: rs.replica_sharded_variable(data)[1]), 8)
    assert whole["peak_memory_bytes"] // MEBI == 8
    assert sharded["peak_memory_bytes"] // MEBI == 1


def test_products_count_their_flops():
    assert cost_of(ops.matmul, (3, 5, 7), (7, 11)).flops == 2 * 3 * 5 * 7 * 11
    assert cost_of(ops.matmul, (2, 1, 5, 7), (3, 7, 11)).flops == 2 * 6 * 5 * 7 * 11
    assert cost_of(ops.matmul, (7,), (7,)).flops == 14
    assert cost_of(ops.conv, (2, 3, 8, 8), (4, 3, 3, 3)).flops == 2 * (2 * 4 * 6 * 6) * (3 * 3 * 3)


def test_the_runtimes_copies_count():
    half, single = (cost_of(ops.exp, (100,), dtype=dtype) for dtype in (rs.float16, rs.float32))
    assert (half.conversions, half.exponentials) == (200, 100)
    assert (single.conversions, single.scratch, single.exponentials) == (0, 0, 100)
    assert cost_of(replicated_all_reduce, (100,), dtype=rs.float16).conversions == 200
    across = cost_of(lambda x: ops.softmax(ops.transpose_(x), 1), (20, 30))
    assert across.elements == 600 + cost_of(lambda x: ops.softmax(x, 1), (30, 20)).elements


def test_members_cost_a_copy_only_if_they_are_not_in_the_mpi_buffer():
    def streamed(source):
        def build():
            for name in "ab":
                replicated_all_reduce(source(name, (1000,)))

        return workload(compiled(build)).run.cost.streamed

    # Loading and packing each read and write 4,000 bytes, and only a variable is packed.
    assert streamed(load) == streamed(weight) == 2 * 8000


@pytest.mark.parametrize("options", [{}, {"reproducible": True}], ids=str)
def test_any_program_has_an_estimate(options):
    def check(recipe):
        found = estimate(compile_ir(recipe.build().ir, rs.Options(**options)))
        assert 0 < found["compute_seconds"] < found["step_seconds"] < math.inf
        assert found["mpi_calls"] <= found["unmerged"]["mpi_calls"]

    for_all(recipes(4), check, 30)


@pytest.mark.mpi(min_size=4)
@pytest.mark.parametrize("reproducible", [False, True])
def test_counts_equal_those_of_a_real_run(reproducible):
    made = []

    def check(recipe):
        options = rs.Options(reproducible=reproducible)
        found = estimate(compile_ir(recipe.build().ir, options))
        for merge, figures in ((True, found), (False, found["unmerged"])):
            program = recipe.build()
            session = rs.Session(program.ir, options=dataclasses.replace(options, merge=merge))
            with counted_calls() as calls, session:
                session.run(program.runs[0])
                counted = len(calls), sum(nbytes for _, nbytes in calls)
            assert (figures["mpi_calls"], figures["mpi_bytes"]) == counted
            made.extend(calls)

    for_all(recipes(4, branches=False), check, 10)
    assert len(made) > 20
