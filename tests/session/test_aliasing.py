import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import evaluate, store

DATA = np.arange(6, dtype="int32").reshape(2, 3)

# Each takes the suffix that chooses between the copying and the aliasing form.
REARRANGEMENTS = {
    "reshape": lambda t, suffix: getattr(t, "reshape" + suffix)((3, 2)),
    "flatten a transpose": lambda t, suffix: getattr(t.T_, "flatten" + suffix)(),
    "transpose": lambda t, suffix: getattr(t, "T" + suffix),
    "slice": lambda t, suffix: getattr(ops, "slice" + suffix)(t, step=-1),
    "concat": lambda t, suffix: getattr(ops, "concat" + suffix)(
        [ops.slice_(t, 1, 2), ops.slice_(t, 0, 1)], axis=1
    ),
    "detach": lambda t, suffix: getattr(t, "detach" + suffix)(),
}


@pytest.mark.parametrize("rearrange", REARRANGEMENTS.values(), ids=REARRANGEMENTS)
@pytest.mark.parametrize(("suffix", "added"), [("", (1, 10)), ("_", (11, 11))])
def test_only_views_share_writes(rearrange, suffix, added):
    def fn(t):
        other = rearrange(t, suffix)
        t += 1
        other += 10
        return t, other

    t, other = evaluate(fn, DATA)
    assert t.tolist() == (DATA + added[0]).tolist()
    assert sorted(other.flat) == list(DATA.ravel() + added[1])


def test_a_result_aliases_what_it_overwrote():
    def fn(t):
        earlier, alias = t * 1, ops.add_(t, t)
        alias += 1
        return earlier, t, alias

    assert evaluate(fn, np.int32(3)) == [3, 7, 7]


def test_outputs_are_read_after_the_last_op():
    def body(x):
        rs.graph_output(x)
        x += 1

    assert evaluate(lambda t: [t, *ops.call(rs.gir().create_graph(body, t), t)], 1) == [1, 2]


def test_only_variables_keep_writes_between_runs():
    ir = rs.Ir()
    with ir.main_graph:
        w, c, one = rs.variable([0, 0]), rs.constant([5, 5]), rs.constant(1)
        ops.add_(ops.slice_(w, 1, 2), one)
        fresh = c * one
        fresh += one
        results = [w, fresh, ops.add_(c, one), ops.add_(c.reshape_([2]), one), c]
        streams = [store(t) for t in results]
    with rs.Session(ir) as session:
        session.run()
        outputs = session.run()
    assert [outputs[s].tolist() for s in streams] == [[0, 2], [6, 6], [6, 6], [6, 6], [5, 5]]
