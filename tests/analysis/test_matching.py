"""Calls between roles that cannot match, or would deadlock."""

import inspect
import random
from functools import partial

import pytest

import replicasim as rs
from replicasim import ops
from replicasim._analysis.rendezvous import Channel, Post, Process, Repeated, meetings
from replicasim.errors import ProgramError
from replicasim.ops.collectives import (
    replicated_all_gather,
    replicated_all_reduce,
    replicated_permute,
)
from tests.passes.programs import compiled, load
from tests.pipelines import Pipeline, on, repeated

pytestmark = pytest.mark.timeout(60)


def zeros(shape=(4,), dtype=rs.float32):
    return ops.init(shape, dtype)


def compile_roles(*bodies):
    return compiled(lambda: [on(i, body) for i, body in enumerate(bodies)], len(bodies))


def refusal(*bodies):
    with pytest.raises(ProgramError) as caught:
        compile_roles(*bodies)
    return str(caught.value)


def line(function, offset=0):
    return f"test_matching.py:{inspect.getsourcelines(function)[1] + offset}"


def all_reduce():
    replicated_all_reduce(zeros())


def forth():
    replicated_permute(zeros(), [(0, 1)])


def back():
    replicated_permute(zeros(), [(1, 0)])


@pytest.mark.parametrize(
    ("first", "second", "phrase"),
    [
        (all_reduce, lambda: replicated_all_gather(zeros()), "different kinds"),
        (all_reduce, lambda: replicated_all_reduce(zeros(), "max"), "reduction (add and max)"),
        (all_reduce, lambda: replicated_all_reduce(zeros((2, 2))), "shape ((4,) and (2, 2))"),
        (forth, lambda: replicated_permute(zeros(dtype=rs.int32), [(0, 1)]), "float32 and int32"),
        (forth, lambda: replicated_permute(zeros(), [(1, 0)]), "no matching call on replica"),
        (forth, lambda: replicated_all_reduce(zeros()), "no matching call on replica"),
    ],
)
def test_calls_that_differ_are_refused_with_both_lines(first, second, phrase):
    message = refusal(first, second)
    for part in (phrase, line(first, 1), line(second), "replica 0", "replica 1"):
        assert part in message


def test_a_member_that_makes_no_call_is_named():
    assert "on replica 0 has no matching call on replica 2" in refusal(
        all_reduce, all_reduce, lambda: None
    )


def test_two_sends_before_their_receives_deadlock():
    message = refusal(lambda: (forth(), back()), lambda: (back(), forth()))
    assert "deadlock" in message
    assert f"{line(forth, 1)}: replicated_permute" in message
    assert "on replica 0 waits to send to replica 1" in message
    assert f"{line(back, 1)}: replicated_permute" in message


def test_a_send_and_a_receive_of_one_permute_proceed_together():
    compile_roles(lambda: replicated_permute(zeros(), [(0, 1), (1, 0)]), lambda: (back(), forth()))


def test_collectives_inside_a_role_count_towards_a_deadlock():
    def build():
        pairs = rs.gir().replica_grouping(group_size=2)
        stages = pairs.transpose()

        def first():
            replicated_permute(zeros(), [(0, 2)])
            replicated_all_reduce(zeros(), group=pairs)
            replicated_permute(zeros(), [(1, 2)])

        def second():
            replicated_permute(zeros(), [(1, 2)])
            replicated_permute(zeros(), [(0, 2)])

        on(0, first, group=stages)
        on(1, second, group=stages)

    with pytest.raises(ProgramError, match="deadlock"):
        compiled(build)


def test_loops_are_matched_by_their_counts_however_they_are_cut():
    def nested():
        repeated(10**6, lambda: (forth(), repeated(10**6 - 1, forth)))

    compile_roles(nested, lambda: repeated(10**12, forth))
    message = refusal(nested, lambda: repeated(10**12 - 1, forth))
    assert "1,000,000,000,000 such calls on replica 0, and 999,999,999,999 on replica 1" in message


def test_a_call_in_a_branch_of_the_run_needs_that_branch_in_each_role():
    def sometimes(then, otherwise):
        graphs = [rs.gir().create_graph(body) for body in (then, otherwise)]
        ops.conditional(load(shape=(), dtype=rs.bool), *graphs)

    either = partial(sometimes, all_reduce, lambda: None)
    assert "decided in the run" in refusal(either, all_reduce)
    assert "then branch" in refusal(either, partial(sometimes, lambda: None, all_reduce))


def test_a_deep_pipeline_with_endless_micro_batches_compiles():
    assert len(rs.compile(Pipeline(8, 10**9, dp=4, tp=2).ir)._program.roles) == 8


def outcome(scripts, unroll):
    """Which calls meet and where each process ends, with loops kept or written out."""
    channels = {}

    def built(items, owner):
        for item in items:
            if isinstance(item[1], list):
                body = list(built(item[1], owner))
                yield from body * item[0] if unroll else [Repeated(item[0], body)]
            else:
                names[post := Post([channels.setdefault(item, Channel(2))])] = owner, len(names)
                yield post

    names = {}
    processes = [Process(list(built(script, i))) for i, script in enumerate(scripts)]
    met = {frozenset(map(names.get, channel.waiting.values())) for channel in meetings(processes)}
    return met, [names.get(process.post) for process in processes]


def test_skipping_repeats_changes_no_outcome():
    ended = 0
    for seed in range(300):
        rng = random.Random(seed)

        def loops(calls, count, rng=rng):
            """`count` rounds of these calls, cut into loops at random."""
            if count < 2 or rng.random() < 0.3:
                return [(count, calls)] if count else []
            outer = rng.randint(1, count)
            return [(outer, loops(calls, count // outer)), *loops(calls, count % outer)]

        count = rng.randint(1, 200)
        rounds = [[(0, 1)], [(0, 1), (1, 2)], [(1, 2)]]
        scripts = [loops(calls, count + (rng.random() < 0.2)) for calls in rounds]
        found = outcome(scripts, False)
        assert found == outcome(scripts, True), seed
        ended += not any(found[1])
    assert 100 < ended < 250
