import abc
import functools
import typing

import numpy as np
import pytest

import replicasim as rs
from replicasim import TensorByRef, ops

SPEC = rs.TensorSpec((2,), rs.float32)
Weights = list[TensorByRef]


def input_names(graph):
    return [t.name for t in graph.inputs]


class Scale(rs.Module):
    def __init__(self, factor):
        self.factor = factor

    @rs.in_sequence()
    @rs.name_scope("scale")
    def build(self, x: TensorByRef, bias=None):
        self.w = rs.graph_input(x.shape, x.dtype, "w")
        return x * self.w * self.factor


def test_the_function_runs_once_each_time_in_a_new_graph():
    ir, seen = rs.Ir(), []
    graphs = [ir.create_graph(fn=lambda: seen.append(rs.gcg())) for _ in range(2)]
    assert seen == graphs and graphs[0] != graphs[1]


def test_graph_names(ir):
    def local(x):
        return x

    module = Scale(2)
    assert [ir.create_graph(fn, SPEC).name for fn in (local, module, module.build)] == [
        "test_graph_names.local_subgraph(0)",
        "Scale_subgraph(1)",
        "Scale.build_subgraph(2)",
    ]
    with rs.name_scope("ignored"):
        assert ir.create_empty_graph().id == "graph_subgraph(3)"
    assert rs.Ir().create_empty_graph("own").name == "own_subgraph(0)"


@pytest.mark.parametrize("fn", [functools.partial(max, 1), 3, None])
def test_only_functions_and_modules(ir, fn):
    with pytest.raises(TypeError):
        ir.create_graph(fn)


def test_arguments_must_bind(ir):
    for arguments in ([], [SPEC] * 3):
        with pytest.raises(ValueError, match="Scale"):
            ir.create_graph(Scale(2), *arguments)


def test_input_order(ir):
    def fn(a, pair, *rest, last=SPEC, **named):
        assert type(pair) is list
        rs.graph_input([1], rs.int32, "own")

    x = rs.variable([1.0, 2.0])
    graph = ir.create_graph(fn, x, (x, SPEC), x, z=x, y=SPEC)
    assert input_names(graph) == ["a", "pair_0", "pair_1", "rest_0", "last", "z", "y", "own"]
    assert input_names(ir.create_graph(lambda a, b: None, b=x, a=x)) == ["a", "b"]


def test_a_template_of_any_ir_gives_its_spec():
    with rs.Ir().create_empty_graph():
        template = rs.graph_input([2], rs.float16, meta_shape=[2, 2])
    (t,) = rs.Ir().create_graph(lambda x: None, template).inputs
    assert t.spec.to_tuple() == ((2,), rs.float16, (2, 2))


def test_other_arguments_arrive_as_they_are(ir):
    x = rs.variable(1)
    stream, seen = rs.h2d_stream([], rs.int32), []
    for value in (3, np.ones(2), stream, ir.main_graph, {"x": x}, [[x]], (1, 2), []):
        assert ir.create_graph(lambda value: seen.append(value), value).inputs == ()
        assert seen.pop() is value


def test_containers_cannot_mix(ir):
    with pytest.raises(TypeError):
        ir.create_graph(lambda ts: None, [SPEC, 1])
    with pytest.raises(TypeError):
        ir.create_graph(lambda *ts: None, 1, SPEC)
    with pytest.raises(TypeError):
        ir.create_graph(lambda **ts: None, a=SPEC, b=1)


@pytest.mark.parametrize(
    ("annotation", "by_ref"),
    [
        (typing.List[TensorByRef], True),  # noqa: UP006
        (typing.Tuple[TensorByRef], True),  # noqa: UP006
        (tuple[TensorByRef, ...], True),
        (typing.List["TensorByRef"], True),  # noqa: UP006
        ("Unknown[popxl.TensorByRef]", True),
        ("Weights", True),
        (list[rs.Tensor], False),
        ("list[NotTensorByRef]", False),
    ],
)
def test_lists_by_reference(ir, annotation, by_ref):
    @rs.ipu(0)
    def fn(ts: annotation):
        pass

    graph = ir.create_graph(fn, [SPEC, SPEC])
    assert graph._by_ref_inputs == (set(graph.inputs) if by_ref else set())


def test_parameters_by_reference(ir):
    def fn(a: TensorByRef, b: rs.Tensor, *cs: TensorByRef, **ds: TensorByRef):
        rs.graph_input([], rs.int32, "e", by_ref=True)

    graph = ir.create_graph(fn, SPEC, SPEC, SPEC, d=SPEC)
    assert {t.name for t in graph._by_ref_inputs} == {"a", "cs_0", "d", "e"}


def test_a_decorated_build_keeps_its_signature(ir):
    module = Scale(2)
    graph = ir.create_graph(module, SPEC)
    assert input_names(graph) == ["x", "scale/w"] and graph.inputs[1] is module.w
    assert graph._by_ref_inputs == {graph.inputs[0]}


def test_modules_are_entered_through_call(ir):
    class Doubled(Scale, metaclass=abc.ABCMeta):
        def __call__(self, *args, **kwargs):
            return [super().__call__(*args, **kwargs)] * 2

    assert len(ir.create_graph(Doubled(2), SPEC).outputs) == 2
    with pytest.raises(NotImplementedError):
        ir.create_graph(rs.Module())


def test_outputs(ir):
    def fn(x):
        rs.graph_output(rs.constant(1, name="marked"))
        yield from (x, x, ops.reshape(x, [1, 2]))

    graph = ir.create_graph(fn, SPEC)
    assert [t.name for t in graph.outputs] == ["marked", "x", "x", "x_reshaped"]
    assert ir.create_graph(lambda: None).outputs == ()


def test_results_are_tensors_of_the_graph(ir):
    outer = rs.constant(1)
    for fn in (lambda x: 1, lambda x: [x, None], lambda x: [[x]], lambda x: outer):
        with pytest.raises(ValueError):
            ir.create_graph(fn, SPEC)
        assert rs.gcg() is ir.main_graph
