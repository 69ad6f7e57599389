"""Gradients through `repeat`, against finite differences and unrolled loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim.transforms import autodiff
from tests.harness import check_gradients, evaluate, gradients, store
from tests.transforms.test_gradients import A, B, called, graph_of, wave

pytestmark = pytest.mark.filterwarnings("error")


def looped(fn, count, *ts):
    return ops.repeat(rs.gir().create_graph(fn, *ts), count, ts)


def recurrence(a, b):
    return looped(wave, 3, a, b)[0] + a


def no_iterations(a, b):
    return looped(wave, 0, a, b)[0] * a


def one_iteration(a, b):
    return looped(wave, 1, a, b)[0]


def swapping(a, b):
    return looped(lambda x, y: (y, wave(x, y)), 3, a, b)[0]


def delayed(a, b):
    """`b` takes three iterations to reach the result."""
    one = rs.constant(np.ones(2), rs.float64)
    return looped(lambda p, q, r, s: (p * q, r * r, s), 4, a, one, one, b)[0]


def one_output_twice(a, b):
    p, q = looped(lambda x, y: [wave(x, y)] * 2, 2, a, b)
    return p * q * q


def carried_but_unread(a, b):
    return looped(lambda x, y: y * y, 2, a, b)[0] + a


def same_argument_twice(a, b):
    return looped(wave, 2, a, a)[0] * b


def loop_in_a_loop(a, b):
    return looped(lambda x, y: looped(wave, 2, x * y, y), 2, a, b)[0]


def loop_in_a_call_in_a_loop(a, b):
    return looped(lambda x, y: called(lambda p, q: looped(wave, 2, p, q), x, y), 2, a, b)[0]


def branches_in_a_loop(a, b):
    def body(x, flag, y):
        (z,) = ops.conditional(flag, graph_of(wave, x), graph_of(lambda p: p * p, x), [x, y], [x])
        return z, ~flag

    return looped(body, 3, a, rs.constant(True), b)[0]


def loop_in_a_branch(a, b):
    branch = graph_of(lambda x, y: looped(wave, 2, x, y), a)
    return ops.conditional(rs.constant(False), branch, branch, [a, b], [b, a])[0]


def counter_and_sum_in_place(a, b):
    def body(total, i, x, y):
        alias = ops.add_(total, ops.dynamic_slice(x, i, [0], [1], False) * y)
        ops.scaled_add_(alias, total * y, a=0.5)
        y += x
        i += 1
        return total * y, i

    return looped(body, 2, a, rs.constant(0), a, b)[0]


def constant_written_in_place(a, b):
    def body(x, y):
        c = rs.constant([2.0, 3.0], rs.float64)
        return ops.add_(c, x * y) * c * x

    return looped(body, 2, a, b)[0]


def body_already_differentiated(a, b):
    graph = graph_of(wave, a)
    (y,) = ops.repeat(graph, 2, a, b)
    autodiff(graph)
    return y


def second_derivative(a, b):
    graph = graph_of(lambda x, y: looped(wave, 2, x, y), a)
    info = autodiff(graph)
    da, db = ops.call(info.graph, b, inputs_dict=info.inputs_dict(ops.call_with_info(graph, a, b)))
    return da * db


@pytest.mark.parametrize(
    "fn",
    [
        recurrence,
        no_iterations,
        one_iteration,
        swapping,
        delayed,
        one_output_twice,
        carried_but_unread,
        same_argument_twice,
        loop_in_a_loop,
        loop_in_a_call_in_a_loop,
        branches_in_a_loop,
        loop_in_a_branch,
        counter_and_sum_in_place,
        constant_written_in_place,
        body_already_differentiated,
        second_derivative,
    ],
)
def test_loops(fn):
    check_gradients(fn, A, B)


def test_a_linear_loop_beside_a_direct_path():
    (found,) = gradients(lambda x: looped(lambda t: t * 2, 3, x)[0] + x, 3.0, seed=1.0)
    assert found == 9


@pytest.mark.parametrize("all_graphs", [False, True])
@pytest.mark.parametrize("fn", [recurrence, counter_and_sum_in_place, branches_in_a_loop])
def test_the_forward_graph_keeps_its_values(fn, all_graphs):
    def program(a, b):
        graph = graph_of(fn, a)
        autodiff(graph, return_all_grad_graphs=all_graphs and fn is not counter_and_sum_in_place)
        return ops.call(graph, a, b)[0]

    assert_allclose(evaluate(program, A, B), evaluate(fn, A, B))


def test_the_body_and_its_callees_gain_no_outputs():
    with rs.Ir().main_graph:
        x = rs.variable(A)
        callee = graph_of(wave, x)
        body = graph_of(lambda p, q: ops.call(callee, p, q)[0] * p, x)
        autodiff(graph_of(lambda p, q: ops.repeat(body, 2, p, q), x))
    assert len(body.outputs) == len(callee.outputs) == 1


def test_a_body_reads_its_stream_once_and_reduces_over_replicas():
    ir = rs.Ir(2)
    ir.num_host_transfers = 3
    with ir.main_graph:
        stream, w = rs.h2d_stream((), rs.float32), rs.variable(2.0)

        def body(total, w):
            x = ops.host_load(stream)
            return total + ops.collectives.replicated_all_reduce(w * w * x)

        graph = ir.create_graph(lambda w: looped(body, 3, rs.constant(0.0), w), w)
        info, site = autodiff(graph), ops.call_with_info(graph, w)
        out = store(ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))[0])
    data = np.arange(6, dtype=np.float32).reshape(3, 2)
    with rs.Session(ir) as session:
        # Both replicas' losses hold each replica's term.
        assert_allclose(session.run({stream: data})[out][0], 2 * 2 * 2.0 * data.sum(axis=0))


def test_only_what_changes_is_stashed():
    with rs.Ir().main_graph:
        x, w = rs.variable(np.ones((1, 8), np.float32)), rs.variable(np.eye(8, dtype=np.float32))
        graph = rs.gir().create_graph(lambda x, w: looped(lambda h, w: h @ w, 5, x, w), x, w)
        autodiff(graph)
    assert [t.shape for t in graph.outputs] == [(1, 8), (5, 1, 8)]


def test_a_loop_that_no_required_gradient_passes_is_left_alone():
    with rs.Ir().main_graph:
        graph = graph_of(lambda x, w: looped(wave, 3, x, x)[0] * w, rs.variable(A))
        nodes = list(graph._nodes)
        autodiff(graph, grads_required=graph.inputs[1:])
    assert graph._nodes == nodes


def test_stashes_are_filled_in_place():
    ir = rs.Ir()
    with ir.main_graph:
        x = rs.variable(A)
        graph = graph_of(lambda a, b: looped(wave, 100, a, b), x)
        info, site = autodiff(graph), ops.call_with_info(graph, x, x)
        store(ops.call(info.graph, x, inputs_dict=info.inputs_dict(site))[1])
    loops = [step for step in compile_ir(ir, rs.Options()).program.run if step.blocks]
    inner = [step for loop in loops for step in loop.blocks[0]]
    large = [step for step in inner if step.outputs[0].spec.nelms > x.nelms]
    assert large and all(step.outputs[0] == step.inputs[0] for step in large)


@pytest.mark.parametrize("all_graphs", [False, True])
def test_a_graph_with_a_loop_is_differentiated_twice(all_graphs):
    def program(a, b):
        graph = graph_of(recurrence, a)
        found = [
            autodiff(graph, graph.outputs[:1], [t], return_all_grad_graphs=all_graphs)
            for t in graph.inputs
        ]
        infos = [each[graph] for each in found] if all_graphs else found
        site = ops.call_with_info(graph, a, b)
        return [ops.call(i.graph, b, inputs_dict=i.inputs_dict(site))[0] for i in infos]

    assert_allclose(evaluate(program, A, B), gradients(recurrence, A, B, seed=B))
