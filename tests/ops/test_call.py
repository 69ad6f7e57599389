import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from tests.harness import evaluate

X = np.array([1, 2], np.float32)
PAIR = rs.TensorSpec((2,), rs.float32)


@pytest.fixture
def ir():
    with rs.Ir().main_graph as main:
        yield main.ir


def graph_of(fn, *templates):
    return rs.gir().create_graph(fn, *templates)


def digits(a, b, c):
    return a * 100 + b * 10 + c


def increment(x: rs.TensorByRef):
    x += 1


def increment_copy(x):
    x += 1
    return x


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_call_returns_a_tuple(ir, count):
    results = ops.call(graph_of(lambda x: [x] * count, PAIR), X)
    assert isinstance(results, tuple)
    assert len(results) == count


@pytest.mark.parametrize(
    "call",
    [
        lambda g, a, b, c: ops.call(g, a, b, c),
        lambda g, a, b, c: ops.call(g, [a, b], c),
        lambda g, a, b, c: ops.call(g, (t for t in (a, b, c))),
        lambda g, a, b, c: ops.call(g, a, inputs_dict={g.inputs[2]: c, g.inputs[1]: b}),
        lambda g, a, b, c: ops.call(g, a, np.array([3, 4]), [[5, 6]]),
        lambda g, a, b, c: ops.call(g, a, b, inputs_dict={g.inputs[2]: [5, 6]}),
    ],
)
def test_ways_to_give_inputs(call):
    (result,) = evaluate(lambda *ts: call(graph_of(digits, *ts), *ts), X, X + 2, X + 4)
    assert_array_equal(result, [135, 246])


def test_a_number_becomes_a_constant_of_the_inputs_dtype(ir):
    graph = graph_of(lambda x: x, rs.TensorSpec((), rs.float16))
    (argument,) = ops.call_with_info(graph, 2).inputs
    assert argument in ir.main_graph.constants
    assert argument.dtype is rs.float16


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda g, x: ops.call(g, x, x, x), ValueError, "^Too many inputs have been provided"),
        (lambda g, x: ops.call(g, x), ValueError, "^Not enough inputs have been provided.*'b'"),
        (
            lambda g, x: ops.call(g, x, x, inputs_dict={g.inputs[0]: x}),
            ValueError,
            "^Graph input tensor is specified twice",
        ),
        (lambda g, x: ops.call(g, x, inputs_dict={x: x}), ValueError, "not in the called graph"),
        (lambda g, x: ops.call(g, x, g.inputs[1]), ValueError, "not in the current graph"),
        (lambda g, x: ops.call(g, x, "12"), TypeError, "needs a Tensor or float32 data"),
        (lambda g, x: ops.call(g, x, None), TypeError, "needs a Tensor or float32 data"),
        (lambda g, x: ops.call(g, x, object()), TypeError, "needs a Tensor or float32 data"),
        (lambda g, x: ops.call(g, x, 1.0), ProgramError, r"test_call.py:\d+.*'b'.*\(2,\).*\(\)"),
        (lambda g, x: ops.call(g, x, rs.constant([1, 2])), ProgramError, "int32"),
        (
            lambda g, x: ops.call(g, x, rs.graph_input((2,), rs.float32, meta_shape=(4,))),
            ProgramError,
            "shard of",
        ),
        (lambda g, x: ops.call(digits, x), TypeError, "Expected a Graph"),
        (lambda g, x: ops.call(rs.Ir().create_empty_graph()), ValueError, "another Ir"),
    ],
)
def test_faults(ir, call, error, phrase):
    with pytest.raises(error, match=phrase):
        call(graph_of(lambda a, b: a + b, PAIR, PAIR), rs.variable(X))


def test_an_unchecked_missing_input_is_reported_by_the_session(ir):
    ops.call_with_info(graph_of(lambda a, b: a + b, PAIR, PAIR), X, check_inputs=False)
    with pytest.raises(ProgramError, match="needs 2 inputs"):
        rs.Session(ir)


def test_inputs_and_outputs_are_copies():
    def program(x):
        (changed,) = ops.call(graph_of(increment_copy, x), x)
        (same,) = ops.call(graph_of(lambda t: t, x), x)
        same += 10
        return x, changed, same

    assert_array_equal(evaluate(program, X), [X, X + 1, X + 10])


def test_a_change_by_reference_reaches_what_the_argument_aliases():
    def program(x):
        first = ops.slice_(x, 0, 1)
        ops.call(graph_of(increment, first), first)
        return x

    assert_array_equal(evaluate(program, X), [2, 2])


def test_a_change_passes_only_through_levels_that_are_by_reference():
    def by_value(x):
        ops.call(graph_of(increment, x), x)

    def by_reference(x: rs.TensorByRef):
        by_value(x)

    def program(a, b):
        ops.call(graph_of(by_value, a), a)
        ops.call(graph_of(by_reference, b), b)
        return a, b

    assert_array_equal(evaluate(program, X, X), [X, X + 1])


def test_one_site_can_be_made_by_reference():
    def program(a, b):
        graph = graph_of(increment_copy, a)
        ops.call_with_info(graph, a).set_parent_input_modified(a)
        ops.call(graph, b)
        return a, b

    assert_array_equal(evaluate(program, X, X), [X + 1, X])


def test_a_tensor_by_reference_cannot_feed_two_inputs(ir):
    def add_to(a: rs.TensorByRef, b):
        a += b

    x = rs.variable(X)
    with pytest.raises(ProgramError, match="by reference"):
        ops.call(graph_of(add_to, x, x), x, x)
    site = ops.call_with_info(graph_of(lambda a, b: a + b, x, x), x, x)
    with pytest.raises(ProgramError, match="by reference"):
        site.set_parent_input_modified(x)


def test_site_info(ir):
    graph = graph_of(lambda a, b: (ops.rename(a + b, "sum"), a), PAIR, PAIR)
    x = rs.variable(X)
    site = ops.call_with_info(graph, x, x)
    assert site.called_graph is graph
    assert site.inputs == (x, x)
    assert [t.name for t in site.outputs] == [t.name for t in graph.outputs]
    assert (site.parent_input(1), site.parent_output(1)) == (x, site.outputs[1])
    assert [site.graph_to_parent(t) for t in graph.outputs] == [site.outputs[0], x]
    assert site.parent_to_graph(x) is graph.inputs[0]
    assert site.graph_to_parent_input_index(1) == site.parent_to_graph_input_index(1) == 1
    assert site.graph_to_parent_output_index(1) == site.parent_to_graph_output_index(1) == 1
    for index in (-1, 2):
        with pytest.raises(IndexError):
            site.parent_input(index)
        with pytest.raises(IndexError):
            site.parent_output(index)
    with pytest.raises(ValueError, match="not an input or output"):
        site.graph_to_parent(x)
    with pytest.raises(ValueError, match="not an input"):
        site.parent_to_graph(site.outputs[0])


def test_placements_cross_the_boundary(ir):
    with rs.ipu(1):
        graph = graph_of(lambda a, b: (-a, b), PAIR, PAIR)
    with rs.ipu(2), rs.io_tiles():
        placed = -rs.variable(X)
    unplaced = rs.variable(X)
    negated, passed = ops.call(graph, unplaced, placed)
    assert (unplaced.ipu, negated.ipu) == (1, 1)
    assert (graph.inputs[1].ipu, graph.inputs[1].tile_set) == (2, "io")
    assert (passed.ipu, passed.tile_set) == (2, "io")
