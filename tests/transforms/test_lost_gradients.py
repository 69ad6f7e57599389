"""No gradient vanishes in silence: an op gives the true one, or autodiff names it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError
from replicasim.ops import collectives, var_updates
from replicasim.transforms import autodiff
from tests.harness import check_gradients, gradients
from tests.transforms.test_gradients import A, B, called, graph_of
from tests.transforms.test_loops import looped

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: ops.scaled_add(a, b),
        lambda a, b: ops.scaled_add(a, b * a, a=0.3, b=-2),
        lambda a, b: ops.scaled_add(a, b, a=0),
        lambda a, b: ops.scaled_add(a, b, a=b[0], b=a[:1]),
        lambda a, b: ops.scaled_add(a, b, a=2, b=ops.sum(a * b)),
        lambda a, b: ops.ipu_copy(ops.ipu_copy(a * b, 1), 0) * a,
        lambda a, b: ops.io_tile_copy(ops.io_tile_copy(a * b)) * a,
        lambda a, b: (a * 7) % b,
        lambda a, b: ops.increment_mod(a * b, 3, 2) * a,
    ],
)
def test_true_gradients(fn):
    check_gradients(fn, A, B)


def test_the_gradient_of_lamb_square():
    (found,) = gradients(ops.lamb_square, np.float16([1, -3]), seed=np.float32(0.5))
    assert (found.dtype, found.tolist()) == (np.float16, [1, -3])


def test_scaled_add_takes_a_factor_that_float16_cannot_hold():
    x, y = np.float16([1]), np.float32([1])
    found = gradients(lambda x, y: ops.scaled_add(x, y, 2.0**17, 2.0**-26), x, y, seed=x / 1024)
    assert [(g.dtype, g.item()) for g in found] == [(np.float16, 128), (np.float32, 2.0**-36)]


def test_a_gradient_is_copied_back_to_its_ipu():
    with rs.Ir().main_graph:
        info = autodiff(graph_of(lambda x: ops.ipu_copy(x, 3, source=2), rs.variable(A)))
    assert info.graph.outputs[0].ipu == 2


def largest(x):
    return collectives.replicated_all_reduce(x, "max")


def offloaded(x, stored=0, loaded=0):
    buffer = rs.remote_buffer(x.shape, x.dtype, entries=2)
    ops.remote_store(buffer, stored, x)
    return ops.remote_load(buffer, loaded)


def offloaded_by_calls(x):
    buffer = rs.remote_buffer(x.shape, x.dtype)
    called(lambda t: ops.remote_store(buffer, 0, t), x)
    return ops.call(rs.gir().create_graph(lambda: ops.remote_load(buffer, 0)))[0]


def loaded_then_stored(x):
    buffer = rs.remote_buffer(x.shape, x.dtype)
    old = ops.remote_load(buffer, 0)
    ops.remote_store(buffer, 0, x)
    return old


def written_through_a_view(x):
    ops.add_(x.flatten_(), x * x)
    return x


def in_a_branch(x):
    branches = graph_of(lambda t: t, x), graph_of(largest, x)
    return ops.conditional(rs.constant(True), *branches, [x], [x])[0]


def region(x):
    image = rs.constant(np.ones((1, 1, 4, 4)), rs.float32)
    rois = ops.concat([x, x]).reshape((1, 4))
    return ops.sum(ops.roi_align(image, rois, rs.constant([0]), (1, 1), 1.0, 1))


opaque = ops.custom_op(np.square, name="opaque")
one_sided = ops.custom_op(np.add, name="one_sided", grad=lambda g, y, a, b: (g, None))

LOST = [
    (largest, "replicated_all_reduce"),
    (lambda x: collectives.replicated_reduce_scatter(x, "mul"), "replicated_reduce_scatter"),
    (lambda x: collectives.all_reduce([x], [0], "max")[0], "all_reduce"),
    (lambda x: var_updates.adam_updater(x, x), "adam_updater"),
    (lambda x: ops.nll_loss_with_softmax_grad(x, rs.constant(0))[0], "nll_loss_with_softmax_grad"),
    (region, "roi_align"),
    (lambda x: one_sided(x, x), "one_sided"),
    (offloaded, "remote_load"),
    (lambda x: offloaded(x, stored=rs.constant(0)), "remote_load"),
    (lambda x: offloaded(x, loaded=rs.constant(0)), "remote_load"),
    (offloaded_by_calls, "remote_load"),
    (lambda x: called(lambda t: called(largest, t), x)[0], "replicated_all_reduce"),
    (in_a_branch, "replicated_all_reduce"),
    (lambda x: looped(lambda t: t + largest(t), 2, x)[0], "replicated_all_reduce"),
    (lambda x: looped(written_through_a_view, 2, x)[0], "(?s:repeat.*modifying op: add)"),
    (lambda x: looped(lambda t: opaque(t), 2, x)[0], "(?s:repeat.*opaque)"),
]


def differentiated(fn):
    with rs.Ir().main_graph:
        return autodiff(graph_of(lambda x: fn(x), rs.variable(A)))


@pytest.mark.parametrize(("fn", "name"), LOST)
def test_a_lost_gradient_is_named(fn, name):
    named = rf"test_\w+.py:\d+: no gradient passes through {name}"
    with pytest.warns(UserWarning, match=named) as caught:
        differentiated(lambda x: fn(x) + x)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("fn", [largest, offloaded])
def test_the_error_for_a_gradient_with_no_other_path_names_the_op(fn):
    with pytest.raises(ProgramError, match=r"(?s)Unable to provide.*no gradient passes through re"):
        differentiated(fn)


@pytest.mark.parametrize("fn", [fn for fn, _ in LOST])
def test_a_gradient_that_nobody_wants_is_not_missed(fn):
    differentiated(lambda x: fn(x.detach()) + x)
    differentiated(lambda x: fn(x).detach_() + x)
    differentiated(lambda x: called(lambda a, b: fn(a) + b, x.detach(), x))
    differentiated(lambda x: called(lambda a: (fn(a), a), x)[1])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ops.cast(ops.greater(largest(x), x), x.dtype),
        lambda x: ops.cast(ops.cast(x, rs.int32), x.dtype),
        lambda x: ops.gather(x, ops.argmax(x)),
        lambda x: ops.floor(largest(x)),
        lambda x: offloaded(x, loaded=1),
        loaded_then_stored,
        lambda x: ops.host_store(rs.d2h_stream(x.shape, x.dtype), x) or x,
    ],
)
def test_a_gradient_that_is_truly_zero_is_not_missed(fn):
    differentiated(lambda x: fn(x) + x)


@pytest.mark.parametrize("fn", [ops.relu, lambda x: ops.clip(x, 0, 1)])
def test_a_second_derivative_that_is_zero_is_not_missed(fn):
    def slope(x):
        graph = graph_of(lambda t: fn(t), x)
        info = autodiff(graph)
        return ops.call(info.graph, x, inputs_dict=info.inputs_dict(ops.call_with_info(graph, x)))

    assert_allclose(gradients(slope, A, seed=np.ones(2))[0], [1, 0])


def test_a_given_gradient_graph_that_leaves_a_path_out():
    with rs.Ir().main_graph:
        x = rs.variable(A)
        callee = graph_of(lambda a, b: (a * b, a + a), x)
        given = {callee: autodiff(callee, callee.outputs[:1], callee.inputs[:1])}

        def caller(fn):
            autodiff(graph_of(fn, x), called_graphs_grad_info=given)

        caller(lambda t: ops.call(callee, t, t.detach())[0])
        with pytest.warns(UserWarning, match=r"called_graphs_grad_info gives none for '.*/b'"):
            caller(lambda t: ops.call(callee, t, t)[0])
        with pytest.warns(UserWarning, match="called_graphs_grad_info takes none"):
            caller(lambda t: ops.call(callee, t, t)[1] + t)


def test_one_iterations_gradient_does_not_pass_for_the_loops():
    with rs.Ir().main_graph:
        x = rs.variable(A)
        body = graph_of(lambda t: t * t, x)
        with pytest.warns(UserWarning, match="one iteration of a repeat of 3"):
            autodiff(body).inputs_dict(ops.repeat_with_info(body, 3, x))
