"""Which replica holds which part of GPT-2's weights, and which part of a batch."""

import numpy as np

import replicasim as rs

# The weights that a tensor-parallel group splits: along which axis, and how many matrices lie side
# by side on it. Every other weight is replicated over the group.
SPLITS = {
    "attn.c_attn.weight": (1, 3),  # queries, keys and values
    "attn.c_attn.bias": (0, 3),
    "attn.c_proj.weight": (0, 1),
    "mlp.c_fc.weight": (1, 1),
    "mlp.c_fc.bias": (0, 1),
    "mlp.c_proj.weight": (0, 1),
}


def split_of(name):
    """The entry of SPLITS for a name such as "h.0.mlp.c_fc.bias", or None if it is replicated."""
    return SPLITS.get(name.split(".", 2)[-1])


class Layout:
    """Two groupings at right angles.

    A `tensor` group shares a batch and splits the weights. A `data` group shares a part of the
    weights and splits the batch.
    """

    def __init__(self, ir, tensor_parallel):
        stride = ir.replication_factor // tensor_parallel
        self.tensor = ir.replica_grouping(stride=stride, group_size=tensor_parallel)
        self.data = self.tensor.transpose()

    def variable(self, name, whole):
        """This replica's part of a weight."""
        data, grouping = self._grouped(name, whole)
        return rs.variable(data, name=name, replica_grouping=grouping)

    def sharded_variable(self, name, whole, suffix=""):
        """The same, sharded over the data-parallel group: the variable, and its shard."""
        data, grouping = self._grouped(name, whole)
        return rs.replica_sharded_variable(
            data, name=name + suffix, replica_grouping=grouping, shard_over=self.data.group_size
        )

    def joined(self, name, data):
        """The whole weight, from what a session reads of its variable."""
        if not self._is_grouped(name):
            return data
        axis, matrices = split_of(name)
        pieces = zip(*(np.split(part, matrices, axis) for part in data), strict=True)
        return np.concatenate([piece for matrix in pieces for piece in matrix], axis)

    def for_replicas(self, shares):
        """A stream's data, from one share for each tensor-parallel group."""
        rows = np.asarray(shares)[self.tensor.assignment]
        # A stream has an axis for the replicas only if there are several.
        return rows if len(rows) > 1 else rows[0]

    def _grouped(self, name, whole):
        """A variable's data, and the grouping within which it is equal: None for all replicas."""
        if not self._is_grouped(name):
            return whole, None
        (axis, matrices), parts = split_of(name), self.tensor.group_size
        pieces = np.split(whole, matrices * parts, axis)
        return np.stack([np.concatenate(pieces[k::parts], axis) for k in range(parts)]), self.data

    def _is_grouped(self, name):
        return split_of(name) is not None and self.tensor.group_size > 1
