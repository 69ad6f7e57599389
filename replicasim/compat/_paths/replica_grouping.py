"""PopXL's `popxl.replica_grouping`."""

from replicasim._ir.grouping import ReplicaGrouping

__all__ = ["ReplicaGrouping"]
