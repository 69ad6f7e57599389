"""`repeat_graph`, routing, and the transforms that change nothing."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons.patterns import apply_pre_alias_patterns
from replicasim.addons.transforms.repeat_graph import repeat_graph
from replicasim.context import _execution_context
from tests.harness import evaluate


def test_a_repeated_main_graph_transfers_on_every_pass_and_keeps_its_variables():
    ir = rs.Ir(2)
    ir.num_host_transfers = 3
    with ir.main_graph:
        total, last = rs.variable(0.0), rs.variable(0.0)
        seed_variable, seed = addons.seed_variable(0)
        sharded, shard = rs.replica_sharded_variable(np.zeros(4))
        with _execution_context(rs.ExecutionContext.WeightsFromHostFragment):
            pushed = total + 10
        _, stream, x = addons.host_load(0, rs.float32, "x")
        total += x
        for t in pushed, seed, shard:
            t += 1
        sums = addons.host_store(doubled := total * 2 + pushed)
        with _execution_context(rs.ExecutionContext.WeightsToHostFragment):
            last += doubled
    assert repeat_graph(ir.main_graph, 1) is ir.main_graph
    body = repeat_graph(ir.main_graph, 3)
    assert ir.main_graph.called_graphs == (body,) and total in ir.main_graph
    with rs.Session(ir) as session:
        found = session.run({stream: np.array([[1, 1], [2, 2], [3, 3]], np.float32)})[sums]
    assert found[:, 0].tolist() == [13, 18, 25]
    assert [session.get_tensor_data(t).tolist() for t in (total, last, sharded)] == [6, 25, [3] * 4]
    assert (session.get_tensor_data(seed_variable) == rs.create_seeds(0, replicas=2) + 3).all()


def test_a_repeated_subgraph_gives_its_last_outputs():
    def build(x):
        graph = rs.gir().create_graph(lambda x: ops.add_(x, rs.constant(1.0)) * 2, x)
        repeat_graph(graph, 4)
        return ops.call(graph, x)

    assert evaluate(build, np.float32(1)) == [10]


@pytest.mark.parametrize(("modified", "expected"), [(False, 1), (True, 9)])
def test_a_tensor_is_routed_through_calls_loops_and_branches(modified, expected):
    ir = rs.Ir()
    main, (middle, leaf, other) = ir.main_graph, (ir.create_empty_graph() for _ in range(3))
    with other:
        rs.graph_input((), rs.int32)
    with middle:
        ops.repeat(leaf, 2)
        ops.conditional(rs.constant(True), leaf, other, else_inputs=[rs.constant(0)])
        ops.conditional(rs.constant(False), leaf, leaf)
    with main:
        count, step = rs.variable(1), rs.constant(1)
        ops.call(middle)
        ops.call(middle)
        stream = addons.host_store(count)
    with leaf:
        inner = addons.route_tensor_into_graph(count)
        inner += addons.route_tensor_into_graph(step, leaf)
        assert addons.route_tensor_into_graph(count, modified=modified) is inner
        assert addons.route_tensor_into_graph(inner) is inner
    assert [len(graph.inputs) for graph in (middle, leaf, other)] == [2, 2, 1]
    assert all(addons.is_subgraph(main, graph) for graph in (main, middle, leaf))
    assert not addons.is_subgraph(leaf, middle)
    with rs.Session(ir) as session:
        assert session.run()[stream] == expected


def test_routing_needs_a_call_that_follows_the_tensor(ir):
    graph, x = ir.create_empty_graph(), rs.variable(0.0)
    with pytest.raises(ValueError, match="does not call"):
        addons.route_tensor_into_graph(x, graph)
    ops.call(graph)
    with pytest.raises(ValueError, match="after the call"):
        addons.route_tensor_into_graph(x + 1, graph)


def test_hints_change_no_values():
    def build(x):
        y, ir = x @ x, rs.gir()
        for level in "no_patterns", "minimal", "default", "all":
            apply_pre_alias_patterns(ir, level)
        with pytest.raises(KeyError):
            apply_pre_alias_patterns(ir, level="most")
        addons.set_available_memory_proportion_by_ipu(ir, [0.2])
        addons.set_graph_available_memory_proportion_by_ipu(ir.main_graph, [0.2])
        addons.enable_fc_pass(ir)
        addons.disable_fc_pass(ir)
        return y

    assert evaluate(build, np.ones((2, 2), np.float32)).tolist() == [[2, 2], [2, 2]]
