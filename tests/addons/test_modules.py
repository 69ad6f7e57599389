from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import addons
from replicasim.addons import Module, VariableFactory
from tests.addons.modules import SPEC, Dense, X, close, dense, names
from tests.harness import evaluate

ones = partial(np.ones, 3, np.float32)


def module(build, **how):
    return type("Made", (Module,), {"build": build})(**how)


def run(made):
    def build(x):
        factories, graph = made.create_graph(x)
        return graph.bind(factories.init()).call(x)[0]

    return evaluate(build, X)


class Net(Module):
    def __init__(self, cache=None):
        super().__init__(cache)
        self.late_caller = Dense()
        self.fc = Dense()

    @rs.in_sequence()
    def build(self, x):
        scale = self.add_variable_input("scale", ones)
        self.inner = Dense()
        return self.late_caller(self.inner(self.fc(x))) * scale


PATHS = ["late_caller.w", "late_caller.b", "fc.w", "fc.b", "scale", "inner.w", "inner.b"]


def test_children_give_paths_in_order_of_assignment_and_inputs_in_order_of_use(ir):
    net = Net()
    for _ in range(2):
        before = len(ir._graphs)
        factories, graph = net.create_graph(SPEC)
        assert len(ir._graphs) == before + 1 and isinstance(net, rs.Module)
        assert factories.keys_flat() == graph.args.keys_flat() == PATHS
        assert names(graph.graph.inputs) == [
            *("x", "scale", "fc/w", "fc/b", "inner/w", "inner/b", "late_caller/w", "late_caller/b")
        ]
        assert all(t in graph.graph for t in graph.args.tensors)
        factories.pop("fc")


def test_children_compute():
    close(run(Net()), dense(dense(dense(X))))


def test_create_graph_needs_a_current_graph_and_a_known_inlining_action():
    with pytest.raises(RuntimeError):
        Dense().create_graph(SPEC)
    with pytest.raises(ValueError):
        Dense(grad_inlining_error="ignore")


def test_a_cache_gives_the_same_graph_and_factories(ir):
    net = Net(cache=True)
    (first, graph), (again, same) = net.create_graph(SPEC), net.create_graph(x=rs.variable(X))
    assert same.graph is graph.graph and again is not first
    assert again.to_dict() == first.to_dict() and same.args.to_dict() == graph.args.to_dict()
    assert net.create_graph(rs.TensorSpec((1, 3), rs.float32))[1].graph is not graph.graph


def test_a_failed_build_leaves_nothing_behind(ir):
    net = Net()
    with pytest.raises(rs.errors.ProgramError):
        net.create_graph(rs.TensorSpec((2, 5), rs.float32))
    assert len(ir._graphs) == 1 and net.create_graph(SPEC)[0].keys_flat() == PATHS


def test_by_reference_parameters_survive_decorators_and_a_skipped_init():
    class Increase(Module):
        def __init__(self):
            self.step = 2

        @rs.in_sequence()
        def build(self, t: rs.TensorByRef):
            t += self.step

    def build(x):
        Increase().create_graph(x)[1].call(x)
        Increase()(x)
        return x

    close(evaluate(build, X), X + 4)


def test_the_ways_to_declare_variables(ir):
    shared = VariableFactory(ones, name="own")

    def build(self):
        self.add_variable_input("a.b", ones, rs.float16, by_ref=True)
        self.add_variable_input("a.c", ones, overwrite=True)
        self.add_replica_sharded_variable_input("s", partial(np.ones, 8))
        self.add_variable_factory(shared)
        self.add_variable_factory(shared, "other")
        for name in "own", "a.d":
            with pytest.raises(ValueError):
                self.add_variable_input(name, ones)

    factories, graph = module(build).create_graph()
    assert factories.keys_flat() == ["a.b", "a.c", "s", "own", "other"]
    assert graph.args.values_flat() == list(graph.graph.inputs)
    assert factories.other is shared and graph.graph._by_ref_inputs == {graph.args.a.b}
    assert (graph.args.s.shape, graph.args.a.b.dtype) == ((2,), rs.float16)


def test_a_child_made_into_a_graph_gives_separate_variables_under_other_names():
    def build(self, x):
        self.child = Dense()
        factories, graph = self.child.create_graph(x)
        with pytest.raises(ValueError):
            self.add_variable_inputs(-1, factories)
        for name in 0, "more.1":
            (x,) = graph.bind(self.add_variable_inputs(name, factories)).call(x)
        factories.pop("w")
        return x

    close(run(module(build)), dense(dense(X)))
    with rs.Ir().main_graph:
        factories, graph = module(build).create_graph(SPEC)
        assert factories.keys() == ["child", "0", "more"]
        assert factories.keys_flat() == ["0.w", "0.b", "more.1.w", "more.1.b"]
        assert graph.args.values_flat() == list(graph.graph.inputs[1:])
        assert len(set(factories.init().tensors)) == 4


def test_calling_a_child_twice_repeats_its_names(ir):
    def build(self, x):
        self.child = Dense()
        return self.child(self.child(x))

    with pytest.raises(ValueError, match="'w' already exists"):
        module(build).create_graph(SPEC)


def test_modules_in_a_plain_list_are_no_children(ir):
    made = module(lambda self, x: self.layers[0](x))
    made.layers = [Dense()]
    assert made.create_graph(SPEC)[0].len() == 0


def test_name_scopes_nest_once_each_and_can_be_set(ir):
    class Derived(Dense):
        def build(self, x):
            return super().build(x)

    outer = module(lambda self, x: self.middle.build(x))
    outer.middle = module(lambda self, x: self.leaf(x))
    outer.middle.leaf = Derived()
    assert outer.create_graph(SPEC)[1].args.middle.leaf.w.name == "middle/leaf/w"
    outer.middle.set_name_scope("norm")
    assert outer.create_graph(SPEC)[1].args.middle.leaf.w.name == "norm/leaf/w"


def test_lists_of_modules_and_of_factories():
    def build(self, x):
        self.layers = Module.from_list([Dense() for _ in range(11)])
        assert list(self.layers) == [self.layers[i] for i in range(11)]
        for layer in self.layers:
            x = layer(x)
        self.scales = Module.from_variable_factories([VariableFactory(lambda: ones() * 2)] * 2)
        return x * self.scales[0] * self.scales.get(1)

    expected = X
    for _ in range(11):
        expected = dense(expected)
    close(run(module(build)), 4 * expected)
    with rs.Ir().main_graph:
        paths = module(build).create_graph(SPEC)[0].keys_flat()
    assert paths[:2] + paths[-2:] == ["layers.0.w", "layers.0.b", "scales.0", "scales.1"]
    with pytest.raises(AttributeError):
        iter(Dense())


def test_findings_name_the_users_line():
    ir = rs.Ir(2)
    with ir.main_graph:
        _, _, x = addons.host_load(X, rs.float32, "x")
        factories, graph = Dense().create_graph(x)
        weights = factories.init()
        state_factories, gradient = addons.autodiff_with_accumulation(graph, graph.args.tensors)
        state, site = state_factories.init_zero(), graph.bind(weights).call_with_info(x)
        gradient.bind(state).call(x, args=gradient.grad_graph_info.inputs_dict(site))
        rs.ops.scaled_add_(weights.w, state.accum.w, b=-0.1)
    (finding,) = rs.check(ir)
    assert str(finding).startswith("test_modules.py:") and "variable 'w'" in str(finding)
