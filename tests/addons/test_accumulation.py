"""Autodiff with accumulation, and recomputation."""

import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons.named_replica_grouping import NamedReplicaGrouping
from replicasim.addons.transforms.autodiff import remap_grad_info
from tests.addons.modules import SPEC, B, Dense, W, X, close, dense, dense_gradients, names
from tests.harness import evaluate

BATCHES = np.stack([X, 2 * X + 1, -X])


@pytest.mark.parametrize("transform", [lambda graph: graph, addons.recompute_graph])
def test_the_running_mean_restarts_with_its_counter(transform):
    def build(batches):
        factories, graph = Dense().create_graph(SPEC)
        required = [graph.args.b, graph.graph.inputs[0]]
        state_factories, gradient = addons.autodiff_with_accumulation(
            graph, iter(graph.args.tensors), grads_required=iter(required)
        )
        gradient, state, weights = transform(gradient), state_factories.init(), factories.init()

        def step(x):
            site = graph.bind(weights).call_with_info(x)
            return gradient.bind(state).call(x, args=gradient.grad_graph_info.inputs_dict(site))

        for index in range(3):
            step(batches[index])
        means = [ops.identity(t) for t in state.values_flat()]
        ops.var_updates.accumulator_scale_(state.mean_accum_counter, 0)
        return *means, *step(batches[1]), state.accum.w

    mean_b, mean_w, count, db, dx, restarted = evaluate(build, BATCHES)
    dxs, dws, dbs = zip(*(dense_gradients(x, x) for x in BATCHES), strict=True)
    expected = np.mean(dbs, 0), np.mean(dws, 0), 3, dbs[1], dxs[1], dws[1]
    for found, wanted in zip([mean_b, mean_w, count, db, dx, restarted], expected, strict=True):
        close(found, wanted)


def test_the_state_of_an_accumulating_graph(ir):
    with rs.name_scope("0"):
        _, graph = Dense().create_graph(SPEC)
        x, w, b = graph.graph.inputs
        pairs = NamedReplicaGrouping(w=ir.replica_grouping(2))
        factories, gradient = addons.autodiff_with_accumulation(
            graph, [w, x, b], replica_groupings=pairs
        )
    paths, info = (
        ["mean_accum_counter", "accum.w", "accum._0_x", "accum.b"],
        gradient.grad_graph_info,
    )
    added = gradient.graph.inputs[len(info.inputs) :]
    assert factories.keys_flat() == gradient.args.keys_flat() == names(added) == paths
    assert gradient.graph._by_ref_inputs == set(added) == set(gradient.args.tensors)
    assert [t.spec for t in added] == [rs.TensorSpec((), rs.float32), w.spec, x.spec, b.spec]
    assert [g.group_size for g in factories.replica_groupings.values_flat()] == [4, 2, 4, 4]
    assert (gradient.graph.outputs, info.outputs) == ((), (w, x, b))
    assert not any(factory.next_data().any() for factory in factories.values_flat())
    with pytest.raises(ValueError, match="'w'"):
        addons.autodiff_with_accumulation(graph, [w, w])


def test_a_plain_graph_over_two_ipus_with_a_shard():
    def forward(x, shard):
        y = (x * ops.collectives.replicated_all_gather(shard)).copy_to_ipu(1)
        with rs.ipu(1):
            return y * y

    def build(x):
        _, shard = rs.replica_sharded_variable(X)
        graph = rs.gir().create_graph(forward, x, shard)
        factories, gradient = addons.autodiff_with_accumulation(graph, graph.inputs)
        gradient, state = addons.recompute_graph(gradient), factories.init_zero()
        assert [t.meta_shape for t in gradient.graph.inputs if t.name == "shard"] == [(2, 3)]
        site = ops.call_with_info(graph, x, shard)
        gradient.bind(state).call(np.ones((2, 3)), args=gradient.grad_graph_info.inputs_dict(site))
        return state.accum.x

    close(evaluate(build, [X] * 2, replicas=2), [2 * X**3] * 2)


def test_the_inputs_of_a_recomputing_graph(ir):
    graph = ir.create_graph(lambda z, y, c, a: ops.tanh(z * y + c + a), *[SPEC] * 4)
    z, y, c, a = graph.inputs
    plain = addons.autodiff(graph, grads_required=[z])
    assert plain.args.len() == 0 and plain.grad_graph_info.forward_graph is graph
    _, old = addons.autodiff_with_accumulation(graph, [z, y], graph.outputs[:1], [c])
    before = len(ir._graphs), old.print_schedule(), graph.outputs
    new = addons.recompute_graph(old)
    assert (len(ir._graphs) - 1, old.print_schedule(), graph.outputs) == before
    assert names(new.graph.inputs) == [
        *(old.graph.inputs[0].name, "y", "z", "a", "c", "accum.y", "accum.z", "mean_accum_counter")
    ]
    info = new.grad_graph_info
    assert (info.forward_graph, info.inputs) == (graph, (graph.outputs[0], y, z, a, c))
    assert info.expected_outputs == old.grad_graph_info.expected_outputs
    assert new.args.keys_flat() == old.args.keys_flat()
    assert new.graph._by_ref_inputs == set(new.args.tensors)


def test_recomputed_dropout_repeats_its_mask():
    def build(x, seed):
        graph = rs.gir().create_graph(lambda x, seed: ops.dropout(x, seed, 0.5), x, seed)
        gradient = addons.recompute_graph(addons.autodiff(graph, None, graph.inputs[:1]))
        site = ops.call_with_info(graph, x, seed)
        return site.outputs[0], *gradient.call(x, args=gradient.grad_graph_info.inputs_dict(site))

    y, dx = evaluate(build, np.ones(64, np.float32), rs.create_seeds(1))
    assert set(y) == {0, 2} and (y == dx).all()


def test_a_recomputed_block_inside_a_recomputed_layer():
    def build(x, w, b):
        _, block = Dense().create_graph(x)
        layer = rs.gir().create_graph(
            lambda x, w, b: block.call(block.call(x, w, b), w, b), x, w, b
        )
        inner = addons.recompute_graph(addons.autodiff(block))
        outer = addons.recompute_graph(addons.autodiff(layer, None, None, {block: inner}))
        site = ops.call_with_info(layer, x, w, b)
        return outer.call(x, args=outer.grad_graph_info.inputs_dict(site))

    dx, dw, _ = evaluate(build, X, W, B)
    second = dense_gradients(dense(X), X)
    first = dense_gradients(X, second[0])
    close(dx, first[0])
    close(dw, first[1] + second[1])


def test_grad_info_is_remapped_by_position(ir):
    graphs = [Dense().create_graph(SPEC)[1].graph for _ in range(2)]
    first, second = (rs.transforms.autodiff(graph) for graph in graphs)
    info = remap_grad_info(first, graphs[1], second.graph)
    assert repr(info) == repr(second) and info.forward_graph is graphs[1]
    with pytest.raises(ValueError):
        remap_grad_info(first, ir.create_empty_graph(), second.graph)


def test_accumulators_as_variables_check_clean_when_reduced_in_place(ir):
    _, _, x = addons.host_load(X, rs.float32, "x")
    factories, graph = Dense().create_graph(x)
    state_factories, gradient = addons.autodiff_with_accumulation(graph, graph.args.tensors)
    weights, state = factories.init(), state_factories.init()
    for _ in range(2):
        site = graph.bind(weights).call_with_info(x)
        gradient.bind(state).call(x, args=gradient.grad_graph_info.inputs_dict(site))
    for weight, mean in zip(weights.tensors, state.tensors[:-1], strict=True):
        ops.scaled_add_(weight, ops.collectives.replicated_all_reduce_(mean, "mean"), b=-0.1)
    ops.var_updates.accumulator_scale_(state.mean_accum_counter, 0.0)
    assert rs.check(ir) == []
