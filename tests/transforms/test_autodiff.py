"""The form of gradient graphs, what they do to forward graphs, and the faults."""

import re
import sys

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._ir.nesting import DEEPEST
from replicasim.errors import ProgramError
from replicasim.transforms import (
    ExpectedConnection,
    ExpectedConnectionType,
    GradGraphInfo,
    autodiff,
)
from tests.harness import evaluate

SCALAR = rs.TensorSpec((), rs.float32)
TWO, THREE = np.float32(2), np.float32(3)
FWD, GRAD = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad


@pytest.fixture
def ir():
    with rs.Ir().main_graph as main:
        yield main.ir


def graph_of(fn):
    return rs.gir().create_graph(fn, *[SCALAR] * fn.__code__.co_argcount)


def names(tensors):
    return [t.name for t in tensors]


def scaled_product(x, w):
    return ops.rename(ops.rename(x * w, "product") * rs.constant(5.0, name="five") * x, "y")


def test_inputs_are_gradients_then_sorted_forward_tensors():
    ir = rs.Ir()
    graph = ir.create_graph(lambda x, w: (ops.rename(x * w, "y"), x), SCALAR, SCALAR)
    (x, w), (y, _) = graph.inputs, graph.outputs
    with rs.name_scope("scope"):
        info = autodiff(graph, [y], [w, x])
    assert (info.forward_graph, info.graph.name) == (graph, f"{graph.name}_bwd")
    assert names(info.graph.inputs) == ["Gradient___y", "w", "x"]
    assert names(info.graph.outputs) == ["Gradient___w", "Gradient___x"]
    assert (info.inputs, info.outputs) == ((y, w, x), (w, x))
    assert [c.connection_type for c in info.expected_inputs] == [GRAD, FWD, FWD]
    assert [c.connection_type for c in info.expected_outputs] == [GRAD, GRAD]
    assert info.expected_inputs.index(info.expected_inputs[2]) == 2
    assert re.fullmatch(
        r"GradGraphInfo\[graph=.*expected_inputs=.*expected_outputs=.*]", repr(info)
    )
    assert autodiff(graph).graph.name.startswith(f"{graph.name}_bwd_")


def test_equal_gradients_each_get_their_name(ir):
    info = autodiff(graph_of(lambda a, b: a + b))
    assert names(info.graph.outputs) == ["Gradient___a", "Gradient___b"]
    assert all(info.graph.get_tensor(t.id) is t for t in info.graph.tensors)


def test_only_what_is_needed_is_kept_but_for_provided_gradients(ir):
    graph = graph_of(lambda x, w: (x * w, ops.exp(w)))
    x, w = graph.inputs
    info = autodiff(graph, grads_required=[x])
    assert info.inputs == (*graph.outputs, w)
    assert [node.op.name for node in info.graph._nodes] == ["mul"]
    assert len(info.graph.tensors) == 4


def test_the_forward_graph_and_its_calls_gain_outputs(ir):
    graph = graph_of(scaled_product)
    (y,) = graph.outputs
    site, loop = ops.call_with_info(graph, 2, 3), ops.repeat_with_info(graph, 2, 2, 3)
    info = autodiff(graph)
    saved = [t for t in info.inputs[1:] if t not in graph.inputs]
    assert "five" in names(saved)
    assert graph.outputs == (y, *saved)
    assert len(site.outputs) == len(ops.call(graph, 2, 3)) == len(graph.outputs)
    assert len(loop.outputs) == 1
    with pytest.raises(ValueError, match="a graph that holds the repeat"):
        info.inputs_dict(loop)
    again = autodiff(graph)
    assert [c.fwd_tensor for c in again.expected_inputs if c.connection_type is GRAD] == [y, *saved]


def test_mappings_between_call_sites():
    def program(a, b):
        graph = graph_of(scaled_product)
        forward = ops.call_with_info(graph, a, b)
        product = next(t for t in graph.tensors if t.name == "product")
        info = autodiff(graph, grads_required=[*graph.inputs, product])
        backward = ops.call_with_info(info.graph, 1, inputs_dict=info.inputs_dict(forward))
        own = info.fwd_graph_ins_to_grad_parent_outs(backward)
        assert list(own.items()) == list(zip(info.outputs, backward.outputs, strict=True))
        parents = info.fwd_parent_ins_to_grad_parent_outs(forward, backward)
        with pytest.raises(TypeError, match="call site of"):
            info.inputs_dict(backward)
        with pytest.raises(TypeError, match="call site of"):
            info.fwd_graph_ins_to_grad_parent_outs(forward)
        return parents[a], parents[b], own[product]

    assert evaluate(program, TWO, THREE) == [60, 20, 10]


def test_a_tensor_provided_twice_takes_both_gradients():
    def program(x):
        graph = graph_of(lambda x: x * x)
        info = autodiff(graph, graph.outputs * 2)
        saved = info.inputs_dict(ops.call_with_info(graph, x))
        return ops.call(info.graph, 1, 10, inputs_dict=saved)

    assert evaluate(program, THREE) == [66]


def test_integers_have_gradients():
    def program(x):
        graph = rs.gir().create_graph(lambda x: x * x, x)
        info = autodiff(graph)
        return ops.call(info.graph, 1, inputs_dict=info.inputs_dict(ops.call_with_info(graph, x)))

    (gradient,) = evaluate(program, np.int32(3))
    assert (gradient, gradient.dtype) == (6, np.int32)


def test_gradients_keep_meta_shapes(ir):
    shard, plain = rs.TensorSpec((2,), rs.float32, (4,)), rs.TensorSpec((2,), rs.float32)
    graph = ir.create_graph(lambda a, b: (a * b, a.reshape((1, 2))), shard, plain)
    info = autodiff(graph)
    assert [t.spec for t in info.graph.outputs] == [shard, plain]
    assert [t.spec for t in info.graph.inputs] == [t.spec for t in info.inputs]


def test_gradient_ops_take_the_forward_ops_ipu_and_line(ir):
    with rs.ipu(3):
        graph = graph_of(lambda x: x * x)
    info = autodiff(graph)
    assert info.graph.outputs[0].ipu == 3
    assert {node.placement.ipu for node in info.graph._nodes} == {3}
    assert {n.source for n in info.graph._nodes if n.op.name == "mul"} == {graph._nodes[0].source}


def modifying(x):
    y = x * x
    y += 1
    return y


def by_reference(x: rs.TensorByRef):
    return x * x


@pytest.mark.parametrize(
    "fn",
    [
        modifying,
        lambda x: ops.call(graph_of(modifying), x),
        lambda x: ops.call(graph_of(by_reference), x),
    ],
)
def test_modifying_ops_are_refused(ir, fn):
    with pytest.raises(ProgramError, match=r"test_autodiff.py:\d+.*contains a modifying op"):
        autodiff(graph_of(fn))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: x * x * x,
        lambda x, w: x * w.detach(),
        lambda x, w: x * ops.collectives.replicated_all_reduce(w, "max"),
        lambda x, w: ops.repeat(graph_of(lambda a, b: a * a * b.detach()), 2, x, w),
        lambda x, w: ops.call(graph_of(lambda a, b: a * b.detach()), x, w),
    ],
)
def test_a_gradient_that_does_not_exist_is_refused_and_changes_nothing(ir, fn):
    graph = graph_of(fn)
    outputs = graph.outputs
    with pytest.raises(ProgramError, match=r"Unable to provide required gradient for '.*/w'"):
        autodiff(graph)
    assert graph.outputs == outputs
    assert autodiff(graph, grads_required=graph.inputs[:1]).graph.name == f"{graph.name}_bwd"


def test_faults_in_the_arguments(ir):
    graph, foreign = graph_of(lambda x: x * x), rs.variable(1.0)
    with pytest.raises(ProgramError, match="needs a tensor in grads_required"):
        autodiff(graph, grads_required=[])
    for name in ("grads_provided", "grads_required"):
        with pytest.raises(ProgramError, match=f"{name} holds .* not in the graph"):
            autodiff(graph, **{name: [foreign]})
    with pytest.warns(UserWarning, match="not an output"):
        autodiff(graph, graph.inputs)
    for kind in (GradGraphInfo, ExpectedConnection):
        with pytest.raises(TypeError, match="cannot be constructed"):
            kind()


def test_each_callee_is_differentiated_once(ir):
    inner = graph_of(lambda a, unused: (a * a, rs.constant(1.0)))
    middle = graph_of(lambda x: ops.call(inner, ops.call(inner, x, x)))
    outer = graph_of(lambda x: ops.call(inner, x, ops.call(middle, x)[0])[0])
    infos = autodiff(outer, return_all_grad_graphs=True)
    assert list(infos) == [inner, middle, outer]
    assert infos[middle].graph.called_graphs == (infos[inner].graph,)
    assert infos[inner].inputs == (inner.outputs[0], inner.inputs[0])
    assert infos[inner].outputs == (inner.inputs[0],)


def test_a_ready_gradient_graph_is_used_unchecked():
    def program(x):
        inner = graph_of(lambda x: x * x)
        ready = autodiff(inner)
        with inner:
            ops.add_(ops.identity(inner.inputs[0]), inner.inputs[0])
        outer = graph_of(lambda x: ops.call(inner, x * x))
        infos = autodiff(outer, None, None, {inner: ready}, True)
        assert infos[inner] is ready
        saved = infos[outer].inputs_dict(ops.call_with_info(outer, x))
        return ops.call(infos[outer].graph, 1, inputs_dict=saved)

    assert evaluate(program, TWO) == [32]


def test_a_branch_is_left_alone_and_recomputed(capfd):
    def program(a, b):
        graph = graph_of(lambda x, w: scaled_product(ops.print_tensor(x, "seen"), w))
        site = ops.conditional_with_info(rs.constant(True), graph, graph, [a, b], [a, b])
        info = autodiff(graph)
        assert len(graph.outputs) == 1
        return ops.call(info.graph, 1, inputs_dict=info.inputs_dict(site))

    assert evaluate(program, TWO, THREE) == [60, 20]
    printed = capfd.readouterr()
    assert (printed.out + printed.err).count("seen") == 1


def test_a_branch_cannot_recompute_a_transfer(ir):
    stream = rs.h2d_stream((), rs.float32)
    branch = graph_of(lambda x: x * ops.host_load(stream))
    ops.conditional(rs.constant(True), branch, branch, [1], [1])
    with pytest.raises(ProgramError, match="run this host_load again"):
        autodiff(branch)


def test_long_chains_and_deep_calls_do_not_recurse(ir):
    def chain(x):
        for _ in range(sys.getrecursionlimit()):
            x = -x
        return x

    graph = graph_of(chain)
    for _ in range(DEEPEST):
        graph = ir.create_graph(lambda x, callee: ops.call(callee, x), SCALAR, graph)
    assert len(autodiff(graph, return_all_grad_graphs=True)) == DEEPEST + 1
