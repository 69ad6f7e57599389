import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replicasim as rs
from replicasim import ops
from tests.harness import evaluate

ONE = np.float32(1)


def looped(body, count):
    """A program that gives the loop's results, and then its arguments as the loop leaves them."""
    return lambda *ts: [*ops.repeat(rs.gir().create_graph(body, *ts), count, *ts), *ts]


@pytest.mark.parametrize(("count", "expected"), [(0, [1, 2]), (1, [2, 3]), (5, [13, 21])])
def test_outputs_replace_inputs_at_once(count, expected):
    assert evaluate(looped(lambda a, b: (b, a + b), count), ONE, 2 * ONE) == [*expected, 1, 2]


def test_an_input_that_is_not_carried_starts_afresh_unless_by_reference():
    def body(total, fresh, kept: rs.TensorByRef):
        fresh += 1
        kept += 10
        return total + fresh + kept

    assert evaluate(looped(body, 3), ONE, ONE, ONE) == [1 + 3 * 2 + 11 + 21 + 31, 1, 1, 31]


def test_a_carried_input_by_reference_is_left_as_the_last_iteration_left_it():
    def body(x: rs.TensorByRef):
        x += 1
        return x * 2

    assert evaluate(looped(body, 2), ONE) == [10, 5]


def test_carrying_is_by_position_and_one_tensor_may_feed_two_inputs():
    def program(x):
        graph = rs.gir().create_graph(lambda a, b: a * b, x, x)
        site = ops.repeat_with_info(graph, 3, inputs_dict=dict.fromkeys(graph.inputs[::-1], x))
        assert site.called_graph is graph
        assert site.inputs == (x, x)
        return site.graph_to_parent(graph.outputs[0])

    assert evaluate(program, 2 * ONE) == 16


def test_a_graph_without_inputs_or_outputs():
    ir = rs.Ir()
    ir.num_host_transfers = 3
    with ir.main_graph:
        source, sink = rs.h2d_stream((), rs.int32), rs.d2h_stream((), rs.int32)
        graph = ir.create_graph(lambda: ops.host_store(sink, -ops.host_load(source)))
        assert ops.repeat(graph, 3) == ()
    with rs.Session(ir) as session:
        assert_array_equal(session.run({source: [1, 2, 3]})[sink], [-1, -2, -3])


@pytest.mark.parametrize(
    ("body", "count", "arguments", "phrase"),
    [
        (lambda x: x, -1, 1, "^Repeat count must be >= 0"),
        (lambda x: (x, x), 2, 1, "^To repeat the subgraph"),
        (lambda x: x.reshape((1,)), 2, 1, "output 0 must match"),
        (lambda x: ops.cast(x, rs.int32), 2, 1, "output 0 must match"),
        (lambda x: x, 2, 0, "^Not enough inputs"),
        (lambda x: x, 2, 2, "^Too many inputs"),
    ],
)
def test_faults(body, count, arguments, phrase):
    with rs.Ir().main_graph as main:
        x = rs.variable(ONE)
        with pytest.raises(ValueError, match=phrase):
            ops.repeat(main.ir.create_graph(body, x), count, [x] * arguments)
