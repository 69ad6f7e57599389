"""GPT-2's two programs: a step of fine-tuning, and the prediction of one token."""

import numpy as np
from gpt2_layout import Layout, split_of
from gpt2_model import Network

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives, var_updates

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Training:
    """A step of sharded Adam, in which each tensor-parallel group takes `share` sequences."""

    def __init__(self, model, replicas, tensor_parallel, *, share, length, learning_rate, clip):
        self.ir = rs.Ir(replication=replicas)
        self.layout = layout = Layout(self.ir, tensor_parallel)
        with self.ir.main_graph:
            self.variables, shards = {}, {}
            for name, whole in model.weights.items():
                self.variables[name], shards[name] = layout.sharded_variable(name, whole)
            # One token more than the model reads, since each token's target is the next.
            self.text = rs.h2d_stream(
                (share, length + 1), rs.int32, name="text", equal_within=layout.tensor
            )
            self.loss = rs.d2h_stream((), rs.float32, name="loss")
            self.norm = rs.d2h_stream((), rs.float32, name="norm")

            network = Network(model.config, layout.tensor, length)
            loss, gradients = loss_and_gradients(network, ops.host_load(self.text), shards, layout)
            norm = global_norm(gradients, layout)
            scale = clip / ops.maximum(norm, rs.constant(clip, rs.float32))
            for name, whole in model.weights.items():
                change = adam_change(name, whole.shape, gradients[name] * scale, layout)
                ops.scaled_add_(shards[name], change, b=-learning_rate)
            ops.host_store(self.loss, loss)
            ops.host_store(self.norm, norm)

    def step(self, session, sequences):
        """Train on a batch. Returns its loss, and the gradient's norm before clipping."""
        shares = np.split(sequences, self.layout.tensor.num_groups)
        outputs = session.run({self.text: self.layout.for_replicas(shares)})
        return float(outputs[self.loss].mean()), float(outputs[self.norm].flat[0])

    def weights(self, session):
        return {
            name: self.layout.joined(name, session.get_tensor_data(variable))
            for name, variable in self.variables.items()
        }


def loss_and_gradients(network, text, shards, layout):
    """This replica's loss on its own text, and its shard of each weight's mean gradient."""
    weights = {
        name: collectives.replicated_all_gather(shard, group=layout.data)
        for name, shard in shards.items()
    }
    tokens, targets = text[:, :-1], text[:, 1:]
    forward = rs.gir().create_graph(network.loss, tokens, targets, **weights)
    backward = rs.transforms.autodiff(forward, grads_required=forward.inputs[2:])
    call = ops.call_with_info(forward, tokens, targets, *weights.values())
    gradients = ops.call(backward.graph, rs.constant(1.0), inputs_dict=backward.inputs_dict(call))
    return call.outputs[0], {
        name: collectives.replicated_reduce_scatter(
            gradient, "mean", layout.data, configure_output_for_replicated_tensor_sharding=True
        )
        for name, gradient in zip(weights, gradients, strict=True)
    }


def global_norm(gradients, layout):
    """The norm of the whole model's gradient, from each replica's shards of it."""
    split = [ops.sumsquare(g) for name, g in gradients.items() if split_of(name)]
    replicated = [ops.sumsquare(g) for name, g in gradients.items() if not split_of(name)]
    # Every member of a tensor-parallel group brings the replicated weights, which count once.
    own = ops.add_n(split) + ops.add_n(replicated) / layout.tensor.group_size
    return ops.sqrt(collectives.replicated_all_reduce(own))


def adam_change(name, shape, gradient, layout):
    """Adam's change to a shard of the weight `name`. The moments are laid out as the weight is."""
    zeros = np.zeros(shape, np.float32)
    _, first = layout.sharded_variable(name, zeros, suffix=".first_moment")
    _, second = layout.sharded_variable(name, zeros, suffix=".second_moment")
    step = rs.variable(0.0, name=f"{name}.step")
    first = var_updates.accumulate_moving_average_(first, gradient, BETA1)
    second = var_updates.accumulate_moving_average_square_(second, gradient, BETA2)
    return var_updates.adam_updater(
        first, second, time_step=step, beta1=BETA1, beta2=BETA2, epsilon=EPSILON
    )


class Prediction:
    """The logits of the token that follows up to `length` others, on one tensor-parallel group."""

    def __init__(self, model, tensor_parallel, length):
        self.ir = rs.Ir(replication=tensor_parallel)
        self.layout = layout = Layout(self.ir, tensor_parallel)
        with self.ir.main_graph:
            weights = {name: layout.variable(name, whole) for name, whole in model.weights.items()}
            self.tokens = rs.h2d_stream((length,), rs.int32, "tokens", equal_within=layout.tensor)
            self.last = rs.h2d_stream((1,), rs.int32, "last", equal_within=layout.tensor)
            self.logits = rs.d2h_stream((1, model.config.vocab_size), rs.float32, "logits")

            network = Network(model.config, layout.tensor, length)
            hidden = network.hidden_states(ops.host_load(self.tokens), weights)
            last = ops.gather(hidden, ops.host_load(self.last))
            ops.host_store(self.logits, network.logits(last, weights))

    def next_logits(self, session, tokens):
        # Shapes are fixed, so the tokens are padded. Attention never looks ahead at the padding.
        padded = np.pad(tokens, (0, self.tokens.shape[0] - len(tokens)))
        inputs = {self.tokens: padded, self.last: [len(tokens) - 1]}
        outputs = session.run({s: self.layout.for_replicas([data]) for s, data in inputs.items()})
        return outputs[self.logits].reshape(-1, self.logits.shape[1])[0]
