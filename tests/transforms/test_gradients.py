"""Gradients through calls and conditionals, against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replicasim as rs
from replicasim import ops
from replicasim.transforms import autodiff
from tests.harness import check_gradients, evaluate, gradients

A, B = np.array([0.5, -0.7]), np.array([0.3, 1.2])


def graph_of(fn, like):
    return rs.gir().create_graph(fn, *[like] * fn.__code__.co_argcount)


def called(fn, *ts):
    return ops.call(graph_of(fn, ts[0]), ts)


def wave(x, y):
    return ops.sin(x * y * 2) * x


def nested(a, b):
    return called(lambda x, y: called(wave, called(wave, x, y)[0], x), a, b)[0]


def called_twice(a, b):
    graph = graph_of(wave, a)
    return ops.call(graph, ops.call(graph, a, b), a)[0]


def same_argument_twice(a, b):
    return called(wave, a, a)[0] * b


def some_outputs_unused(a, b):
    return called(lambda x, y: (ops.exp(x * y), wave(x, y), y * y), a, b)[1]


def outputs_repeat_and_pass_through(a, b):
    p, q, r = called(lambda x, y: [wave(x, y)] * 2 + [y], a, b)
    return p * q + r * a


def output_feeds_another(a, b):
    p, q = called(lambda x, y: (product := x * y, ops.exp(product)), a, b)
    return p * q


def callee_already_differentiated(a, b):
    graph = graph_of(wave, a)
    y = ops.call(graph, a, b)[0]
    autodiff(graph)
    return y


def unused_result_of_an_op(a, b):
    return ops.split(a * b, 2)[1]


def views(a, b):
    return (a.reshape_((1, 2)).T_ * b).flatten_()


def gradient_of_a_gradient(a, b):
    graph = graph_of(wave, a)
    info = autodiff(graph)
    da, db = ops.call(info.graph, b, inputs_dict=info.inputs_dict(ops.call_with_info(graph, a, b)))
    return da * db


@pytest.mark.parametrize(
    "fn",
    [
        nested,
        called_twice,
        same_argument_twice,
        some_outputs_unused,
        outputs_repeat_and_pass_through,
        output_feeds_another,
        callee_already_differentiated,
        unused_result_of_an_op,
        views,
        gradient_of_a_gradient,
    ],
)
def test_calls(fn):
    check_gradients(fn, A, B)


def different_branches(cond, a, b):
    first = graph_of(lambda x, y: (nested(x, y), ops.exp(x)), a)
    second = graph_of(lambda x: (x * x * 3 * x, x), a)
    p, q = ops.conditional(cond, first, second, [a, b], [b])
    return p * q


def one_graph_for_both(cond, a, b):
    graph = graph_of(wave, a)
    return ops.conditional(cond, graph, graph, [a, b], [b, a])[0]


def branch_that_is_also_called(cond, a, b):
    graph, constant = graph_of(wave, a), graph_of(lambda: rs.constant(A, rs.float64), a)
    return ops.call(graph, ops.conditional(cond, graph, constant, [a, b]), b)[0]


def branch_in_a_branch(cond, a, b):
    inner = rs.gir().create_graph(lambda c, x, y: x * one_graph_for_both(~c, x, y), cond, a, b)
    return ops.conditional(cond, inner, inner, [cond, a, b], [cond, b, a * b])[0]


@pytest.mark.parametrize("cond", [True, False])
@pytest.mark.parametrize(
    "fn", [different_branches, one_graph_for_both, branch_that_is_also_called, branch_in_a_branch]
)
def test_conditionals(fn, cond):
    check_gradients(fn, np.array(cond), A, B, wrt=[1, 2])


def test_each_replica_differentiates_only_its_own_branch():
    def root_or_negation(cond, x):
        root, negation = graph_of(lambda x: ops.sqrt(x), x), graph_of(lambda x: -x, x)
        return ops.conditional(cond, root, negation, [x], [x])

    (found,) = gradients(
        root_or_negation, [True, False], [4.0, -4.0], seed=[1.0, 1.0], wrt=[1], replicas=2
    )
    assert_array_equal(found, [0.25, -1])


def test_a_loop_written_before_autodiff_keeps_its_meaning():
    def program(a, b):
        graph = graph_of(lambda x, y: x * y * y, a)
        results = ops.repeat(graph, 2, a, b)
        autodiff(graph)
        return results

    assert_allclose(evaluate(program, A, B), [A * B**4])
