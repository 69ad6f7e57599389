"""The tensor-parallel network of `phased_gpt.py`, as modules.

Each member of a tensor-parallel group has some of the heads, of the MLP's features and of the
vocabulary. Activations are matrices with a row for each position of the micro-batch.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons.layers import Embedding, LayerNorm, Linear
from replicasim.addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from replicasim.addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from replicasim.addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants


@dataclass(frozen=True)
class Config:
    layers: int = 2
    hidden: int = 32
    heads: int = 4
    vocab: int = 64
    seq: int = 8
    dtype: rs.dtype = rs.float32
    tensor_parallel: int = 2
    # A step's sequences, over all replicas, and those that a replica works on at once.
    batch: int = 8
    micro_batch: int = 2
    loss_scaling: float = 1.0


class TensorParallel(addons.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.tp = config, config.tensor_parallel
        # Replicas that are `tp` apart hold the same part of a weight, and see different data.
        self.same_part = rs.gir().replica_grouping(stride=self.tp)
        self.same_data = self.same_part.transpose()

    def enter(self, x):
        return replicated_all_reduce_identical_inputs(x, group=self.same_data)

    def leave(self, x):
        return replicated_all_reduce_identical_grad_inputs(x, group=self.same_data)

    def from_own_first(self, words):
        share = Embedding.get_vocab_shard_size(self.config.vocab, self.tp)
        return words - ops.replica_index(self.same_data) * share

    def linear(self, features, bias=True):
        return Linear(features, bias, replica_grouping=self.same_part)


class Embeddings(TensorParallel):
    def __init__(self, config):
        super().__init__(config)
        self.word = Embedding(
            config.dtype, config.vocab, config.hidden, replica_grouping=self.same_part
        )

    def build(self, words):
        return self.leave(self.word(self.from_own_first(words)))


class Attention(TensorParallel):
    def __init__(self, config):
        super().__init__(config)
        self.q, self.k, self.v = (self.linear(config.hidden // self.tp, False) for _ in range(3))
        self.output = self.linear(config.hidden, bias=False)

    def build(self, x):
        c = self.config
        size = c.hidden // c.heads
        sin, cos = trig_table_constants(c.seq, size, dtype=c.dtype)
        x = self.enter(x)
        q, k, v = (f(x).reshape((c.micro_batch, c.seq, -1, size)) for f in (self.q, self.k, self.v))
        q, k = (rotary_pos_embed(t, sin, cos) for t in (q, k))
        scores = q.transpose((0, 2, 1, 3)) @ k.transpose((0, 2, 3, 1)) * size**-0.5
        future = rs.constant(np.triu(np.full((c.seq, c.seq), -1e4), 1), c.dtype, "mask")
        mixed = ops.softmax(scores + future, axis=-1) @ v.transpose((0, 2, 1, 3))
        return self.leave(self.output(mixed.transpose((0, 2, 1, 3)).reshape((x.shape[0], -1))))


class FeedForward(TensorParallel):
    def __init__(self, config):
        super().__init__(config)
        self.up = self.linear(4 * config.hidden // self.tp)
        self.down = self.linear(config.hidden, bias=False)

    def build(self, x):
        y = self.leave(self.down(ops.gelu(self.up(self.enter(x)))))
        # After the all-reduce, or each member would add it.
        return y + self.add_variable_input("bias", partial(np.zeros, y.shape[-1]), y.dtype)


class Layer(addons.Module):
    def __init__(self, config):
        super().__init__()
        self.norm_1, self.attention = LayerNorm(), Attention(config)
        self.norm_2, self.mlp = LayerNorm(), FeedForward(config)

    def build(self, x):
        x = x + self.attention(self.norm_1(x))
        return x + self.mlp(self.norm_2(x))


class Loss(TensorParallel):
    def __init__(self, config):
        super().__init__(config)
        self.norm = LayerNorm()
        self.logits = self.linear(Embedding.get_vocab_shard_size(config.vocab, self.tp), False)

    def build(self, x, labels):
        logits = self.logits(self.enter(self.norm(x)))
        labels = self.from_own_first(labels)
        return cross_entropy_sharded_loss(logits, labels, replica_grouping=self.same_data)


class LossAndGradient(TensorParallel):
    """The head's forward and backward passes as one phase, so that its logits are never stored."""

    def build(self, x, labels):
        factories, loss = Loss(self.config).create_graph(x, labels)
        accumulators, backward = addons.autodiff_with_accumulation(
            loss,
            loss.args.tensors,
            grads_required=loss.graph.inputs[:1],
            replica_groupings=factories.replica_groupings,
        )
        site = loss.bind(self.add_variable_inputs("fwd", factories)).call_with_info(x, labels)
        (dx,) = backward.bind(self.add_variable_inputs("bwd", accumulators)).call(
            rs.constant(self.config.loss_scaling, x.dtype),
            args=backward.grad_graph_info.inputs_dict(site),
        )
        return site.outputs[0], dx
