"""Where buffers are placed."""

import pytest

import replicasim as rs
from replicasim._ir.op import Activity
from replicasim.ops.collectives import replicated_all_reduce, replicated_all_reduce_
from tests.harness import store
from tests.passes.programs import compiled, load, weight


def packing_copies(program):
    return sum(part.op.activity is Activity.REORDER for part in exchange_of(program).parts)


def exchange_of(program):
    (step,) = (step for step in program.run if step.grouping)
    return step


@pytest.mark.parametrize("reduce", [replicated_all_reduce, replicated_all_reduce_])
def test_members_lie_side_by_side_and_are_not_packed(reduce):
    def build():
        for length in (3, 5, 2):
            x = load(shape=(length,))
            store(reduce(x * x))

    program = compiled(build)
    step, offsets = exchange_of(program), program.memory.offsets
    for views in (step.inputs, step.outputs):
        assert [offsets[v.buffer] - offsets[step.staging.buffer] for v in views] == [0, 12, 32]
    assert packing_copies(program) == 0


def still_needed():
    x = load()
    store(replicated_all_reduce(x) + x)


@pytest.mark.parametrize(
    "member, expected",
    [
        (still_needed, 1),
        (lambda: store(replicated_all_reduce(weight())), 1),
        (lambda: replicated_all_reduce_(weight()), 2),
    ],
    ids=["live input", "variable", "variable in place"],
)
def test_only_what_must_keep_its_place_is_packed(member, expected):
    program = compiled(lambda: [store(replicated_all_reduce(load())), member()])
    assert packing_copies(program) == expected


def test_a_chain_of_any_length_needs_two_buffers():
    def build():
        x = load(shape=(256,))
        for _ in range(100):
            x = x * x
        store(x)

    assert compiled(build).memory.temporary_bytes == 2 * 1024


def test_neighbouring_gaps_join_to_hold_a_larger_buffer():
    def build():
        store(load(shape=(256,)) * load(shape=(256,)))
        store(load(shape=(3 * 256,)))
        store(load(shape=(3 * 1024,), dtype=rs.int8))

    assert compiled(build).memory.temporary_bytes == 3 * 1024
