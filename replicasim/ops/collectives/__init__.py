"""Ops across replicas. A group's members are always taken in rising replica order."""

from replicasim.ops.collectives._all_to_all import replicated_all_to_all
from replicasim.ops.collectives._broadcast import replicated_broadcast
from replicasim.ops.collectives._gather import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_slice,
)
from replicasim.ops.collectives._local import (
    all_reduce,
    all_reduce_identical_grad_inputs,
    all_reduce_identical_inputs,
)
from replicasim.ops.collectives._permute import replicated_permute
from replicasim.ops.collectives._reduce import (
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
    replicated_reduce_scatter,
)
from replicasim.ops.collectives.collectives import CollectiveOps, CommGroup, CommGroupType

__all__ = [
    "CollectiveOps",
    "CommGroup",
    "CommGroupType",
    "all_reduce",
    "all_reduce_identical_grad_inputs",
    "all_reduce_identical_inputs",
    "replica_sharded_slice",
    "replicated_all_gather",
    "replicated_all_reduce",
    "replicated_all_reduce_",
    "replicated_all_reduce_identical_grad_inputs",
    "replicated_all_reduce_identical_inputs",
    "replicated_all_to_all",
    "replicated_broadcast",
    "replicated_permute",
    "replicated_reduce_scatter",
    "replicated_slice",
]
