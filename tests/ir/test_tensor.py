import operator
import re
from collections.abc import Iterable, Mapping

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from replicasim.tensor import Constant, Variable
from tests.harness import evaluate


def test_tensors_cannot_be_constructed():
    with pytest.raises(RuntimeError):
        rs.Tensor()


def test_names(ir):
    assert rs.variable(1).name == "t"
    with rs.name_scope("a"), rs.name_scope("b"):
        first, second = rs.variable(1, name="w"), rs.constant(1, name="w")
        graph = ir.create_graph(lambda w: None, first)
    assert (first.name, first.id, first.scope) == ("a/b/w", "a/b/w", "")
    assert re.fullmatch(r"a/b/w__t\d+", second.name)
    (inner,) = graph.inputs
    assert (inner.name, inner.id, inner.scope) == ("a/b/w", f"{graph.name}/a/b/w", graph.name)


def test_names_do_not_depend_on_other_irs():
    def names():
        with rs.Ir().main_graph:
            return [rs.variable(1, name="w").name for _ in range(3)]

    assert names() == names() and len(set(names())) == 3


def test_members(ir):
    t = rs.variable(np.zeros((2, 3, 4)), rs.float16, "w")
    assert isinstance(t, Variable) and isinstance(rs.constant(1), Constant)
    assert (t.shape, t.meta_shape, t.dtype, t.ir) == ((2, 3, 4), (), rs.float16, ir)
    assert (t.rank, t.nelms, len(t), rs.constant(1).nelms) == (3, 24, 2, 1)
    assert (t.strides(), t.strides([5, 7]), t.strides(())) == ((24, 8, 2), (14, 2), ())
    assert repr(t) == "Variable[w popxl.dtypes.float16 (2, 3, 4)]"
    assert t.T.shape == t.T_.shape == (4, 3, 2)
    assert t.transpose([1, 0, 2]).shape == t.transpose_(permutation=(1, 0, 2)).shape == (3, 2, 4)
    assert t.reshape([-1, 4]).shape == t.reshape_(shape=np.array([6, 4])).shape == (6, 4)
    assert t.flatten().shape == t.flatten_().shape == (24,)
    assert t.detach().spec == t.detach_().spec == t.spec


def test_python_protocols(ir):
    t, scalar = rs.variable([1, 2]), rs.variable(1)
    assert [t == t, t == scalar] == [True, False]
    assert t and not isinstance(t, Iterable)
    for refused in (len, bool):
        with pytest.raises(ValueError):
            refused(scalar)
    for refused in (iter, abs, lambda t: 1 in t, lambda t: t < t, lambda t: t // t):
        with pytest.raises(TypeError):
            refused(t)
    with pytest.raises(TypeError):
        t[0] = 1


@pytest.mark.parametrize("shape", [(3, 3), (2, 5), (5, 2), (4, 1)])
def test_diag(shape):
    data = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    np.testing.assert_array_equal(evaluate(rs.Tensor.diag, data), np.diag(data), strict=True)


def test_diag_needs_a_matrix(ir):
    with pytest.raises(ValueError):
        rs.variable([1, 2]).diag()


@pytest.mark.parametrize(
    ("syntax", "formula"),
    [
        (operator.add, np.add),
        (operator.sub, np.subtract),
        (operator.mul, np.multiply),
        (operator.truediv, np.divide),
        (operator.matmul, np.matmul),
        (operator.mod, np.fmod),
        (operator.pow, np.power),
        (operator.and_, np.logical_and),
        (operator.or_, np.logical_or),
    ],
)
def test_operators_take_host_data_on_either_side(syntax, formula):
    a, b = np.float32([[-7, 2], [3, 4]]), np.float32([[2, -3], [1, 5]])
    found = evaluate(lambda x, y: [syntax(x, y), syntax(x, b.tolist()), syntax(a, y)], a, b)
    for result in found:
        np.testing.assert_allclose(result, formula(a, b), rtol=1e-6, strict=True)


def test_operands_take_the_tensors_dtype():
    results = evaluate(lambda t: [t * 0.5, np.float64(2.5) * t, -t, ~t], np.int32([3, 0]))
    assert [r.tolist() for r in results] == [[0, 0], [6, 0], [-3, 0], [False, True]]


def test_bad_operands(ir):
    t = rs.variable(1.0)
    with pytest.raises(ValueError):
        t + np.ones(0)
    with pytest.raises(TypeError):
        t + None


def test_only_add_assigns_in_place():
    def fn(t):
        same = less = t
        same += 1
        less -= 5
        assert same is t and less is not t
        return t, less

    assert evaluate(fn, np.int32(1)) == [2, -3]


def test_spec(ir):
    spec = rs.TensorSpec([np.int64(2)], rs.int32, meta_shape=np.array([2, 2]))
    assert spec.to_tuple() == ((2,), rs.int32, (2, 2)) and type(spec.shape[0]) is int
    assert isinstance(spec, Mapping) and dict(spec) == spec.to_dict()
    assert list(spec) == ["shape", "dtype", "meta_shape"]
    assert len({spec, rs.TensorSpec(**spec), rs.TensorSpec((2,), rs.int32)}) == 2
    with ir.create_empty_graph():
        assert rs.graph_input(**spec, name="w").spec == spec
        assert rs.graph_input([2], rs.int32, meta_shape=np.array([2, 2])).spec == spec


@pytest.mark.parametrize("shape", [3, [2.0], None])
def test_a_shape_is_a_sequence_of_integers(shape):
    with pytest.raises(TypeError, match="sequence of integers"):
        rs.TensorSpec(shape, rs.int32)


def test_float8_data(ir):
    data = rs.utils.to_numpy([1.0], rs.float8_143)
    assert rs.variable(data).dtype is rs.constant(data, rs.float8_143).dtype is rs.float8_143
    with pytest.raises(TypeError):
        rs.constant(data)


def test_grouped_variables():
    ir = rs.Ir(4)
    pairs = ir.replica_grouping(group_size=2)
    with ir.main_graph:
        whole = rs.variable(np.zeros((1, 3)), replica_grouping=ir.replica_grouping())
        split = rs.variable(np.zeros((2, 3)), replica_grouping=pairs)
        assert whole.shape == whole.shape_on_host == (1, 3)
        assert (split.shape, split.shape_on_replica, split.shape_on_host) == ((3,), (3,), (2, 3))
        assert (split.replica_grouping, split.retrieval_mode) == (pairs, "one_per_group")
        assert rs.variable(1).replica_grouping == ir.replica_grouping()
        for data in (1, np.zeros((4, 3))):
            with pytest.raises(ProgramError, match=r"test_tensor\.py:\d+: .* 2 groups"):
                rs.variable(data, replica_grouping=pairs)
        with pytest.raises(ValueError):
            rs.variable(1, retrieval_mode="first")


def test_shape_mistakes_name_the_op_the_shapes_and_the_line(ir):
    with pytest.raises(ProgramError, match=r"test_tensor\.py:\d+: add\(.*\(2,\).*\(3,\)"):
        ops.add(rs.variable([1, 2]), rs.variable([1, 2, 3]))


def test_locations():
    default = rs.TensorLocation()
    assert default.storage is rs.TensorStorage.OnChip
    assert default.replicated_tensor_sharding is rs.ReplicatedTensorSharding.Off
    assert rs.TensorLocation(rs.TensorStorage.OffChip).storage is rs.TensorStorage.OffChip
