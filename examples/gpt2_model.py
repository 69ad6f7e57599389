"""GPT-2's network as one replica sees it, with attention and the MLP tensor parallel.

Activations have a row for each token, and are equal within the tensor-parallel group. Attention
and the MLP each lie between two all-reduces: the first acts only on the gradient, the second only
on the value.
"""

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives


def under(prefix, weights):
    """The weights of one part of the network, by their names inside it."""
    return {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}


class Network:
    """The network for sequences of `length` tokens, split over the grouping `group`."""

    def __init__(self, config, group, length):
        self.config, self.group, self.length = config, group, length

    def hidden_states(self, tokens, weights):
        """A row for each of `tokens`, whose last axis is the sequence."""
        x = ops.gather(weights["wte.weight"], tokens) + weights["wpe.weight"][: self.length]
        x = x.reshape((-1, self.config.n_embd))
        layers = [under(f"h.{i}.", weights) for i in range(self.config.n_layer)]
        block = rs.gir().create_graph(self.block, x, **layers[0])
        for layer in layers:
            (x,) = ops.call(block, x, *layer.values())
        return self.norm(x, under("ln_f.", weights))

    def logits(self, hidden, weights):
        # The embedding is tied: autodiff adds this use's gradient to that of the look-up.
        return hidden @ weights["wte.weight"].T

    def loss(self, tokens, targets, **weights):
        logits = self.logits(self.hidden_states(tokens, weights), weights)
        # From probabilities, nll_loss would cap the loss of a token rarer than one in 10 million.
        log_probabilities = logits - ops.logsumexp(logits, axis=1, keepdims=True)
        return ops.nll_loss(log_probabilities, targets.flatten(), log_prob=True)

    def block(self, x, **weights):
        normed = self.norm(x, under("ln_1.", weights))
        x = x + self.attention(normed, under("attn.", weights))
        normed = self.norm(x, under("ln_2.", weights))
        return x + self.mlp(normed, under("mlp.", weights))

    def attention(self, x, weights):
        """Causal self-attention, of which this replica computes its own heads."""
        heads = self.config.n_head // self.group.group_size
        depth = self.config.n_embd // self.config.n_head
        q, k, v = (
            t.reshape((-1, self.length, heads, depth)).transpose((0, 2, 1, 3))
            for t in ops.split(self.column_parallel(x, under("c_attn.", weights)), 3, axis=1)
        )
        future = np.triu(np.full((self.length, self.length), -np.inf), k=1)
        scores = q @ k.transpose((0, 1, 3, 2)) * depth**-0.5 + future
        mixed = (ops.softmax(scores, axis=-1) @ v).transpose((0, 2, 1, 3))
        return self.row_parallel(mixed.reshape((-1, heads * depth)), under("c_proj.", weights))

    def mlp(self, x, weights):
        x = ops.gelu(self.column_parallel(x, under("c_fc.", weights)))
        return self.row_parallel(x, under("c_proj.", weights))

    def column_parallel(self, x, weights):
        """From features that the whole group has to this replica's own."""
        x = collectives.replicated_all_reduce_identical_inputs(x, group=self.group)
        return x @ weights["weight"] + weights["bias"]

    def row_parallel(self, x, weights):
        """Back again. The bias comes after the sum, or it would count once for each member."""
        partial = x @ weights["weight"]
        total = collectives.replicated_all_reduce_identical_grad_inputs(partial, group=self.group)
        return total + weights["bias"]

    def norm(self, x, weights):
        return ops.layer_norm(x, weights["weight"], weights["bias"], self.config.layer_norm_epsilon)
