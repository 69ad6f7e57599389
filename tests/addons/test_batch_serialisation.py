import numpy as np
import pytest

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import GraphWithNamedArgs, NamedTensors, RemoteHandle
from tests.addons.modules import SPEC, Dense, W, X, close, dense, dense_gradients, names
from tests.harness import evaluate

STEPS = 3
BATCHES = np.stack([X, 2 * X + 1, -X])


def wrapped(fn, *specs):
    return GraphWithNamedArgs(rs.gir().create_graph(fn, *specs))


def serialise(graph, loads=(), streams=(), buffers=(), **how):
    dicts = map(dict, [loads, streams, buffers])
    return addons.batch_serialise(graph, STEPS, *dicts, **{"io_mode": "compute"} | how)


def with_io_tiles(replicas=1):
    rs.compat.install()
    ir = rs.Ir(replicas)
    ir.num_host_transfers = STEPS
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    return ir


def entries(buffer, first=0):
    loaded = [ops.remote_load(buffer, first + step) for step in range(STEPS)]
    return ops.concat([t.reshape((1, *t.shape)) for t in loaded])


def test_buffers(ir):
    t, pairs = Dense().create_graph(SPEC)[1].graph.inputs[0], ir.replica_grouping(group_size=2)
    plain, sharded = addons.batch_serial_buffer(t, 3, 2), addons.batch_serial_buffer(t, 4, 1, pairs)
    assert (plain.entries, plain.tensor_shape, plain.meta_shape) == (6, (2, 3), ())
    assert (sharded.entries, sharded.tensor_shape, sharded.meta_shape) == (4, (3,), (2, 3))
    assert RemoteHandle(plain) == RemoteHandle(plain, 0, None)


def test_the_new_graph_and_the_result(ir):
    def body(a, total: rs.TensorByRef, seed, loaded, shard):
        return a + loaded

    shard_spec = rs.TensorSpec((2,), rs.float32, (8,))
    graph = wrapped(body, SPEC, SPEC, rs.TensorSpec((2,), rs.uint32), SPEC, shard_spec)
    _, total, seed, loaded, shard = graph.graph.inputs
    graph.args = NamedTensors.from_dict({"x.total": total, "shard": shard})
    (y,), foreign = graph.graph.outputs, rs.variable(X)
    source, target = (addons.batch_serial_buffer(y) for _ in range(2))
    loads = {loaded: (source, 1), foreign: None}
    buffers = {y: (target, None, None), loaded: RemoteHandle(target), foreign: None}
    before = graph.print_schedule(), dict(loads), dict(buffers)

    result = addons.batch_serialise(graph, STEPS, loads, {foreign: 0}, buffers, seed, 2, "compute")
    new = result.graph.graph
    assert (graph.print_schedule(), loads, buffers) == before
    assert names(new.inputs[1:]) == ["seed", "a", "total", "shard"] and new.outputs == ()
    assert (new.inputs[0].spec, new.inputs[-1].spec) == (rs.TensorSpec((), rs.int32), shard_spec)
    assert result.graph.args.to_dict() == {"x.total": new.inputs[3], "shard": new.inputs[4]}
    assert result.remap_tensors(graph.args).to_dict() == result.graph.args.to_dict()
    assert new._by_ref_inputs == {new.inputs[3]}
    assert result.stored_buffers == {y: RemoteHandle(target, None), loaded: RemoteHandle(source, 1)}
    assert (source.entries, target.entries) == (STEPS * 3, STEPS)
    assert len(serialise(graph, seed_input=foreign).graph.graph.inputs) == 6


@pytest.mark.parametrize("how", [{"rows": 0}, {"io_mode": "fast"}, {"io_mode": "io"}])
def test_bad_arguments(ir, how):
    with pytest.raises(ValueError, match=next(iter(how))):
        serialise(wrapped(lambda x: x, SPEC), **how)


def test_seeds_are_split_and_references_last():
    def body(seed, total: rs.TensorByRef):
        total += 1
        return ops.identity(seed)

    def build(seed, total):
        graph = wrapped(body, seed, total)
        (seed_input, counted), (used,) = graph.graph.inputs, graph.graph.outputs
        handles = {t: (addons.batch_serial_buffer(t), 0) for t in (used, counted)}
        serialise(graph, buffers=handles, seed_input=seed_input).graph.call(0, seed, total)
        expected = []
        for _ in range(STEPS):
            first, seed = ops.split_random_seed(seed)
            expected.append(first)
        return *(entries(buffer) for buffer, _ in handles.values()), total, *expected

    used, counts, total, *expected = evaluate(build, rs.create_seeds(5), np.int32(10))
    assert (used == expected).all() and (counts.tolist(), total) == ([11, 12, 13], 13)


@pytest.mark.parametrize(
    ("offset", "row", "rows"),
    [(2, 3, 4), (None, 0, 1), (lambda n: ops.cast(1 - n, rs.uint32), 0, 2)],
)
def test_the_row_that_a_handle_uses(offset, row, rows):
    def build(batches):
        graph = wrapped(lambda x: x * 2, SPEC)
        (x,), (y,) = graph.graph.inputs, graph.graph.outputs
        source, target = addons.batch_serial_buffer(x, STEPS, 2), addons.batch_serial_buffer(y)
        for step in range(STEPS):
            ops.remote_store(source, STEPS + step, batches[step])
        serialise(graph, {x: (source, 0)}, (), {y: (target, offset)}, rows=2).graph.call(1)
        assert target.entries == STEPS * rows
        return entries(target, STEPS * row)

    close(evaluate(build, BATCHES), 2 * BATCHES)


@pytest.mark.parametrize("io_mode", ["compute", "io", "io_overlapped"])
def test_streams_get_whole_tensors_and_sharded_buffers_only_shards(io_mode):
    ir = with_io_tiles(2)
    with ir.main_graph:
        inputs = addons.InputStreams(x=((2, 3), rs.float32))
        outputs = addons.OutputStreams(y=((2, 3), rs.float32), z=((2, 3), rs.float32))
        graph = wrapped(lambda x: [x * 2] * 2, SPEC)
        x, y, everyone = graph.graph.inputs[0], graph.graph.outputs[0], ir.replica_grouping()
        handle = RemoteHandle(addons.batch_serial_buffer(y, shard_group=everyone), 0, everyone)
        for loads, streams, buffers in [
            ({x: inputs.x}, {y: outputs.y}, {y: handle}),
            ({x: handle}, {x: outputs.z}, {}),
        ]:
            loop = serialise(graph, loads, streams, buffers, io_mode=io_mode).graph
            loop.call(0)
            nodes = loop.graph.called_graphs[0]._nodes
            transfers = [n for n in nodes if n.op.label.endswith(("load", "store"))]
            assert len(transfers) == 2 + len(buffers)
            assert {n.placement.tile_set for n in transfers} == {io_mode.partition("_")[0]}
    data = np.stack([BATCHES, BATCHES + 100], 1)
    with rs.Session(ir) as session:
        results = session.run({inputs.x: data})
    close(results[outputs.y], 2 * data)
    # Half of each gathered tensor comes from each replica.
    gathered = results[outputs.z]
    is_seconds = gathered[:, 0] > 100
    close(gathered, np.stack([2 * BATCHES + 200 * is_seconds] * 2, 1))
    assert is_seconds.sum((1, 2)).tolist() == [3] * STEPS


@pytest.mark.parametrize("recomputed", [False, True])
def test_two_layers_share_one_pair_of_graphs(recomputed):
    ir = with_io_tiles(2)
    with ir.main_graph:
        factories, graph = Dense().create_graph(SPEC)
        x, y, everyone = graph.graph.inputs[0], graph.graph.outputs[0], ir.replica_grouping()
        state_factories, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, grads_required=[x]
        )
        gradient = addons.recompute_graph(gradient) if recomputed else gradient
        dy, dx = gradient.graph.inputs[0], gradient.graph.outputs[0]
        xs = addons.batch_serial_buffer(x, shard_group=everyone)
        dxs = addons.batch_serial_buffer(x)
        forward, backward = addons.batch_serialise_fwd_and_grad(
            *(graph, gradient, graph.args, STEPS),
            load_handles={x: (xs, 0, everyone), dy: (dxs, 1)},
            store_streams={},
            store_buffers={y: (xs, 1, everyone), dx: (dxs, 0)},
            rows=2,
        )
        assert ir._remote_buffers == [xs, dxs]
        assert backward.graph.grad_graph_info is gradient.grad_graph_info
        assert (
            backward.graph.args.keys() == ["mean_accum_counter", "accum", "w"] + ["b"] * recomputed
        )

        for step, batch in enumerate(map(rs.constant, BATCHES)):
            ops.remote_store(xs, step, ops.collectives.replica_sharded_slice(batch))
            ops.remote_store(dxs, 2 * STEPS + step, batch)
        layers = [factories.init(), factories.init()]
        layers[1].insert("w", rs.variable(W.T), overwrite=True)
        for row in 0, 1:
            forward.graph.bind(layers[row]).call(row)
        for row in 1, 0:
            layers[row].update(state_factories.init())
            backward.graph.bind(layers[row]).call(row)
        stream = addons.host_store(entries(dxs))
    with rs.Session(ir) as session:
        found = session.run()[stream][0, 0]

    second = [dense_gradients(dense(batch), batch, W.T) for batch in BATCHES]
    first = [dense_gradients(batch, g[0]) for batch, g in zip(BATCHES, second, strict=True)]
    close(found, [g[0] for g in first])
    for layer, expected in zip(layers, [first, second], strict=True):
        close(session.get_tensor_data(layer.accum.w), np.mean([g[1] for g in expected], 0))


@pytest.mark.parametrize("recomputed", [False, True])
def test_the_gradient_sees_the_streamed_inputs_and_the_seeds_of_its_row(recomputed):
    ir = with_io_tiles(2)
    ir.num_host_transfers, spec = 2 * STEPS, ((32,), rs.float32)
    with ir.main_graph:
        inputs, outputs = (
            addons.InputStreams(x=spec, dy=spec),
            addons.OutputStreams(y=spec, dx=spec),
        )
        _, seed = addons.seed_variable(0)
        graph = wrapped(lambda x, seed: ops.dropout(x * x, seed, 0.5), inputs.x.spec, seed)
        (x, seed_input), (y,) = graph.graph.inputs, graph.graph.outputs
        gradient = addons.autodiff(graph, grads_required=[x])
        gradient = addons.recompute_graph(gradient) if recomputed else gradient
        arguments = graph, gradient, NamedTensors(), STEPS
        streams = {y: outputs.y, gradient.graph.outputs[0]: outputs.dx}
        with pytest.raises(ValueError, match="load handle"):
            addons.batch_serialise_fwd_and_grad(*arguments, {x: inputs.x}, streams, {})
        loads = {x: inputs.x, gradient.graph.inputs[0]: inputs.dy}
        forward, backward = addons.batch_serialise_fwd_and_grad(
            *arguments, loads, streams, {x: ir.replica_grouping()}, seed_input, rows=2
        )
        made = forward.stored_buffers[x]
        assert (made.buffer.entries, made.buffer.tensor_shape, made.row_offset) == (6, (16,), 0)
        for row, own_seed in enumerate(ops.split_random_seed(seed)):
            forward.graph.call(row, own_seed)
        for row in 0, 1:
            backward.graph.call(row)
    data = np.random.default_rng(0).uniform(1, 2, (2 * STEPS, 1, 32)).repeat(2, 1).astype("f4")
    with rs.Session(ir) as session:
        results = session.run({inputs.x: data, inputs.dy: np.ones_like(data)})
    close(results[outputs.dx], 2 * results[outputs.y] / data)
    assert len(np.unique(results[outputs.y].reshape(-1, 32) > 0, axis=0)) == 4 * STEPS
