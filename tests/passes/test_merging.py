"""Which collectives contiguate and merge bring together."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import replicasim as rs
from replicasim import ops
from replicasim.ops.collectives import replicated_all_gather as all_gather
from replicasim.ops.collectives import replicated_all_reduce as all_reduce
from replicasim.ops.collectives import replicated_all_reduce_ as all_reduce_
from replicasim.ops.collectives import replicated_reduce_scatter as reduce_scatter
from tests.harness import store
from tests.passes.programs import compiled, exchanges, labels, load, weight


def updates(names="ab"):
    for g in [load(name) for name in names]:
        ops.add_(weight(), all_reduce(g))


def neighbours():
    for t in [all_reduce(g) for g in [load("a"), load("b")]]:
        store(t)


def test_collectives_merge_across_the_updates_between_them():
    assert labels(compiled(updates))[2:] == ["MultiReplicatedAllReduce", "add_", "add_"]


def test_in_sequence_does_not_hold_collectives_apart():
    def build():
        with rs.in_sequence():
            updates()

    assert exchanges(compiled(build)) == [["a", "b"]]


@pytest.mark.parametrize("options", [{"schedule": "serial"}, {"contiguate": False}], ids=str)
def test_without_contiguate_only_neighbours_merge(options):
    assert labels(compiled(updates, **options))[2:] == ["replicated_all_reduce", "add_"] * 2
    assert exchanges(compiled(neighbours, **options)) == [["a", "b"]]


def test_contiguate_alone_moves_but_does_not_merge():
    alone = ["replicated_all_reduce", "add_"] * 2
    assert labels(compiled(updates, merge=False))[2:] == alone
    assert labels(compiled(updates, merge=False, contiguate=True))[2:] == sorted(alone)[::-1]


def test_sets_that_would_form_a_cycle_are_split():
    def build():
        a1, b2 = load("a1"), load("b2")
        store(all_reduce(all_reduce(a1), "max"))
        store(all_reduce(all_reduce(b2, "max")))

    expected = [["a1"], ["a1_all_reduce", "b2"], ["b2_all_reduce"]]
    assert exchanges(compiled(build)) == expected


def test_the_longest_chain_goes_first():
    def build():
        store(all_gather(load("a")))
        store(all_gather(all_reduce(load("b"))))

    assert exchanges(compiled(build)) == [["b"], ["a", "b_all_reduce"]]


@pytest.mark.parametrize(
    "second",
    [
        lambda: all_reduce(load("b"), "mean"),
        lambda: all_reduce(load("b", dtype=rs.int32)),
        lambda: all_reduce(load("b"), group=rs.gir().replica_grouping(2)),
        lambda: reduce_scatter(load("b")),
    ],
    ids=["reduction", "dtype", "grouping", "kind"],
)
def test_collectives_that_differ_stay_apart(second):
    assert exchanges(compiled(lambda: [all_reduce(load("a")), second()])) == [["a"], ["b"]]


def test_equal_groupings_match_however_they_were_made():
    def build():
        all_reduce(load("a"))
        all_reduce(load("b"), group=rs.gir().replica_grouping_from_assignments([0] * 4))

    assert exchanges(compiled(build)) == [["a", "b"]]


def through_a_write():
    w = weight()
    view = ops.slice_(w, 0, 2)
    ops.add_(w, all_reduce(load()))
    all_reduce(view)


def through_an_overwritten_input():
    x = load()
    all_reduce(x)
    all_reduce_(x)


def through_a_remote_buffer():
    buffer = rs.remote_buffer((4,), rs.float32)
    ops.remote_store(buffer, 0, all_reduce(load()))
    all_reduce(ops.remote_load(buffer, 0))


@pytest.mark.parametrize(
    "build", [through_a_write, through_an_overwritten_input, through_a_remote_buffer]
)
def test_dependent_collectives_stay_apart(build):
    assert len(exchanges(compiled(build))) == 2


def test_collectives_merge_across_calls_and_inside_loops_but_not_into_them():
    def build():
        x = load()
        graph = rs.gir().create_graph(lambda t: all_reduce(t), x)
        body = rs.gir().create_graph(lambda t: [ops.call(graph, t)[0] + all_reduce(t)], x)
        store(ops.call(graph, x)[0])
        store(ops.repeat(body, 3, x)[0])
        store(ops.call(graph, x)[0])

    assert [len(names) for names in exchanges(compiled(build))] == [2, 2]


@pytest.mark.parametrize(
    "kinds, counts",
    [("all-gather", [1, 1, 1, 1, 2]), (["all_reduce", "reduce-scatter"], [1, 1, 2, 2])],
)
def test_merge_kinds(kinds, counts):
    def build():
        for name in "ab":
            for kind in (all_reduce, reduce_scatter, all_gather):
                store(kind(load(name)))

    assert [len(names) for names in exchanges(compiled(build, merge_kinds=kinds))] == counts


def test_merge_only_takes_inputs_or_results():
    program = compiled(lambda: updates("abcd"), merge_only=["a", "c_all_reduce"])
    assert exchanges(program) == [["b"], ["d"], ["a", "c"]]
    with rs.Ir().main_graph:
        assert rs.Options(merge_only=load("a")).merge_only == ("a",)


@pytest.mark.parametrize(
    "limit, calls",
    [(0, "a b c"), (16, "a b c"), (31, "a b c"), (32, "ab c"), (47, "ab c"), (48, "abc")],
)
def test_merge_limit(limit, calls):
    program = compiled(lambda: updates("abc"), merge_limit=limit)
    assert exchanges(program) == [list(call) for call in calls.split()]


def test_a_gather_counts_its_result_against_the_limit():
    def build():
        for name in "ab":
            all_gather(load(name))

    assert [len(exchanges(compiled(build, merge_limit=n))) for n in (127, 128)] == [2, 1]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"contiguate": True, "schedule": "serial"}, "contiguate=True.*schedule='serial'"),
        ({"schedule": "fast"}, "'free' or 'serial'"),
        ({"merge_kinds": ["gossip"]}, "no 'gossip'.*all-reduce"),
        ({"merge_limit": -1}, "number of bytes"),
        ({"merge_limit": "1MB"}, "number of bytes"),
        ({"merge_memory": -1}, "merge_memory must be a number of bytes"),
        ({"merge_memory": 0.25}, "merge_memory must be a number of bytes"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        rs.Options(**options)


PRINT_SCHEDULES = """
from replicasim._passes.pipeline import Options, compile_ir
from replicasim._program.program import walk
from tests.random_programs import examples, recipes
for recipe in examples(recipes(4), 10):
    program = compile_ir(recipe.build().ir, Options()).program
    for step in walk(program.run):
        views = step.inputs + step.outputs
        print(step.op.label, [(v.name, program.memory.offsets.get(v.buffer)) for v in views])
"""


def test_schedules_and_addresses_do_not_depend_on_the_hash_seed():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", PRINT_SCHEDULES],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": seed},
            timeout=60,
        )
        for seed in "12"
    )
    assert b"MultiReplicated" in first
    assert first == second
