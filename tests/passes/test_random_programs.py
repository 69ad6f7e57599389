"""Random programs give the reference interpreter's results, however they are compiled."""

from collections import Counter

import numpy as np
import pytest

import replicasim as rs
from replicasim._passes.pipeline import compile_ir
from replicasim._program.options import Options
from replicasim._program.program import walk
from replicasim._runtime.launch import environment
from tests.random_programs import examples, for_all, recipes
from tests.random_shards import DETOURS
from tests.random_statements import REDUCTIONS
from tests.reference import Reference

SETTINGS = {
    "merged": {},
    "unmerged": {"merge": False},
    "serial": {"schedule": "serial"},
    "small limit": {"merge_limit": 48},
    "little memory": {"merge_memory": 64},
}
# How many programs to try, for each count of replicas.
COUNTS = {1: 80, 2: 20, 3: 20, 4: 20, 6: 10}


def check(recipe):
    program = recipe.build()
    reference = Reference(program.ir)
    expected = [reference.run(inputs) for inputs in program.runs]
    for name, options in SETTINGS.items():
        options = Options(**options, reproducible=program.has_floats, target=rs.Target(tiles=5))
        # A session changes its variables' host data, so each needs a program of its own.
        fresh = recipe.build()
        with rs.Session(fresh.ir, options=options) as session:
            for inputs, wanted in zip(fresh.runs, expected, strict=True):
                outputs = session.create_host_outputs()
                for array in outputs.values():
                    array.fill(0)
                session.run_with_outputs(inputs, outputs)
                found = {stream.tensor_id: array for stream, array in outputs.items()}
                assert len(found) == len(wanted)
                for stream, array in wanted.items():
                    np.testing.assert_array_equal(found[stream.tensor_id], array, name, strict=True)
        for variable in program.ir.main_graph.variables:
            found = session.get_tensor_data(fresh.ir.main_graph.get_tensor(variable.id))
            wanted = read_back(variable, reference.value(variable))
            np.testing.assert_array_equal(found.reshape(wanted.shape), wanted, name)


def read_back(variable, rows):
    if variable.retrieval_mode == "all_replicas":
        return rows
    groups = variable.replica_grouping.assignment
    return rows[[groups.index(group) for group in range(max(groups) + 1)]]


@pytest.mark.parametrize(
    "replicas", [1, *(pytest.param(n, marks=pytest.mark.any_launch) for n in (2, 3, 4)), 6]
)
def test_results_are_the_references(replicas):
    # Under mpiexec every rank builds and interprets each program, which plain pytest tries too.
    count = 4 if environment.launched() else COUNTS[replicas]
    for_all(recipes(replicas, shards=True), check, count, series=replicas)


@pytest.fixture(scope="module")
def replicated_programs():
    return [
        recipe.build()
        for replicas in (2, 3, 4, 6)
        for recipe in examples(recipes(replicas, shards=True), COUNTS[replicas], series=replicas)
    ]


def test_the_programs_reach_every_feature(replicated_programs):
    features = sum((program.features for program in replicated_programs), Counter())
    assert set(features) == {
        *("all_reduce", "all_reduce_", "reduce_scatter", "all_gather", "replicated_slice"),
        *(f"reduction {op}" for op in REDUCTIONS),
        *("strided grouping", "grouping without a stride", "grouped variable"),
        *("in-place op", "overlapping operands", "write to a constant", "shared stream"),
        *("transpose", "transpose_", "reshape", "reshape_", "slice", "slice_"),
        *("reshape_ without strides", "concat_", "write through concat_"),
        *("call", "call by reference", "loop", "loop by reference", "loop of no iterations"),
        *("divergent branch", "branch on an equal condition", "collective in a branch"),
        *("remote_load", "remote_load_", "remote_store", "remote offset tensor"),
        *("scaled_add", "update by a mean", "remote shard", "shard slice", "fused shard update"),
        *(f"shards through {detour}" for detour in DETOURS),
    }


def test_each_setting_merges_differently(replicated_programs):
    calls, merged = Counter(), set()
    for name, options in SETTINGS.items():
        for program in replicated_programs:
            steps = list(walk(compile_ir(program.ir, Options(**options)).program.run))
            calls[name] += sum(step.grouping is not None for step in steps)
            merged |= {step.op.label for step in steps if step.merged}
    assert calls["merged"] < calls["small limit"] < calls["unmerged"]
    assert calls["merged"] < calls["serial"] < calls["unmerged"]
    assert merged == {f"MultiReplicated{k}" for k in ("AllReduce", "ReduceScatter", "AllGather")}
