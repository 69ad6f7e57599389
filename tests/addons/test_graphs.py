from dataclasses import dataclass

import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import BoundGraph, GraphCache, GraphWithNamedArgs, NamedTensors
from tests.addons.modules import SPEC, B, Dense, W, X, close, dense, dense_gradients
from tests.harness import evaluate


def test_a_bound_graph_takes_positions_bound_tensors_and_overrides():
    def build(x):
        graph = rs.gir().create_graph(lambda a, b, c: a * 100 + b * 10 + c, x, x, x)
        _, b, c = graph.inputs
        bound = BoundGraph(graph, {c: x})
        more = bound.bind({b: x + 1})
        assert (bound.args, list(more.args), more.graph) == ({c: x}, [c, b], graph)
        site = more.call_with_info(3, args={c: x + 4})
        return *bound.call([2, x]), *site.outputs

    assert evaluate(build, np.int32(1)) == [211, 325]


def test_the_map_of_a_call(ir):
    x, y, z, out = (rs.variable(X) for _ in range(4))
    graph = ir.create_graph(lambda a, b, c: a + b + c, x, x, x)
    a, b, c = graph.inputs
    found = BoundGraph(graph, {b: x, c: z}).subgraph_io_map([x], args={b: y}, outs=[out])
    assert found == {a: x, b: y, c: z, graph.outputs[0]: out}


def test_binding_ignores_extra_paths_and_leaves_missing_ones():
    def build(x):
        factories, graph = Dense().create_graph(x)
        variables = factories.init()
        bound = graph.bind(NamedTensors(w=variables.w, extra=x))
        assert bound.args == {graph.args.w: variables.w} and graph.bind().args == {}
        return *bound.call(x, args={graph.args.b: variables.b}), *graph.call(x, W, B)

    close(evaluate(build, X), [dense(X)] * 2)


def test_the_wrapper(ir):
    _, graph = Dense().create_graph(SPEC)
    assert GraphWithNamedArgs(graph.graph).args.len() == 0
    assert not hasattr(graph, "grad_graph_info")
    info = rs.transforms.autodiff(graph.graph)
    assert GraphWithNamedArgs.from_grad_graph(info).graph is info.graph
    graph.grad_graph_info, graph.called_graphs_grad_info = info, {graph.graph: info}
    other = graph.copy()
    other.args.pop("w")
    assert (other.graph, other.grad_graph_info, graph.args.keys()) == (
        graph.graph,
        info,
        ["w", "b"],
    )
    assert other.called_graphs_grad_info == {graph.graph: info}
    lines = graph.print_schedule().splitlines()
    assert graph.graph.name in lines[0] and len(lines) == 6
    assert "matmul(x: float32 (2, 3), w: float32 (3, 3))" in lines[2]


def test_autodiff_runs_once_and_a_failure_does_not_count():
    def build(x):
        factories, graph = Dense().create_graph(x)
        with pytest.raises(ValueError):
            graph.autodiff(method="guess")
        with pytest.raises(RuntimeError, match="build_grad"):
            graph.autodiff(method="build_grad")
        with pytest.raises(rs.errors.ProgramError):
            graph.autodiff(grads_required=[x])
        assert not graph.autodiff_applied
        graph.autodiff()
        with pytest.raises(RuntimeError, match="force"):
            graph.autodiff()
        gradient = graph.autodiff(graph.graph.outputs[:1], force=True)
        site = graph.bind(factories.init()).call_with_info(x)
        return gradient.call(x, args=gradient.grad_graph_info.inputs_dict(site))

    for found, expected in zip(evaluate(build, X), dense_gradients(X, X), strict=True):
        close(found, expected)


@dataclass
class Config:
    size: int


def double(x, option=1):
    return x * 2


def test_the_cache_matches_arguments_by_spec_type_and_value(ir):
    cache, wrapped = GraphCache(), ir.create_graph(double, SPEC)
    first = cache.create_graph(double, SPEC)
    assert cache.create_graph(double, x=rs.variable(X), option=1) is first

    def options():
        return [
            *(-1, -2, 1.0, True, 0.0, -0.0, "1", None, (1,), [1], [2], {"a": 1}, {"a": 2}, {1}),
            *(Config(1), Config(2), np.zeros(2), np.ones(2), GraphWithNamedArgs(wrapped)),
            *(SPEC, rs.TensorSpec((2, 3), rs.float16), rs.TensorSpec((2, 3), rs.float32, (12,))),
        ]

    graphs = [cache.create_graph(double, SPEC, option) for option in options()]
    assert len({first, *graphs}) == len(graphs) + 1
    assert [cache.create_graph(double, SPEC, option) for option in options()] == graphs
    for place in rs.ipu(1), rs.io_tiles():
        with place:
            assert cache.create_graph(double, SPEC) is not first


def test_the_cache_tells_irs_apart_and_functions_by_hash():
    class Alike(addons.Module):
        def __init__(self):
            pass

        def __hash__(self):
            return 1

        def build(self, x):
            return x

    cache, graphs = GraphCache(), []
    for _ in range(2):
        with rs.Ir().main_graph:
            graphs += [cache.create_graph(Alike(), SPEC) for _ in range(2)]
            assert cache.create_graph(lambda x: x, SPEC) is not cache.create_graph(
                lambda x: -x, SPEC
            )
    assert graphs[0] is graphs[1] and graphs[1] is not graphs[2]


def test_a_decorated_function_is_called_with_just_its_tensors():
    @addons.function
    def combine(a, scale, rest, **named):
        return a * scale - ops.add_n(rest) * named["k"]

    def build(x):
        results = [combine(rest=[x, x], scale=3, k=x, a=t) for t in (x, x + 1)]
        assert len(rs.gcg().called_graphs) == 1
        return [t for (t,) in results]

    close(evaluate(build, X), [3 * X - 2 * X * X, 3 * (X + 1) - 2 * X * X])
