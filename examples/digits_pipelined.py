"""Train the digits classifier in a pipeline over two IPUs of each replica.

    replicasim run -n 4 examples/digits_pipelined.py

IPU 0 holds the first layer, and IPU 1 the others. The first layer's gradient comes two stages after
its forward pass, so its input waits in a stash, and the rest is recomputed.
"""

from digits_addons import MICRO_BATCHES, Stack, train

import replicasim as rs
from replicasim import addons, ops


class Part:
    """Some layers on the current IPU, with their weights and the means of their gradients."""

    def __init__(self, name, layers, x, needs_input_gradient):
        self.factories, graph = Stack(layers).create_graph(x)
        required = graph.graph.inputs[:1] if needs_input_gradient else ()
        state_factories, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, grads_required=required
        )
        if not needs_input_gradient:
            gradient = addons.recompute_graph(gradient)
        self.weights, self.state = self.factories.init(name), state_factories.init_zero()
        self.forward, self.backward = graph.bind(self.weights), gradient.bind(self.state)
        self.grad_info = gradient.grad_graph_info

    def update(self, learning_rate):
        for weight, gradient in self.weights.to_mapping(self.state.accum).items():
            mean = ops.collectives.replicated_all_reduce(gradient, "mean")
            ops.scaled_add_(weight, mean, b=-learning_rate)


def build(layers, inputs, outputs, learning_rate):
    with rs.ipu(0):
        first = Part("first", layers[:1], inputs.images.spec, needs_input_gradient=False)
    with rs.ipu(1):
        rest = Part("rest", layers[1:], first.forward.graph.outputs[0], needs_input_gradient=True)

    with addons.pipelined_execution(MICRO_BATCHES) as pipeline:
        with pipeline.stage(0), rs.ipu(0):
            first_call = first.forward.call_with_info(ops.host_load(inputs.images))
            hidden = first_call.outputs[0].copy_to_ipu(1)
        with pipeline.stage(1), rs.ipu(1):
            call = rest.forward.call_with_info(hidden)
            labels = ops.host_load(inputs.labels)
            loss, d_logits = addons.cross_entropy_with_grad(call.outputs[0], labels)
            ops.host_store(outputs.losses, loss)
            (d_hidden,) = rest.backward.call(d_logits, args=rest.grad_info.inputs_dict(call))
            d_hidden = d_hidden.copy_to_ipu(0)
        with pipeline.stage(2), rs.ipu(0):
            activations = pipeline.stash_and_restore_activations(first_call, first.grad_info)
            first.backward.call(d_hidden, args=activations)

    for ipu, part in enumerate([first, rest]):
        with rs.ipu(ipu):
            part.update(learning_rate)
    return [part.weights[path] for part in (first, rest) for path in part.factories.keys_flat()]


if __name__ == "__main__":
    trained = train(build, __doc__)
