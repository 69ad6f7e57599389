import pytest

import replicasim as rs
from replicasim import ops


def test_only_an_ir_makes_graphs():
    with pytest.raises(TypeError):
        rs.Graph()


def test_contexts_nest_within_one_ir(ir):
    graph = ir.create_empty_graph()
    for _ in range(2):
        with graph as entered:
            assert entered is rs.gcg() is graph
            rs.graph_input([], rs.int32)
    assert rs.gcg() is ir.main_graph and len(graph.inputs) == 2
    with pytest.raises(RuntimeError), rs.Ir().main_graph:
        pass
    assert rs.gcg() is ir.main_graph


def test_members(ir):
    b, a = rs.variable(1, name="b"), rs.variable(1, name="a")
    remote = rs.remote_variable(1, rs.remote_buffer([], rs.int32), name="c")
    z, y = rs.constant(1, name="z"), rs.constant(1, name="y")
    main, graph = ir.main_graph, ir.create_graph(lambda x: x, a)
    assert (main.id, main.name, main.variables, main.constants) == ("", "", (a, b, remote), (y, z))
    assert main.tensors == (b, a, remote, z, y)
    (x,) = graph.inputs
    assert (graph.ir, graph.main_graph, graph.outputs) == (ir, main, (x,))
    assert graph.inputs_by_name == {"x": x}
    assert graph.get_tensor(x.id) is x and main.get_tensor("a") is a
    assert repr(graph) == f"Graph[id={graph.id} name={graph.name}]"
    assert graph != graph.id
    with pytest.raises(ValueError):
        main.get_tensor(x.id)


def test_called_graphs_are_direct_and_distinct(ir):
    inner = ir.create_graph(lambda: None)
    outer = ir.create_graph(lambda: ops.call(inner))
    ops.call(outer)
    ops.repeat(outer, 2)
    assert (ir.main_graph.called_graphs, outer.called_graphs) == ((outer,), (inner,))


def test_membership():
    graphs = rs.Ir().main_graph, rs.Ir().main_graph
    tensors = []
    for graph in graphs:
        with graph:
            tensors.append(rs.variable(1, name="w"))
    assert [t in graphs[0] for t in tensors] == [True, False] and tensors[0] != tensors[1]
    with pytest.raises(TypeError):
        assert "w" in graphs[0]


def test_hooks(ir):
    main, x, calls = ir.main_graph, rs.variable(1), []
    first = main.register_op_created_hook(lambda op: calls.append("first"))
    main.register_op_created_hook(lambda op: calls.append("second"))
    x + x
    ir.create_graph(lambda x: x + x, x)
    main.remove_op_created_hook(first)
    x + x
    assert calls == ["first", "second", "second"]
    with pytest.raises(ValueError):
        main.remove_op_created_hook(first)


def test_graphs_do_not_capture(ir):
    outer = rs.constant(1)
    with ir.create_empty_graph() as graph:
        with pytest.raises(ValueError, match="not in the current graph"):
            outer + 1
        with pytest.raises(ValueError):
            rs.graph_output(outer)
        with pytest.raises(ValueError):
            ops.utils.check_in_graph(graph=graph, t=outer)
        with pytest.raises(ValueError, match="main graph"):
            rs.variable(1)
        with pytest.raises(TypeError, match="rhs must be a Tensor"):
            ops.add(rs.constant(1), 1)
