"""Programs with roles: a helper for branches, and a small network trained in a 1F1B pipeline."""

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives

WIDTH = 4
RATE = 0.1


def where(condition, body, *variables):
    """Run `body` where the condition holds, on tensors that it takes by reference."""
    ir = rs.gir()
    graph = ir.create_empty_graph()
    with graph:
        body(*(rs.graph_input(v.shape, v.dtype, v.name, True, v.meta_shape) for v in variables))
    ops.conditional(condition, graph, ir.create_empty_graph(), variables)


def on(position, body, *variables, group=None):
    where(ops.equal(ops.replica_index(group), position), body, *variables)


def repeated(count, body, *variables):
    graph = rs.gir().create_empty_graph()
    with graph:
        body(*(rs.graph_input(v.shape, v.dtype, v.name, True, v.meta_shape) for v in variables))
    ops.repeat(graph, count, *variables)


def first_weights(layer):
    return np.random.default_rng(layer).normal(0, 0.5, (2, WIDTH, WIDTH)).astype(np.float32)


def trained(layers, batches):
    """The weights after one step on all these batches, by NumPy."""
    weights = [first_weights(layer).astype(np.float64) for layer in range(layers)]
    x, saved = batches.reshape(-1, WIDTH), []
    for up, down in weights:
        saved.append((x, hidden := np.tanh(x @ up)))
        x = hidden @ down
    g = x
    for (up, down), (x, hidden) in zip(weights[::-1], saved[::-1], strict=True):
        inner = g @ down.T * (1 - hidden**2)
        g_down, g = hidden.T @ g, inner @ up.T
        up -= RATE * x.T @ inner
        down -= RATE * g_down
    return weights


class Pipeline:
    """Layers of `tanh(x @ up) @ down`, with half the sum of the squares of the result as the loss.

    A stage keeps its inputs in a ring, and computes its layers again for the backward pass.
    """

    def __init__(self, stages, micro_batches, dp=1, tp=1, layers=1, without=""):
        self.stages, self.micro_batches, self.without = stages, micro_batches, without
        self.ir = ir = rs.Ir(stages * dp * tp)
        ir.num_host_transfers = micro_batches
        self.tp = ir.replica_grouping(group_size=tp)
        self.dp = ir.replica_grouping(stride=tp, group_size=dp)
        self.pipe = ir.replica_grouping(stride=tp * dp)
        with ir.main_graph:
            self.x = rs.h2d_stream((2, WIDTH), rs.float32, "x", equal_within=self.tp)
            self.y = rs.d2h_stream((2, WIDTH), rs.float32, "y")
            self.weights = [w for layer in range(stages * layers) for w in self._layer(layer, tp)]
            stage = ops.replica_index(self.pipe)
            for s in range(stages):
                own = self.weights[2 * layers * s : 2 * layers * (s + 1)]
                where(ops.equal(stage, s), lambda *own, s=s: self._stage(s, own), *own)

    def _layer(self, layer, tp):
        for name, whole, axis in zip(("up", "down"), first_weights(layer), (1, 0), strict=True):
            data = np.stack(np.split(whole, tp, axis)) if tp > 1 else whole
            yield rs.variable(data, name=f"{name}{layer}", replica_grouping=self.tp.transpose())

    def _summed(self, t, name, group):
        if name == self.without or group.group_size == 1:
            return t
        return collectives.replicated_all_reduce(t, group=group)

    def _forward(self, x, weights, saved):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            saved.append((x, hidden := ops.tanh(x @ up)))
            x = self._summed(hidden @ down, "forward", self.tp)
        return x

    def _backward(self, x, g, weights, sums):
        self._forward(x, weights, saved := [])
        for i, (x, hidden) in reversed(list(enumerate(saved))):
            inner = g @ weights[2 * i + 1].T * (1 - hidden * hidden)
            ops.add_(sums[2 * i], x.T @ inner)
            ops.add_(sums[2 * i + 1], hidden.T @ g)
            g = self._summed(inner @ weights[2 * i].T, "backward", self.tp)
        return g

    def _stage(self, s, weights):
        first, last, depth = s == 0, s == self.stages - 1, self.stages - s
        warm_up = min(depth - 1, self.micro_batches)
        steady, n = self.micro_batches - warm_up, len(weights)
        shape = self.x.shape

        def transfer(t, *pairs):
            t = ops.init(shape, rs.float32) if t is None else t
            return collectives.replicated_permute(t, pairs, self.pipe)

        def receive():
            return ops.host_load(self.x) if first else transfer(None, (s - 1, s))

        def forward(x, ring, head, tail, *rest):
            ops.dynamic_update_(ring, head % depth, x.reshape((1, *shape)), [0], [1], True)
            ops.add_(head, rs.constant(1, rs.uint32))
            return self._forward(x, rest[:n], [])

        def backward(g, ring, head, tail, *rest):
            x = ops.dynamic_slice(ring, tail % depth, [0], [1], True).reshape(shape)
            ops.add_(tail, rs.constant(1, rs.uint32))
            return self._backward(x, g, rest[:n], rest[n:])

        def both(x, *state):
            y = forward(x, *state)
            if last:
                ops.host_store(self.y, y)
            return backward(y if last else transfer(y, (s, s + 1), (s + 1, s)), *state)

        def steady_step(x, *state):
            g = both(x, *state)
            following = receive() if first else transfer(g, (s - 1, s), (s, s - 1))
            ops.var_updates.copy_var_update_(x, following)

        def send_back(g):
            if not first:
                transfer(g, (s, s - 1))

        sums = [ops.init(w.shape, w.dtype) for w in weights]
        counters = [ops.init((1,), rs.uint32) for _ in range(2)]
        state = [ops.init((depth, *shape), rs.float32), *counters, *weights, *sums]
        if not last:
            repeated(warm_up, lambda *t: transfer(forward(receive(), *t), (s, s + 1)), *state)
        if steady:
            repeated(steady - 1, steady_step, x := receive(), *state)
            send_back(both(x, *state))
        if not last:
            repeated(
                warm_up, lambda *t: send_back(backward(transfer(None, (s + 1, s)), *t)), *state
            )
        for w, g in zip(weights, [self._summed(g, "dp", self.dp) for g in sums], strict=True):
            ops.scaled_add_(w, g, b=-RATE)
