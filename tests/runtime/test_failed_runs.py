"""A run that fails on some replicas ends in step, and leaves the session usable."""

import threading

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import KernelError, ProgramError, RunError
from tests.harness import store

pytestmark = pytest.mark.any_launch
all_reduce = ops.collectives.replicated_all_reduce


def refuse_negatives(x):
    if x < 0:
        raise ArithmeticError(f"{x} is negative")
    return x


def session_of(fn, replicas=4):
    """A session, and a function that runs `fn` on one number for each replica."""
    ir = rs.Ir(replicas)
    with ir.main_graph:
        stream = rs.h2d_stream((), rs.float32)
        result = store(fn(ops.host_load(stream)))
    session = rs.Session(ir)
    return session, lambda *values: list(session.run({stream: np.float32(values)})[result])


def checked(x):
    return ops.custom_op(refuse_negatives)(x)


def branch(condition, then, x):
    graphs = [rs.gir().create_graph(fn, x) for fn in (then, lambda x: x * 10)]
    return ops.conditional(condition, *graphs, [x], [x])[0]


def positive(x):
    return ops.greater(x, rs.constant(0.0))


def in_a_loop(x):
    return ops.repeat(rs.gir().create_graph(lambda x: all_reduce(checked(x), "mean"), x), 3, x)[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: all_reduce(checked(x), "mean"),
        lambda x: all_reduce(all_reduce(checked(x), "mean"), "max"),
        in_a_loop,
        lambda x: branch(rs.constant(True), lambda x: all_reduce(x, "mean"), checked(x)),
        lambda x: branch(rs.constant(True), in_a_loop, x),
    ],
)
def test_a_kernel_that_raises_is_named_with_its_replica_and_line(fn):
    session, run = session_of(fn)
    with session:
        with pytest.raises(KernelError) as caught:
            run(1, 2, -3, 4)
        assert run(1, 2, 3, 6) == [3] * 4
    line = checked.__code__.co_firstlineno + 1
    assert str(caught.value).startswith(
        f"test_failed_runs.py:{line}: refuse_negatives failed on replica 2: "
        "ArithmeticError: -3.0 is negative"
    )


def test_replicas_that_disagree_before_a_collective_skip_it():
    session, run = session_of(lambda x: all_reduce(branch(positive(x), all_reduce, x)))
    with session:
        with pytest.raises(RunError, match="true on replicas 0-1, 3 but false on replica 2"):
            run(1, 2, -3, 4)
        assert run(1, 2, 3, 4) == [40] * 4
        assert run(-1, -2, -3, -4) == [-100] * 4


def test_only_replicas_that_share_a_collective_must_agree():
    def in_pairs(x):
        pairs = rs.gir().replica_grouping(group_size=2)
        return branch(positive(x), lambda x: all_reduce(x, group=pairs), x)

    session, run = session_of(in_pairs)
    with session:
        assert run(1, 2, -3, -4) == [3, 3, -30, -40]
        with pytest.raises(RunError, match="failed on replicas 2-3"):
            run(1, 2, -3, 4)


def test_branches_without_collectives_need_no_agreement():
    session, run = session_of(lambda x: branch(positive(x), lambda x: x + 1, x))
    with session:
        assert run(1, -2, 3, -4) == [2, -20, 4, -40]


def test_a_kernel_that_cannot_travel_is_named():
    lock = threading.Lock()
    session, _ = session_of(ops.custom_op(lambda x: lock and x, name="locked"))
    with pytest.raises(ProgramError, match=r"runs.py:\d+: locked cannot be sent.*lock"), session:
        pass
