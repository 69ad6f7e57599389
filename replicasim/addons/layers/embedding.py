"""The embedding table."""

import numpy as np

from replicasim import ReplicaGrouping, Tensor, dtypes, ops
from replicasim._support.arrays import Array
from replicasim.addons.layers._parameters import add_random
from replicasim.addons.module import Module

__all__ = ["Embedding"]

_ROWS_MULTIPLE = 16


class Embedding(Module):
    """A table of which each group of `replica_grouping` holds a run of the rows.

    With several shards, subtract the shard's entry of `offsets` from the indices first, and sum the
    results over the shards afterwards.
    """

    def __init__(
        self,
        dtype: dtypes.dtype,
        vocab_size: int,
        hidden_size: int,
        axis: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.dtype, self.vocab_size, self.hidden_size = dtype, vocab_size, hidden_size
        self.axis, self.replica_grouping = axis, replica_grouping
        self.n_shards = replica_grouping.num_groups if replica_grouping else 1
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards)
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    def build(self, indices: Tensor) -> Tensor:
        """The entries at `indices`. Those out of range give zeros."""
        shape = self.vocab_shard_size, self.hidden_size
        self.weight = add_random(self, "weight", shape, self.dtype, self.replica_grouping)
        return ops.gather(self.weight, indices, self.axis, zero_OOR=True)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """The rows in each shard: its share of the vocabulary, rounded up to a multiple of 16."""
        return -(-vocab_size // (n_shards * _ROWS_MULTIPLE)) * _ROWS_MULTIPLE

    @staticmethod
    def get_offsets(vocab_size: int, n_shards: int) -> Array:
        """Each shard's first index."""
        return np.arange(n_shards) * Embedding.get_vocab_shard_size(vocab_size, n_shards)
