"""All-to-all, permute, broadcast, and scatters along an axis: on real ranks, against NumPy."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._analysis.equality import Equality
from replicasim._passes.pipeline import compile_ir
from replicasim.ops import collectives
from tests.counting import counted_calls, message_limit
from tests.harness import evaluate, store
from tests.ops.test_collectives import DTYPES, samples

SHAPE = (4, 2, 8)
GROUPINGS = [[0, 0, 0, 0], [0, 1, 0, 1], [0, 1, 1, 0], [0, 1, 2, 3]]


def all_to_all(parts, split_axis, concat_axis):
    pieces = [np.split(part, len(parts), split_axis) for part in parts]
    return [np.concatenate(arrived, concat_axis) for arrived in zip(*pieces, strict=True)]


def permute(parts, pairs):
    sources = {destination: source for source, destination in pairs}
    return [parts[sources[k]] if k in sources else np.zeros_like(x) for k, x in enumerate(parts)]


def broadcast(parts, root):
    return [parts[root]] * len(parts)


def reduce_scatter(parts, op, axis):
    return np.split(np.max(parts, 0), len(parts), axis)


def cases(size):
    last = size - 1
    for split_axis, concat_axis in [(0, 0), (0, 2), (-1, 0), (2, 1), (2, 2)]:
        yield all_to_all, {"split_axis": split_axis, "concat_axis": concat_axis}
    ring, fan = [(k, (k + 1) % size) for k in range(size)], [(last, k) for k in range(size)]
    for pairs in [ring, ring[:-1], fan, [(0, 0)], []]:
        yield permute, {"pairs": pairs}
    for root in (0, last):
        yield broadcast, {"root": root}
    for axis in (0, -1):
        yield reduce_scatter, {"op": "max", "axis": axis}


def check_all(arrays, assignment, options, view=lambda t: t, expected_view=lambda x: x):
    assignment = np.array(assignment)
    chosen = [
        (index, oracle, arguments)
        for index, x in enumerate(arrays)
        for oracle, arguments in cases(np.sum(assignment == 0))
        if oracle is not reduce_scatter or x.dtype.kind != "c"
    ]

    def program(*ts):
        group = rs.gir().replica_grouping_from_assignments(assignment)
        return [
            getattr(collectives, f"replicated_{oracle.__name__}")(
                view(ts[index]), group=group, **arguments
            )
            for index, oracle, arguments in chosen
        ]

    results = evaluate(program, *arrays, replicas=4, options=options)
    for found, (index, oracle, arguments) in zip(results, chosen, strict=True):
        for group in set(assignment):
            parts = list(map(expected_view, arrays[index][assignment == group]))
            np.testing.assert_array_equal(
                found[assignment == group],
                np.stack(oracle(parts, **arguments)),
                f"{oracle.__name__} {arguments}",
                strict=True,
            )


@pytest.mark.any_launch
@pytest.mark.parametrize("options", [{}, {"merge": False}], ids=["merged", "alone"])
@pytest.mark.parametrize("assignment", GROUPINGS, ids=str)
def test_any_grouping(assignment, options):
    arrays = [samples("float32", (4, *SHAPE)), samples("float32", (4, 8, 3, 4), seed=1)]
    check_all(arrays, assignment, options)


@pytest.mark.any_launch
def test_every_dtype():
    check_all([samples(dtype, (4, *SHAPE)) for dtype in DTYPES], GROUPINGS[1], {"merge": False})


@pytest.mark.any_launch
def test_views_and_empty_tensors():
    arrays = [samples("float16", (4, *SHAPE)), samples("int32", (4, 4, 0, 4))]
    check_all(arrays, GROUPINGS[0], {"merge": False}, ops.transpose_, np.transpose)


@pytest.mark.any_launch
@pytest.mark.parametrize("limit", [63, 64, 65])
def test_messages_past_the_limit_go_in_pieces(limit):
    with message_limit(limit):
        check_all([samples("float32", (4, *SHAPE))], GROUPINGS[2], {})


MOVES = {
    "Alltoall": lambda t, **group: collectives.replicated_all_to_all(t, 0, 0, **group),
    "Bcast": lambda t, **group: collectives.replicated_broadcast(t, 1, **group),
    "Sendrecv": lambda t, **group: collectives.replicated_permute(t, [(0, 1)], **group),
}


@pytest.mark.mpi(min_size=4)
@pytest.mark.parametrize("name", MOVES)
def test_neighbours_merge_into_one_real_call(name):
    def program(*ts):
        return [MOVES[name](t, group=rs.gir().replica_grouping(group_size=2)) for t in ts]

    with counted_calls() as calls:
        evaluate(program, *np.ones((3, 4, 4), np.float32), replicas=4)
    assert calls == [(name, 48)]


@pytest.mark.parametrize(
    "name, given, expected",
    [
        ("Bcast", [0, 1, 2, 3], [[0, 1], [2, 3]]),
        ("Bcast", [0, 1, 0, 1], [[0, 1, 2, 3]]),
        ("Sendrecv", [0, 1, 2, 3], [[0, 2], [1], [3]]),
        ("Sendrecv", [0, 0, 0, 0], [[0, 2], [1, 3]]),
        ("Alltoall", [0, 1, 2, 3], [[0], [1], [2], [3]]),
        ("Alltoall", [0, 0, 0, 0], [[0, 2], [1, 3]]),
    ],
)
def test_which_replicas_end_up_equal(name, given, expected):
    ir = rs.Ir(4)
    with ir.main_graph:
        within = ir.replica_grouping_from_assignments(given)
        x = ops.host_load(rs.h2d_stream((4,), rs.float32, equal_within=within))
        store(MOVES[name](x, group=ir.replica_grouping(group_size=2)))
    equality = Equality(compile_ir(ir, rs.Options()).written.program)
    (result,) = (value for value in equality.ssa.all if value.step and value.step.grouping)
    assert equality[result].sets == expected


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda t: collectives.replicated_all_to_all(t, 1, 0),
            r"Axis 1 of \(4, 3\) does not divide",
        ),
        (lambda t: collectives.replicated_all_to_all(t, 0, 2), "no axis 2"),
        (lambda t: collectives.replicated_broadcast(t, 4), "root must be a position from 0 to 3"),
        (lambda t: collectives.replicated_permute(t, [(0, -1)]), "from 0 to 3, not -1"),
        (lambda t: collectives.replicated_permute(t, (0, 1)), r"\(source, destination\), not 0"),
        (lambda t: collectives.replicated_permute(t, [(0, 2), (1, 2)]), "of both 0 and 1"),
        (lambda t: collectives.replicated_reduce_scatter(t, axis=1), "does not divide among 4"),
        (lambda t: collectives.replicated_reduce_scatter(t, "add", None, True, axis=0), "flat"),
        (lambda t: collectives.replicated_all_gather(t, gradient="sum"), "not 'sum'"),
    ],
)
def test_refusals(call, message):
    with rs.Ir(4).main_graph, pytest.raises((ValueError, rs.errors.ProgramError), match=message):
        call(ops.init((4, 3), rs.float32))
