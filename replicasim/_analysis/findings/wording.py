"""Groupings and sets of replicas as findings give them: briefly, however many replicas."""

from replicasim._ir.grouping import Grouping
from replicasim._support.words import replica_list

_MOST_LISTED = 8


def described(grouping: Grouping) -> str:
    if len(grouping.table) > 2 * _MOST_LISTED:
        return f"{grouping.count:,} groups of {grouping.size:,}"
    return str(grouping)


def group_argument(grouping: Grouping) -> str:
    if grouping.count == 1:
        return ""
    if grouping.stride is None:
        return ", group=..."
    return f", ir.replica_grouping(stride={grouping.stride}, group_size={grouping.size})"


def some_replicas(members: list[int]) -> str:
    if len(members) <= _MOST_LISTED or members[-1] - members[0] < len(members):
        return replica_list(members)
    return f"{replica_list(members[:_MOST_LISTED])} and {len(members) - _MOST_LISTED:,} more"
