"""Partitions of the replicas into sets whose values are known to be equal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, repeat

from replicasim._ir.grouping import Grouping
from replicasim._ir.traffic import Share
from replicasim._support.ranks import sets_by


@dataclass(eq=False)
class Partition:
    """One object stands for each partition and remembers what was worked out from it.

    A program meets few partitions, so only their first uses cost time that grows with the replicas.
    """

    # The set of each replica. Sets are numbered by first appearance.
    labels: tuple[int, ...]
    _family: Partitions = field(repr=False)
    _meets: dict[Partition, Partition] = field(default_factory=dict, repr=False)
    _least: dict[frozenset[int] | None, list[int]] = field(default_factory=dict, repr=False)
    _restricted: dict[tuple[frozenset[int], bool], Partition] = field(
        default_factory=dict, repr=False
    )

    @cached_property
    def sets(self) -> list[list[int]]:
        return sets_by(dict(enumerate(self.labels)))

    @cached_property
    def positions(self) -> Partition:
        """The partition that joins the k-th members of all these sets."""
        position = {replica: k for members in self.sets for k, replica in enumerate(members)}
        return self._family.by(position[replica] for replica in range(len(self.labels)))

    @cached_property
    def by_position(self) -> list[tuple[int, ...]]:
        """The first members of these sets, then the second, and so on. They are of one size."""
        return list(zip(*self.sets, strict=True))

    @cached_property
    def grouping(self) -> Grouping | None:
        """The grouping with these sets, if they are of one size."""
        if len(set(map(len, self.sets))) > 1:
            return None
        return Grouping.from_assignment(len(self.labels), self.labels)

    def overlaps(self, other: Partition) -> bool:
        """Whether any two replicas are together in both."""
        return self & other is not self._family.nowhere

    def across(self, equal: Partition) -> Partition:
        """The groups over which to reduce what is `equal`, to make it equal within these sets."""
        return self & (self & equal).positions

    def least_set(self, members: frozenset[int] | None) -> list[int]:
        """The smallest set that the `members` form."""
        if members not in self._least:
            sets = (s for s in self.among(members).sets if members is None or s[0] in members)
            self._least[members] = min(sets, key=len)
        return self._least[members]

    def __and__(self, other: Partition) -> Partition:
        """Replicas that are together in both."""
        if other not in self._meets:
            self._meets[other] = self._family.by(zip(self.labels, other.labels, strict=True))
        return self._meets[other]

    def __ge__(self, other: Partition) -> bool:
        """Whether replicas that are together in `other` are always together here."""
        return self & other is other

    def exchanged(self, groups: Partition, shares: Sequence[Share]) -> Partition:
        """What is equal after each group's members take these shares of inputs that are so."""
        # A pipeline asks this anew for each stage, so all the groups are done at once.
        columns = [[*map(self.labels.__getitem__, members)] for members in groups.by_position]
        inputs: defaultdict[Hashable, int] = defaultdict(count().__next__)
        # Most collectives give all members the same sources, which are then read once.
        seen: dict[Sequence[int], list[int]] = {(): [-1] * len(groups.sets)}
        keys: dict[int, Hashable] = {}
        for members, (sources, part) in zip(groups.by_position, shares, strict=True):
            if sources not in seen:
                given = zip(*(columns[source] for source in sources), strict=True)
                seen[sources] = [*map(inputs.__getitem__, given)]
            keys.update(zip(members, zip(seen[sources], repeat(part)), strict=True))
        return self._family.by(map(keys.__getitem__, range(len(self.labels))))

    def among(self, members: frozenset[int] | None, others_apart: bool = True) -> Partition:
        """The same on `members`. Each other replica is alone, or else they are all one set."""
        if members is None:
            return self
        if (key := (members, others_apart)) not in self._restricted:
            self._restricted[key] = self._family.by(
                label if replica in members else -1 - replica * others_apart
                for replica, label in enumerate(self.labels)
            )
        return self._restricted[key]

    def first_split(self, other: Partition) -> list[int]:
        """The first of these sets that `other` does not keep together."""
        return next(s for s in self.sets if len({other.labels[replica] for replica in s}) > 1)


class Partitions:
    """Makes the partitions of one count of replicas."""

    def __init__(self, replicas: int) -> None:
        self._by_labels: dict[tuple[int, ...], Partition] = {}
        self._by_grouping: dict[Grouping, Partition] = {}
        self.everywhere = self.by([0] * replicas)
        self.nowhere = self.by(range(replicas))

    def by(self, keys: Iterable[Hashable]) -> Partition:
        """The partition that joins replicas with equal keys."""
        labels = numbered(keys)
        return self._by_labels.setdefault(labels, Partition(labels, self))

    def of(self, grouping: Grouping) -> Partition:
        partition = self._by_grouping.get(grouping)
        if partition is None:
            partition = self._by_grouping[grouping] = self.by(grouping.assignment)
        return partition


def numbered(keys: Iterable[Hashable]) -> tuple[int, ...]:
    """A number for each key, by first appearance."""
    numbers: defaultdict[Hashable, int] = defaultdict(count().__next__)
    return tuple(map(numbers.__getitem__, keys))
