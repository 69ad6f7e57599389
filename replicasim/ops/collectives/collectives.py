"""PopXL's `popxl.ops.collectives.collectives`."""

from dataclasses import dataclass
from enum import Enum

from replicasim.ops.collectives._reduction import CollectiveOps, to_collective_op

__all__ = ["CollectiveOps", "CommGroup", "CommGroupType", "to_collective_op"]


class CommGroupType(Enum):
    """PopART's kinds of group, as names only. Collectives take a `ReplicaGrouping`."""

    All = 0
    Consecutive = 1
    Orthogonal = 2
    Ungrouped = 3


@dataclass(frozen=True)
class CommGroup:
    """PopART's older form of a grouping. It can be imported, but ops take a `ReplicaGrouping`."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0
