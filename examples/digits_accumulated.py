"""Train the digits classifier data parallel, accumulating the gradients of micro-batches.

    replicasim run -n 4 examples/digits_accumulated.py

A loop folds each micro-batch's gradients into their means, and one merged all-reduce follows it.
"""

from digits_addons import MICRO_BATCHES, Stack, train

import replicasim as rs
from replicasim import addons, ops


def mean_gradients(forward, weights, inputs, outputs):
    """This replica's mean gradient of each weight over its micro-batches."""
    state_factories, backward = addons.autodiff_with_accumulation(forward, forward.args.tensors)
    state = state_factories.init_zero()
    shared = [*weights.values_flat(), *state.values_flat()]

    def micro_batch(*tensors: rs.TensorByRef):
        own = dict(zip(shared, tensors, strict=True))
        call = forward.bind(weights.remap(own)).call_with_info(ops.host_load(inputs.images))
        labels = ops.host_load(inputs.labels)
        loss, d_logits = addons.cross_entropy_with_grad(call.outputs[0], labels)
        ops.host_store(outputs.losses, loss)
        activations = backward.grad_graph_info.inputs_dict(call)
        backward.bind(state.remap(own)).call(d_logits, args=activations)

    ops.repeat(rs.gir().create_graph(micro_batch, *shared), MICRO_BATCHES, *shared)
    return state.accum


def build(layers, inputs, outputs, learning_rate):
    factories, forward = Stack(layers).create_graph(inputs.images.spec)
    weights = factories.init()
    gradients = mean_gradients(forward, weights, inputs, outputs)
    for weight, gradient in weights.to_mapping(gradients).items():
        mean = ops.collectives.replicated_all_reduce(gradient, "mean")
        ops.scaled_add_(weight, mean, b=-learning_rate)
    return [weights[path] for path in factories.keys_flat()]


if __name__ == "__main__":
    trained = train(build, __doc__)
