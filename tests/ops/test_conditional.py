import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import evaluate

TWO = np.float32(2)
SCALAR = rs.TensorSpec((), rs.float32)


@pytest.fixture
def ir():
    with rs.Ir().main_graph as main:
        yield main.ir


def product_or_negation(cond, x):
    product = rs.gir().create_graph(lambda a, b: a * b, x, x)
    negation = rs.gir().create_graph(lambda a: -a, x)
    return ops.conditional_with_info(
        cond, product, negation, [x], None, {product.inputs[1]: 5}, {negation.inputs[0]: x}
    )


@pytest.mark.parametrize(("cond", "expected"), [(True, 10), (False, -2), ([True], 10)])
def test_the_condition_chooses(cond, expected):
    assert evaluate(lambda c, x: product_or_negation(c, x).outputs, cond, TWO) == [expected]


def test_each_replica_tests_its_own_value():
    (result,) = evaluate(
        lambda c, x: product_or_negation(c, x).outputs, [False, True], [TWO, TWO], replicas=2
    )
    assert_array_equal(result, [-2, 10])


@pytest.mark.parametrize(("cond", "expected"), [(True, 3), (False, 8)])
def test_one_graph_may_be_both_branches_and_takes_copies(cond, expected):
    def increment(x):
        x += 1
        return x

    def program(cond, x):
        graph = rs.gir().create_graph(increment, x)
        return *ops.conditional(cond, graph, graph, [x], [7]), x

    assert evaluate(program, cond, TWO) == [expected, 2]


def test_only_the_chosen_branch_transfers(ir):
    sink = rs.d2h_stream((), rs.float32)
    store = ir.create_graph(lambda x: ops.host_store(sink, x), SCALAR)
    assert ops.conditional(rs.constant(False), store, store, [1], [2]) == ()
    with rs.Session(ir) as session:
        assert session.run()[sink] == 2


def by_reference(x: rs.TensorByRef):
    return x


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("other", "error", "phrase"),
    [
        (by_reference, NotImplementedError, "by reference"),
        (lambda x: (x, x), ValueError, "same number of outputs"),
        (lambda x: x.reshape((1,)), ValueError, "Output 0 must be alike"),
        (lambda x: x + rs.graph_input((), rs.float32), ValueError, "^Not enough inputs"),
    ],
)
def test_faults_in_either_branch(ir, other, error, phrase, swapped):
    branches = [ir.create_graph(fn, SCALAR) for fn in (lambda x: x, other)]
    with pytest.raises(error, match=phrase):
        ops.conditional(rs.constant(True), *(branches[::-1] if swapped else branches), [1], [1])


@pytest.mark.parametrize("cond", [1.0, [True, False]])
def test_the_condition_must_be_one_bool(ir, cond):
    product_or_negation(rs.constant(cond), rs.variable(TWO))
    with pytest.raises(ProgramError, match="must be one bool"):
        rs.Session(ir)


def test_site_info(ir):
    cond, x = rs.variable(True), rs.variable(TWO)
    site = product_or_negation(cond, x)
    product, negation = site.called_graph
    assert isinstance(site, ops.CallSiteInfo)
    assert site.inputs == (cond, x, site.graph_to_parent(product.inputs[1]), x)
    assert site.graph_to_parent(negation.outputs[0]) is site.parent_output(0)
    assert site.parent_to_graph(x) is product.inputs[0]
    assert [site.is_parent_index_in_then_branch(i) for i in range(4)] == [False, True, True, False]
    assert [site.parent_to_graph_input_index(i) for i in (1, 2, 3)] == [0, 1, 0]
    assert site.graph_to_parent_input_index(1) == 2
    assert site.graph_to_parent_input_index(0, then_branch=False) == 3
    assert site.graph_to_parent_output_index(0, False) == site.parent_to_graph_output_index(0) == 0
    for look_up, arguments in [
        (site.is_parent_index_in_then_branch, [4]),
        (site.parent_to_graph_input_index, [0]),
        (site.parent_to_graph_input_index, [4]),
        (site.graph_to_parent_input_index, [1, False]),
        (site.graph_to_parent_output_index, [1]),
        (site.parent_to_graph_output_index, [-1]),
    ]:
        with pytest.raises(IndexError):
            look_up(*arguments)
    with pytest.raises(ValueError, match="not an input"):
        site.parent_to_graph(cond)
    with pytest.raises(NotImplementedError):
        site.set_parent_input_modified(x)
