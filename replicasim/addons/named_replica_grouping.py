"""Trees of groupings, and the parts of a grouping that lie within one instance or link domain."""

import json
import os
from collections.abc import Iterable
from typing import Self, TypeVar

from replicasim._ir.context import context
from replicasim._ir.grouping import ReplicaGrouping
from replicasim.addons.dot_tree import DotTree

__all__ = [
    "NamedReplicaGrouping",
    "fill_none_group",
    "get_ild_replica_grouping",
    "get_ild_size_from_popdist",
    "get_instance_replica_grouping",
    "is_cross_ild",
    "is_cross_instance",
]

T = TypeVar("T")
_LARGEST_LINK_DOMAIN = 64


class NamedReplicaGrouping(DotTree[ReplicaGrouping]):
    """A tree of groupings."""

    @classmethod
    def build_groups(cls, names: Iterable[str], value: ReplicaGrouping) -> Self:
        """A tree with one grouping at each of these paths."""
        return cls.from_dict(dict.fromkeys(names, value))


def fill_none_group(rg: ReplicaGrouping | None, none_value: T) -> ReplicaGrouping | T:
    """`rg`, or `none_value` if that is None."""
    return none_value if rg is None else rg


def get_ild_size_from_popdist() -> int:
    """The size of an IPU link domain: from `POPLAR_TARGET_OPTIONS`, or all replicas up to 64."""
    options = json.loads(os.environ.get("POPLAR_TARGET_OPTIONS") or "{}")
    if "ipuLinkDomainSize" in options:
        return int(options["ipuLinkDomainSize"])
    return min(_LARGEST_LINK_DOMAIN, context.ir.replication_factor)


def get_ild_replica_grouping(replica_grouping: ReplicaGrouping | None = None) -> ReplicaGrouping:
    """The grouping with its groups cut down to fit in an IPU link domain."""
    return _restricted(_or_all(replica_grouping), get_ild_size_from_popdist())


def is_cross_ild(replica_grouping: ReplicaGrouping | None) -> bool:
    """Whether a group reaches over more than one IPU link domain."""
    return _span(_or_all(replica_grouping)) > get_ild_size_from_popdist()


def get_instance_replica_grouping(
    replica_grouping: ReplicaGrouping | None = None,
) -> ReplicaGrouping:
    """The grouping with its groups cut down to fit in one instance."""
    grouping = _or_all(replica_grouping)
    return _restricted(grouping, grouping._ir.instance_replication_factor)


def is_cross_instance(replica_grouping: ReplicaGrouping | None) -> bool:
    """Whether a group reaches over more than one instance."""
    grouping = _or_all(replica_grouping)
    return _span(grouping) > grouping._ir.instance_replication_factor


def _or_all(grouping: ReplicaGrouping | None) -> ReplicaGrouping:
    return grouping or context.ir.replica_grouping()


def _span(grouping: ReplicaGrouping) -> int:
    return grouping.group_size * grouping.stride


def _restricted(grouping: ReplicaGrouping, replicas: int) -> ReplicaGrouping:
    if _span(grouping) <= replicas:
        return grouping
    if grouping.stride > replicas:
        raise ValueError(
            f"A grouping of stride {grouping.stride} has no part within {replicas} replicas."
        )
    return grouping._ir.replica_grouping(grouping.stride, replicas // grouping.stride)
