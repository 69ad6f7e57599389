"""Train the digits classifier in phases, with one layer on the chip at a time.

    replicasim run -n 4 examples/digits_phased.py

A phase loads a layer's weights, and runs all the micro-batches through it. The weights, the
activations and their gradients wait in remote buffers.
"""

from digits_addons import MICRO_BATCHES, train

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import remote


def loss_and_gradient(logits, labels):
    return addons.cross_entropy_with_grad(logits, labels)


def handle(t):
    """A place for each micro-batch's value of a tensor like `t`."""
    return addons.RemoteHandle(addons.batch_serial_buffer(t, MICRO_BATCHES))


class Phase:
    """A layer's graphs over all the micro-batches. It follows the phase `before`, if any."""

    def __init__(self, name, layer, inputs, before):
        factories, graph = layer.create_graph(before.result if before else inputs.images.spec)
        x, self.result = graph.graph.inputs[0], graph.graph.outputs[0]
        self.state_factories, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, grads_required=[x] if before else []
        )
        gradient = addons.recompute_graph(gradient)

        self.y, self.dy = handle(self.result), handle(self.result)
        loads = {x: before.y if before else inputs.images, gradient.graph.inputs[0]: self.dy}
        stores = {self.result: self.y} | ({gradient.graph.outputs[0]: before.dy} if before else {})
        forward, backward = addons.batch_serialise_fwd_and_grad(
            graph, gradient, graph.args, MICRO_BATCHES, loads, {}, stores, io_mode="compute"
        )
        self.forward_graph, self.backward_graph = forward.graph, backward.graph
        self.buffers = addons.named_variable_buffers(factories, shard_over_dict=False)
        self.variables = factories.init_remote(self.buffers, prefix=name)

    def forward(self):
        self.forward_graph.bind(remote.load_remote(self.buffers)).call(0)

    def backward(self, learning_rate):
        weights, arguments = remote.load_remote(self.buffers), self.state_factories.init_zero()
        arguments.update(weights)
        self.backward_graph.bind(arguments).call(0)
        for weight, gradient in weights.to_mapping(arguments.accum).items():
            mean = ops.collectives.replicated_all_reduce(gradient, "mean")
            ops.scaled_add_(weight, mean, b=-learning_rate)
        remote.store_remote(self.buffers, weights)


def build(layers, inputs, outputs, learning_rate):
    phases = []
    for number, layer in enumerate(layers):
        phases.append(Phase(f"layer{number}", layer, inputs, phases[-1] if phases else None))

    last = phases[-1]
    graph = rs.gir().create_graph(loss_and_gradient, last.result, inputs.labels.spec)
    (logits, labels), (loss, d_logits) = graph.inputs, graph.outputs
    head = addons.batch_serialise(
        addons.GraphWithNamedArgs(graph),
        MICRO_BATCHES,
        load_handles={logits: last.y, labels: inputs.labels},
        store_streams={loss: outputs.losses},
        store_buffers={d_logits: last.dy},
        io_mode="compute",
    )

    for phase in phases:
        phase.forward()
    head.graph.call(0)
    for phase in reversed(phases):
        phase.backward(learning_rate)
    return [phase.variables[path] for phase in phases for path in ("w", "b")]


if __name__ == "__main__":
    trained = train(build, __doc__)
