import warnings

import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import Module
from tests.addons.modules import SPEC, B, Dense, W, X, close, dense, dense_gradients, names
from tests.harness import evaluate


class Odd(Module):
    """`x @ w + b`, whose gradients are `factor` times the true ones, so that their use shows."""

    def build(self, x, factor=3):
        w, b = self.add_variable_input("p.w", lambda: W), self.add_variable_input("b", lambda: B)
        y = x @ w + b
        self.aux.update(x=x, factor=factor, unread=y, w=w)
        return y

    def build_grad(self, dy):
        assert "x" in self.aux and "b" not in self.var_grad
        dy = dy * self.aux["factor"]
        dx = dy @ self.aux["w"].T
        assert self.aux["x"] is self.aux["x"]
        self.var_grad["b"] = ops.sum(dy, 0)
        self.var_grad["p.w"] = self.aux["x"].T @ dy
        return dx


def gradients(made, differentiate=lambda graph: graph.autodiff()):
    def build(x):
        factories, graph = made.create_graph(x)
        # Called first, so that the call site has to gain outputs.
        site = graph.bind(factories.init()).call_with_info(x)
        gradient = differentiate(graph)
        return gradient.call(x, args=gradient.grad_graph_info.inputs_dict(site))

    return evaluate(build, X)


def assert_odd(found, factor):
    for ours, expected in zip(found, [X @ W.T, X.T @ X, X.sum(0)], strict=True):
        close(ours, factor * expected)


def test_the_method_chooses_the_gradient():
    assert Odd().implements_grad_graph and not Dense().implements_grad_graph
    assert_odd(gradients(Odd()), 3)
    assert_odd(gradients(Odd(), lambda graph: graph.copy().autodiff(method="build_grad")), 3)
    assert_odd(gradients(Odd(), lambda graph: graph.autodiff(method="autodiff")), 1)
    assert_odd(gradients(Odd(), addons.autodiff), 1)
    assert_odd(gradients(Odd(), lambda graph: addons.recompute_graph(graph.autodiff())), 3)


def test_the_order_of_inputs_and_outputs(ir):
    odd = Odd()
    _, graph = odd.create_graph(SPEC)
    (x, w, b), (y,) = graph.graph.inputs, graph.graph.outputs
    gradient = odd.create_grad_graph(graph, grads_required=[b, x])
    info = gradient.grad_graph_info
    assert graph.graph.outputs == (y, x, y, w)
    assert (info.inputs, info.outputs) == ((y, w, x), (x, b))
    assert [c.connection_type.name for c in info.expected_inputs] == ["FwdGrad", "Fwd", "Fwd"]
    assert names(gradient.graph.inputs) == ["dy", "w", "x"]
    assert [t.shape for t in gradient.graph.outputs] == [(2, 3), (3,)]
    odd.create_grad_graph(graph)
    assert graph.graph.outputs == (y, x, y, w)


def test_each_forward_graph_keeps_its_own_aux():
    odd = Odd()

    def after_another_build(graph):
        odd.create_graph(SPEC, factor=5)
        return graph.autodiff()

    assert_odd(gradients(odd, after_another_build), 3)


def test_aux_and_var_grad_are_closed_elsewhere(ir):
    class Prying(Odd):
        def build(self, x):
            y = super().build(x)
            assert "x" in self.aux
            # Debuggers and tracebacks print these, which is no use of them.
            assert repr(self.aux) and repr(self.var_grad)
            for use in (
                lambda: self.aux["x"],
                lambda: self.var_grad["b"],
                lambda: 1 in self.var_grad,
            ):
                with pytest.raises(RuntimeError, match="only inside build_grad"):
                    use()
            with pytest.raises(RuntimeError, match="only inside build_grad"):
                self.var_grad["b"] = x
            return y

    Prying().create_graph(SPEC)
    with pytest.raises(NotImplementedError):
        Dense().create_grad_graph(Dense().create_graph(SPEC)[1])
    with pytest.raises(ValueError):
        Odd(cache=True)


def setting(path, value):
    return lambda self, dy: self.var_grad.__setitem__(path, value(dy))


@pytest.mark.parametrize(
    ("build_grad", "error", "words"),
    [
        (lambda self, *dys: None, TypeError, "plain parameter"),
        (lambda self, dy, **more: None, TypeError, "plain parameter"),
        (lambda self, dy, *, flag=1: None, TypeError, "plain parameter"),
        (lambda self, dy, dz: None, ValueError, "do not fit"),
        (lambda self, dy: dy.T, ValueError, "shape"),
        (lambda self, dy: (dy, dy), RuntimeError, "2 gradients"),
        (lambda self, dy: None, RuntimeError, "0 gradients"),
        (lambda self, dy: dy, RuntimeError, "var_grad"),
        (setting("nothing", lambda dy: 1), TypeError, "Tensor"),
        (setting("nothing", lambda dy: dy), KeyError, "nothing"),
        (setting("b", lambda dy: dy), ValueError, "its gradient"),
        (setting("b", lambda dy: ops.init((3,), dy.dtype, meta_shape=(6,))), ValueError, "shard"),
    ],
)
def test_a_faulty_build_grad_leaves_the_graph_as_it_was(ir, build_grad, error, words):
    _, graph = type("Faulty", (Odd,), {"build_grad": build_grad})().create_graph(SPEC)
    with pytest.raises(error, match=words):
        graph.autodiff()
    assert (len(graph.graph.outputs), len(ir._graphs)) == (1, 2)
    assert len(graph.autodiff(method="autodiff").graph.outputs) == 3


def test_the_lists_must_hold_distinct_outputs_and_inputs(ir):
    _, graph = Odd().create_graph(SPEC)
    x, y = graph.graph.inputs[0], graph.graph.outputs[0]
    for provided, required in ([x], None), ([y, y], None), (None, [y]), (None, [x, x]):
        with pytest.raises(ValueError, match="holds"):
            graph.autodiff(provided, required)


def test_a_direct_call_raises_warns_or_passes(ir):
    x = rs.variable(X)
    with pytest.raises(RuntimeError, match="call_module"):
        ir.create_graph(Odd(), x)
    with pytest.warns(UserWarning, match="call_module"):
        ir.create_graph(Odd(grad_inlining_error="warning"), x)
    with warnings.catch_warnings(action="error"):
        ir.create_graph(Odd(grad_inlining_error="none"), x)


class Caller(Module):
    def __init__(self, callee, *args, **how):
        super().__init__()
        self.call = self.call_module(callee, **how)
        self.arguments = args

    def build(self, x):
        (y,) = self.call(x, *self.arguments)
        return y


class Parent(Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def build(self, x):
        return self.child(x)


def test_records_pass_up_through_children_and_nested_calls():
    made = Parent(Caller(Caller(Odd(), 5)))
    for _ in range(2):
        assert_odd(gradients(made), 5)
    with rs.Ir().main_graph:
        factories, graph = made.create_graph(SPEC)
    assert factories.keys_flat() == ["child.Caller.Odd.p.w", "child.Caller.Odd.b"]
    assert [*graph.called_graphs_grad_info] == [*graph.graph.called_graphs[0].called_graphs]


def test_call_module_differentiates_as_asked():
    assert_odd(gradients(Caller(Odd(), autodiff="autodiff")), 1)
    with pytest.raises(rs.errors.ProgramError, match="no gradient graph is recorded"):
        gradients(Caller(Odd(), autodiff="none"))
    cached = Caller(Dense(cache=True), autodiff="autodiff")
    close(gradients(cached)[0], dense_gradients(X, X)[0])


def test_the_callable_and_its_selections(ir):
    caller = Caller(
        Odd(),
        name="odd",
        grads_provided=lambda graph: graph.graph.outputs,
        grads_required=lambda graph: graph.graph.inputs[:1],
    )
    factories, graph = caller.create_graph(SPEC)
    call = caller.call
    assert factories.odd.to_dict() == call.var_factories.to_dict()
    assert (call.n_outputs_pre_autodiff, len(call.graph.graph.outputs)) == (1, 4)
    assert graph.called_graphs_grad_info[call.graph.graph].outputs == call.graph.graph.inputs[:1]
    assert Caller(Dense()).create_graph(SPEC)[1].called_graphs_grad_info == {}


def test_call_module_takes_keywords():
    class Keywords(Module):
        def build(self, x):
            return self.call_module(Dense())(x=self.call_module(Odd())(factor=2, x=x)[0])

    def build(x):
        factories, graph = Keywords().create_graph(x)
        return graph.bind(factories.init()).call(x)[0]

    close(evaluate(build, X), dense(X @ W + B))


def test_a_record_by_hand_and_one_that_overrides_it():
    class ByHand(Module):
        def build(self, x):
            factories, self.graph = Odd().create_graph(x)
            self.called_graphs_grad_info.add(self.graph, self.graph.autodiff())
            return self.graph.bind(self.add_variable_inputs("odd", factories)).call(x)[0]

    made = ByHand()
    assert_odd(gradients(made, addons.autodiff), 3)

    def overridden(graph):
        plain = addons.autodiff(made.graph, made.graph.graph.outputs[:1])
        return addons.autodiff(graph, called_graphs_grad_info={made.graph.bind(): plain})

    assert_odd(gradients(made, overridden), 1)
