"""Small parallel programs. Each is right unless it is given the name of a mistake."""

import inspect

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives as cc
from replicasim.ops import var_updates


def line_of(program, text):
    lines, first = inspect.getsourcelines(program)
    (number,) = (first + offset for offset, line in enumerate(lines) if text in line)
    return number


def start():
    n = rs.available_replicas()
    return n, rs.Ir(replication=n), np.random.default_rng(1)


def shared_out(array, axis=0):
    n = rs.available_replicas()
    return np.stack(np.split(array, n, axis)) if n > 1 else array


def copied(array):
    n = rs.available_replicas()
    return np.stack([array] * n) if n > 1 else array


def cut_variable(pieces, name, dtype=rs.float32):
    return rs.variable(
        pieces, dtype, name, replica_grouping=rs.gir().replica_grouping(group_size=1)
    )


def send(t, name):
    ops.host_store(stream := rs.d2h_stream(t.shape, t.dtype, name), t)
    return stream


def regression(mistake=None, optimizer="sgd", dtype=rs.float32, rate=0.1, rows=12):
    """Data parallel, with each replica's mean loss."""
    n, ir, rng = start()
    with ir.main_graph:
        w = rs.variable(np.random.default_rng().normal(size=(5, 3)), dtype, "w")
        stream = rs.h2d_stream((rows // n, 5), dtype, "x")
        x = ops.host_load(stream)
        y = ops.tanh(x @ w)
        send(ops.mean(y * y), "loss")
        local = x.T @ (y * (1 - y * y)) / (rows // n)
        if mistake == "one percent" and n > 1:
            local = local * 1.01
        if mistake == "clips first":
            local = local / ops.maximum(ops.sqrt(ops.sumsquare(local)), rs.constant(100.0))
        g = cc.replicated_all_reduce(local, "add" if mistake in ("sum", "divides") else "mean")
        if mistake == "divides":
            g = g / n
        if mistake == "no reduction":
            g = local
        if optimizer == "adam":
            first, second = (rs.variable(np.zeros((5, 3)), dtype, name) for name in "mv")
            var_updates.accumulate_moving_average_(first, g, 0.9)
            var_updates.accumulate_moving_average_square_(second, g, 0.999)
            g = var_updates.adam_updater(first, second, epsilon=1e-8)
        if optimizer == "clip":
            g = g / ops.maximum(ops.sqrt(ops.sumsquare(g)) / 1e-3, rs.constant(1.0))
        if optimizer == "sign":
            g = ops.sign(g)
        ops.scaled_add_(w, g, b=-rate)
    with rs.Session(ir) as session:
        for _ in range(1000):
            data = rng.normal(size=(rows, 5)).astype(dtype.as_numpy())
            if mistake == "own data":
                data = np.random.default_rng(n).normal(size=(rows, 5))
            fed = copied(data[: rows // n]) if mistake == "one shard" else shared_out(data)
            session.run({stream: fed})


def gated_mlp(mistake=None, trains=True, steps=2):
    """Tensor parallel. The gate and the values share one matrix, so its pieces interleave."""
    n, ir, rng = start()
    fused, down = rng.normal(size=(4, 2, 8)), rng.normal(size=(8, 4))

    def network(fused, bias, down, x):
        both = cc.replicated_all_reduce_identical_inputs(x) @ fused + bias
        part = (ops.sigmoid(both[:, : 8 // n]) * both[:, 8 // n :]) @ down
        if mistake == "bias in sum":
            part = part + x
        if mistake == "no reduction":
            return part
        whole = cc.replicated_all_reduce_identical_grad_inputs(part)
        return cc.replicated_all_reduce(whole) if mistake == "twice" else whole

    with ir.main_graph:
        pieces = shared_out(fused, 2).reshape(*[n] * (n > 1), 4, -1)
        weights = [
            cut_variable(pieces, "fused"),
            cut_variable(np.zeros_like(pieces[..., 0, :]), "bias"),
            cut_variable(shared_out(down)[:: -1 if mistake == "swapped" and n > 1 else 1], "down"),
        ]
        stream = rs.h2d_stream((6, 4), rs.float32, "x")
        inputs = *weights, ops.host_load(stream)
        graph = ir.create_graph(network, *inputs)
        back = rs.transforms.autodiff(graph, grads_required=graph.inputs[:3])
        call = ops.call_with_info(graph, *inputs)
        send(call.outputs[0], "y")
        gradients = ops.call(back.graph, call.outputs[0], inputs_dict=back.inputs_dict(call))
        for weight, gradient in zip(weights, gradients, strict=True) if trains else ():
            ops.scaled_add_(weight, gradient, b=-0.01)
    with rs.Session(ir) as session:
        for _ in range(steps):
            session.run({stream: copied(rng.normal(size=(6, 4)))})


def sharded_by_hand(mistake=None):
    """Each replica updates a slice of a weight that starts as zeros, and all gather the slices."""
    n, ir, rng = start()
    with ir.main_graph:
        w = rs.variable(np.zeros((8, 2)), name="w")
        stream = rs.h2d_stream((8 // n, 8), rs.float32, "x")
        x = ops.host_load(stream)
        own = cc.replicated_reduce_scatter(x.T @ (x @ w - x[:, :2]), "add", axis=0)
        if mistake == "order" and n > 1:
            own = cc.replicated_permute(own, [(r, (r + 1) % n) for r in range(n)])
        whole = cc.replicated_all_gather(own, 0, None, "concat")
        ops.scaled_add_(w, whole, b=-0.01)
    with rs.Session(ir) as session:
        session.run({stream: shared_out(rng.normal(size=(8, 8)))})


def shuffled_rows(steps=2):
    """A table whose rows go to the replicas in no regular order, with a momentum like it."""
    _, ir, rng = start()
    order = rng.permutation(8) if ir.replication_factor > 1 else np.arange(8)
    rng = np.random.default_rng(2)
    with ir.main_graph:
        table = cut_variable(shared_out(rng.normal(size=(8, 3))[order]), "table")
        momentum = cut_variable(shared_out(np.zeros((8, 3))), "momentum")
        ops.scaled_add_(momentum, ops.tanh(table), a=0.9)
        ops.scaled_add_(table, momentum, b=-0.1)
    with rs.Session(ir) as session:
        for _ in range(steps):
            session.run()


def micro_batches(mistake=None, total_dtype=rs.float32, count=8):
    """Each replica accumulates its share of `count` micro-batches in a loop, and counts them."""
    n, ir, rng = start()
    ir.num_host_transfers = count // n

    def accumulate(total, seen, w):
        x = ops.host_load(stream)
        send(ops.sum(x @ w), "score")
        return total + ops.cast(ops.sum(x * x, 0), total_dtype), seen + 1

    with ir.main_graph:
        w, seen = rs.variable(rng.normal(size=3), name="w"), rs.variable(0, name="seen")
        stream = rs.h2d_stream((2, 3), rs.float32, "x")
        state = ops.init((3,), total_dtype), seen, w
        loops = count // n - (mistake == "drops one" and n > 1)
        total, counted = ops.repeat(ir.create_graph(accumulate, *state), loops, *state)
        var_updates.copy_var_update_(seen, counted)
        ops.scaled_add_(w, cc.replicated_all_reduce(ops.cast(total, rs.float32)), b=-1 / count)
    with rs.Session(ir) as session:
        data = rng.uniform(0.5, 0.6, size=(count, 2, 3))
        session.run({stream: data.reshape(-1, n, 2, 3) if n > 1 else data})


def dropped(seeding):
    """Dropout with a seed for each "sample", for each "replica", or just "one"."""
    n, ir, rng = start()
    with ir.main_graph:
        w = rs.variable(rng.normal(size=(6, 2)), name="w")
        seeds = {
            "sample": shared_out(rs.create_seeds(3, replicas=8)),
            "replica": rs.create_seeds(3, replicas=n),
            "one": copied(rs.create_seeds(3)),
        }
        stream = rs.h2d_stream((8 // n, 6), rs.float32, "x")
        x = ops.dropout(ops.host_load(stream), cut_variable(seeds[seeding], "seed", rs.uint32), 0.5)
        ops.scaled_add_(w, cc.replicated_all_reduce(x.T @ (x @ w)), b=-0.01)
    with rs.Session(ir) as session:
        session.run({stream: shared_out(rng.normal(size=(8, 6)))})


def padded_tokens(mistake=None):
    """A mean over real tokens, with sharded weights. It reports each replica's own mean."""
    n, ir, rng = start()
    mask = np.float32([1, 1, 1, 1, 1, 0, 0, 1])[:, None]
    with ir.main_graph:
        _, shard = rs.replica_sharded_variable(rng.normal(size=(5, 1)), name="w")
        streams = [rs.h2d_stream((8 // n, width), rs.float32) for width in (5, 1)]
        x, real = map(ops.host_load, streams)
        y = x @ cc.replicated_all_gather(shard) * real
        send(ops.sumsquare(y) / ops.sum(real), "own_loss")
        tokens = (
            ops.sum(real) * n if mistake == "own count" else cc.replicated_all_reduce(ops.sum(real))
        )
        g = cc.replicated_reduce_scatter(x.T @ y / tokens, "add", None, True)
        if mistake == "shards mixed":
            g = cc.replicated_all_reduce(g, "mean")
        squares = ops.sumsquare(g)
        norm = ops.sqrt(squares if mistake == "own norm" else cc.replicated_all_reduce(squares))
        ops.scaled_add_(shard, g / ops.maximum(norm, rs.constant(1000.0)), b=-100.0)
    with rs.Session(ir) as session:
        data = rng.normal(size=(8, 5)), mask
        session.run(dict(zip(streams, map(shared_out, data), strict=True)))


def two_stages(mistake=None):
    """A pipeline in which replica r holds layer r. One replica has a variable for each layer."""
    n, ir, rng = start()
    layers = rng.normal(size=(2, 3, 3))
    with ir.main_graph:
        stream = rs.h2d_stream((4, 3), rs.float32, "x")
        x = ops.host_load(stream)
        if n == 1:
            for number, layer in enumerate(layers):
                w = rs.variable(layer, name=f"layer{number}")
                x = ops.tanh(x @ w)
                ops.scaled_add_(w, x.T @ x, b=-0.1)
        else:
            w = cut_variable(layers, "layer")
            arrived = cc.replicated_permute(ops.tanh(x @ w), [(0, 0 if mistake else 1)])
            x = ops.tanh(ops.where(ops.equal(ops.replica_index(), rs.constant(0)), x, arrived) @ w)
            ops.scaled_add_(w, x.T @ x, b=-0.1)
        send(x, "y")
    with rs.Session(ir) as session:
        session.run({stream: copied(rng.normal(size=(4, 3)))})


def total_of_rows(read, how="sum"):
    """Each replica sends a figure for its own rows, and the script prints what `read` makes."""
    n, ir, rng = start()
    with ir.main_graph:
        stream = rs.h2d_stream((8 // n,), rs.float32, "x")
        squares = ops.sumsquare(ops.host_load(stream))
        total = send(squares if how == "sum" else squares / (8 // n), "total")
    with rs.Session(ir) as session:
        print(read(session.run({stream: shared_out(rng.normal(size=8))})[total].ravel()))


def row_parallel(mistake):
    """Row parallel, and then dropout with a seed for each replica."""
    n, ir, rng = start()
    with ir.main_graph:
        x = cut_variable(shared_out(rng.normal(size=(6, 4)), 1), "x")
        w = cut_variable(shared_out(rng.normal(size=(4, 3))), "w")
        y = x @ w
        y = y * 0.3
        if mistake != "no reduction":
            y = cc.replicated_all_reduce(y, "mean" if mistake == "mean" else "add")
        seeds = rs.create_seeds(3, replicas=n)
        y = ops.dropout(y, cut_variable(seeds, "seed", rs.uint32), 0.2)
        ops.scaled_add_(w, x.T @ ops.tanh(y), b=-0.1)
    with rs.Session(ir) as session:
        session.run()


def unusual(how):
    """One weight, with something that is done to it outside the run."""
    n, ir, rng = start()
    first = rng.normal(size=4)
    with ir.main_graph:
        if how == "unequal start":
            w = cut_variable(first + np.arange(n)[:, None].squeeze(0 if n == 1 else ()), "w")
        else:
            w = rs.variable(first * (n if how == "other start" else 1), name="w")
        ops.scaled_add_(
            w, cc.replicated_all_reduce(ops.sin(w), "mean"), b=np.nan if how == "nan" else 0.1
        )
        if how == "extra state" and n > 1:
            ops.add_(rs.variable(np.zeros(4), name="history"), w)
    session = rs.Session(ir)
    for _ in range(3):
        with session:
            session.run()
            if how == "host writes":
                session.write_variable_data(w, session.get_tensor_data(w) / 2)


def half_sum():
    """Partial products that overflow float16, though their sum does not."""
    n, ir, _ = start()
    with ir.main_graph:
        w = cut_variable(shared_out(np.array([300.5, 310.5, -300.25, -310.25])), "w", rs.float16)
        total = cc.replicated_all_reduce(w @ rs.constant(np.full(4 // n, 200), rs.float16))
        ops.add_(rs.variable(0.0, name="total"), ops.cast(total, rs.float32))
    with rs.Session(ir) as session:
        session.run()


def serves_for_ever():
    n, ir, rng = start()
    with ir.main_graph:
        stream = rs.h2d_stream((4 // n, 3), rs.float32, "x")
        send(ops.tanh(ops.host_load(stream)), "y")
    with rs.Session(ir) as session:
        while True:
            session.run({stream: shared_out(rng.normal(size=(4, 3)).astype(np.float32))})


def remote_shards():
    _, ir, rng = start()
    with ir.main_graph, rs.in_sequence():
        buffer = rs.replica_sharded_buffer((7,), rs.float32)
        rs.remote_replica_sharded_variable(rng.normal(size=7), buffer, name="w")
        shard = ops.remote_load(buffer, 0)
        gradient = ops.sin(cc.replicated_all_gather(shard))
        ops.remote_store(buffer, 0, shard - cc.replica_sharded_slice(gradient))
    with rs.Session(ir) as session:
        session.run()


def reduced_in_pairs():
    """The gradient is summed over pairs of replicas, where it should be over all of them."""
    n, ir, rng = start()
    with ir.main_graph:
        w = rs.variable(rng.normal(size=(5, 3)), name="w")
        x = cut_variable(shared_out(rng.normal(size=(8, 5))), "x")
        pairs = ir.replica_grouping(group_size=min(n, 2))
        g = cc.replicated_all_reduce(x.T @ (x @ w), group=pairs)
        ops.scaled_add_(w, ops.tanh(g), b=-0.1)
    with rs.Session(ir) as session:
        session.run()
