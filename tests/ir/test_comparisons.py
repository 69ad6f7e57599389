"""Python's comparisons on tensors."""

import operator

import numpy as np
import pytest

import replicasim as rs

DATA = [1, 0.5, True, 1j, np.float32(1), np.int64(1), np.True_, np.array(1), np.arange(3)]


@pytest.fixture
def t():
    with rs.Ir().main_graph:
        yield rs.variable([0, 1, 1])


@pytest.mark.parametrize("value", DATA, ids=repr)
@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparing_with_data_names_the_op_to_use(t, name, value):
    instead = r"ops\.equal" if name in ("eq", "ne") else r"ops\.greater"
    for pair in (t, value), (value, t):
        with pytest.raises(TypeError, match=instead):
            getattr(operator, name)(*pair)


def test_comparing_with_a_torch_tensor(t):
    torch = pytest.importorskip("torch")
    for pair in (t, torch.ones(3)), (torch.ones(3), t):
        with pytest.raises(TypeError, match=r"ops\.equal"):
            operator.eq(*pair)


def test_ordering_two_tensors_names_the_op_to_use(t):
    with pytest.raises(TypeError, match=r"ops\.greater\(other, t\)"):
        operator.lt(t, t + 1)


def test_tensors_and_other_objects_compare_by_identity(t):
    assert (t == t, t != t) == (True, False)
    for other in (t + 0, None, "t", np.str_("t"), (), [1], object(), np.ndarray, t.spec):
        assert (t == other, other == t, t != other, other != t) == (False, False, True, True)
    assert {t: "tensor", 1: "number"}[t] == "tensor"
