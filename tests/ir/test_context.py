import pytest

import replicasim as rs
from replicasim import ops
from replicasim.context import debug_context_frame_offset, get_current_context, op_debug_context
from replicasim.errors import UndefinedValue


@pytest.mark.parametrize(
    "call",
    [
        rs.gcg,
        rs.gmg,
        rs.gir,
        lambda: rs.variable(1),
        lambda: rs.constant(1),
        lambda: rs.graph_input([], rs.int32),
        lambda: rs.h2d_stream([], rs.int32),
        lambda: rs.d2h_stream([], rs.int32),
        lambda: rs.remote_buffer([], rs.int32),
    ],
)
def test_building_needs_a_graph(call):
    with pytest.raises(RuntimeError, match="no current graph"):
        call()


def test_a_subgraph_alone_is_enough():
    ir = rs.Ir()
    with ir.create_empty_graph() as graph:
        state = get_current_context()
        assert (rs.gcg(), rs.gmg(), rs.gir()) == (graph, ir.main_graph, ir)
        assert (state.graph, state.main_graph, state.ir) == (graph, ir.main_graph, ir)


def test_settings_need_no_graph_and_carry_into_bodies():
    with rs.ipu(2) as number, rs.io_tiles(), rs.name_scope("a"), rs.name_scope("b") as scopes:
        assert (number, scopes) == (2, ["a", "b"])
        (t,) = rs.Ir().create_graph(lambda: rs.constant(1) + 1).outputs
    assert (t.ipu, t.tile_set) == (2, "io") and t.name.startswith("a/b/")


def test_an_exception_restores_the_settings(ir):
    with pytest.raises(KeyError), rs.ipu(2), rs.io_tiles(), rs.name_scope("a"), rs.in_sequence(7):
        raise KeyError
    t = rs.constant(1) + 1
    assert (t.ipu, t.tile_set) == (0, "compute") and "/" not in t.name


def test_decorators_apply_on_every_call(ir):
    @op_debug_context
    @op_debug_context("named")
    @debug_context_frame_offset(1)
    @rs.ipu(1)
    @rs.name_scope("layer")
    def nested(depth):
        return nested(depth - 1) if depth else rs.constant(1, name="c")

    assert [nested(1).name, nested(0).name] == ["layer/layer/c", "layer/c"]


def test_in_sequence_modes(ir):
    x = rs.variable(1)
    for mode in (True, False, "pass"):
        with rs.in_sequence(mode):
            assert (x + 1).shape == ()
    with pytest.raises(TypeError), rs.in_sequence(None):
        pass
    with rs.in_sequence("other"), pytest.raises(ValueError):
        x + 1


def test_placement_comes_from_the_first_use(ir):
    x = rs.variable(1)
    for member in ("ipu", "tile_set"):
        with pytest.raises(UndefinedValue):
            getattr(x, member)
    with rs.ipu(1):
        y = x + 1
    assert (x.ipu, y.ipu, y.copy_to_ipu(3).ipu, x.copy_to_ipu(dst=2, src=1).ipu) == (1, 1, 3, 2)


def test_a_call_site_places_an_input_before_a_consumer_does(ir):
    with rs.ipu(1):
        x = rs.variable(1) + 1
    graph = ir.create_graph(lambda x: x + 1, x)
    assert graph.inputs[0].ipu == 0
    with rs.ipu(1):
        ops.call(graph, x)
    assert graph.inputs[0].ipu == 1


def test_operands_are_compared_with_each_other_only(ir):
    here = rs.constant(1) + 1
    with rs.ipu(1):
        there = here + here
    with rs.io_tiles():
        io = here + here
    with pytest.raises(ValueError, match=r"lhs and rhs .* IPUs"):
        here + there
    with pytest.raises(ValueError, match=r"lhs and rhs .* tile sets"):
        here + io
    ops.host_store(rs.d2h_stream([], rs.int32), there)
