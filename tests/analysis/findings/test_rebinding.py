"""`w -= x` writes nothing, as in PopXL, and `check` says so."""

import operator

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import store


def found(update, replicas=1, data=((1.0, 2.0), (3.0, 4.0))):
    ir = rs.Ir(replicas)
    with ir.main_graph:
        w = rs.variable(np.array(data), name="w")
        store(update(w, w + w if w.dtype is not rs.bool else ~w))
    return rs.check(ir)


def descend(w: rs.TensorByRef, g):
    w -= g
    return w


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_finding_gives_the_line_and_the_mend(replicas):
    (finding,) = found(descend, replicas)
    assert (finding.code, finding.tensor, finding.is_fault) == ("unwritten-variable", "w", True)
    assert (finding.file, finding.line) == (__file__, descend.__code__.co_firstlineno + 1)
    assert "never written" in finding.message and "w += -x" in finding.message


@pytest.mark.parametrize("name", ["imul", "itruediv", "imod", "ipow", "imatmul", "iand", "ior"])
def test_every_such_assignment(name):
    data = {"data": [True]} if name in ("iand", "ior") else {}
    assert [f.code for f in found(getattr(operator, name), **data)] == ["unwritten-variable"]


@pytest.mark.parametrize(
    "update",
    [
        lambda w, g: descend(w.T_, g),
        lambda w, g: ops.call(rs.gir().create_graph(descend, w, g), w, g)[0],
    ],
)
def test_through_a_view_or_a_reference(update):
    assert [f.tensor for f in found(update)] == ["w"]


def test_through_a_shard():
    ir = rs.Ir(2)
    with ir.main_graph:
        _, shard = rs.replica_sharded_variable(np.ones(4, np.float32), name="w")
        store(descend(shard, shard * 2))
    assert [(f.code, f.tensor) for f in rs.check(ir)] == [("unwritten-variable", "w")]


@pytest.mark.parametrize(
    "update",
    [
        operator.sub,
        operator.iadd,
        lambda w, g: descend(w * 2, g),
        lambda w, g: ops.var_updates.copy_var_update_(w, descend(w, g)),
        lambda w, g: ops.call(rs.gir().create_graph(lambda a, b: descend(a, b), w, g), w, g)[0],
    ],
)
def test_sound_programs_have_none(update):
    assert found(update) == []


def test_the_meaning_is_popxls():
    ir = rs.Ir()
    with ir.main_graph:
        w = rs.variable(5.0)
        out = store(descend(w, 2))
    with rs.Session(ir) as session:
        assert (session.run()[out], session.get_tensor_data(w)) == (3, 5)
