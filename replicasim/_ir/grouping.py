"""Ways to divide the replicas into groups of equal size."""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from replicasim._ir.context import context

if TYPE_CHECKING:
    from replicasim._ir.ir import Ir


@dataclass(frozen=True)
class Grouping:
    """A grouping as plain data. Equal groupings are equal values.

    One that a stride describes holds no table, so it costs the same at any replica count.
    """

    replicas: int
    size: int
    stride: int | None
    table: tuple[int, ...] = ()

    @staticmethod
    def strided(replicas: int, stride: int = 1, size: int | None = None) -> Grouping:
        stride = operator.index(stride)
        if stride < 1:
            raise ValueError(f"A grouping's stride must be at least 1, not {stride}.")
        if size is None and replicas % stride:
            raise ValueError(f"A stride of {stride} does not divide the {replicas} replicas.")
        size = replicas // stride if size is None else operator.index(size)
        if size < 1:
            raise ValueError(f"A grouping's group size must be at least 1, not {size}.")
        if size == 1:
            stride = 1
        if replicas % (stride * size):
            raise ValueError(
                f"Stride {stride} times group size {size} is {stride * size}, "
                f"which does not divide the {replicas} replicas."
            )
        return Grouping(replicas, size, stride)

    @staticmethod
    def from_assignment(replicas: int, assignment: Iterable[int]) -> Grouping:
        table = tuple(map(operator.index, assignment))
        if len(table) != replicas:
            raise ValueError(f"The assignment has {len(table)} entries for {replicas} replicas.")
        sizes = Counter(table)
        if list(sizes) != list(range(len(sizes))):
            raise ValueError(
                f"Groups must be numbered 0, 1, ... by first appearance, not {list(sizes)}."
            )
        if len(set(sizes.values())) > 1:
            raise ValueError(f"Groups must be equal in size, not {list(sizes.values())}.")
        size = sizes[0]
        stride = table.index(0, 1) if size > 1 else 1
        strided = Grouping(replicas, size, stride)
        if replicas % (stride * size) == 0 and strided.assignment == table:
            return strided
        return Grouping(replicas, size, None, table)

    @property
    def count(self) -> int:
        return self.replicas // self.size

    def group_of(self, replica: int) -> int:
        if self.stride is None:
            return self.table[replica]
        return replica // (self.stride * self.size) * self.stride + replica % self.stride

    def position_of(self, replica: int) -> int:
        """Which member of its group a replica is."""
        if self.stride is None:
            return bisect_left(self.groups[self.table[replica]], replica)
        return replica // self.stride % self.size

    @cached_property
    def assignment(self) -> tuple[int, ...]:
        return tuple(map(self.group_of, range(self.replicas)))

    @cached_property
    def groups(self) -> list[list[int]]:
        """The members of each group, in rising order."""
        return _groups(self)

    def transpose(self) -> Grouping:
        if self.stride == 1:
            return Grouping.strided(self.replicas, self.size, self.count)
        if self.stride == self.count:
            return Grouping.strided(self.replicas, 1, self.count)
        return Grouping.from_assignment(self.replicas, map(self.position_of, range(self.replicas)))

    @cached_property
    def strided_part(self) -> Grouping:
        """The strided grouping with the largest groups that each lie inside one of these."""
        if self.stride is not None:
            return self
        gap = min(b - a for group in self.groups for a, b in pairwise(group))
        for size in range(self.size, 1, -1):
            if self.size % size == 0 and self.replicas % (gap * size) == 0:
                part = Grouping(self.replicas, size, gap)
                if all(len({self.table[r] for r in group}) == 1 for group in part.groups):
                    return part
        return Grouping(self.replicas, 1, 1)

    def runs(self, size: int) -> Grouping:
        """Each group cut into runs of `size` members, which are strided if they can be."""
        part = self.strided_part
        if part.stride and part.size % size == 0:
            return Grouping.strided(self.replicas, part.stride, size)
        numbers: dict[tuple[int, int], int] = {}
        runs = ((self.table[r], self.position_of(r) // size) for r in range(self.replicas))
        return Grouping.from_assignment(
            self.replicas, (numbers.setdefault(run, len(numbers)) for run in runs)
        )

    def __str__(self) -> str:
        if self.size == self.replicas:
            return f"all {self.replicas}"
        if self.stride is None:
            return f"assignment {list(self.table)}"
        return f"stride {self.stride}, size {self.size}"


# A model makes an equal grouping for each of its thousands of variables.
@lru_cache(maxsize=32)
def _groups(grouping: Grouping) -> list[list[int]]:
    groups: list[list[int]] = [[] for _ in range(grouping.count)]
    for replica, group in enumerate(grouping.assignment):
        groups[group].append(replica)
    return groups


class ReplicaGrouping:
    """A division of an Ir's replicas into groups. `Ir.replica_grouping` makes one."""

    _ir: Ir
    _grouping: Grouping

    def __init__(self) -> None:
        raise RuntimeError("A ReplicaGrouping cannot be constructed. Use ir.replica_grouping().")

    @classmethod
    def _create(cls, ir: Ir, grouping: Grouping) -> ReplicaGrouping:
        self = object.__new__(cls)
        self._ir, self._grouping = ir, grouping
        return self

    @property
    def group_size(self) -> int:
        """The number of replicas in each group."""
        return self._grouping.size

    @property
    def num_groups(self) -> int:
        """The number of groups."""
        return self._grouping.count

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        return list(self._grouping.assignment)

    @property
    def is_const(self) -> bool:
        """Whether one stride describes the grouping."""
        return self._grouping.stride is not None

    @property
    def stride(self) -> int:
        """The gap between a group's members. Raises `NotImplementedError` unless `is_const`."""
        if self._grouping.stride is None:
            raise NotImplementedError(f"No one stride describes {self}.")
        return self._grouping.stride

    def transpose(self) -> ReplicaGrouping:
        """The grouping whose group `k` holds the `k`-th member of each of these groups."""
        return self._create(self._ir, self._grouping.transpose())

    @property
    def const_rg(self) -> ReplicaGrouping:
        """The strided grouping with the fewest groups that each lie inside one of these."""
        return self if self.is_const else self._create(self._ir, self._grouping.strided_part)

    @property
    def to_device_map(self) -> list[int] | None:
        """For each group of `const_rg`, the group here that holds it; None if strided."""
        if self.is_const:
            return None
        return [self._grouping.group_of(group[0]) for group in self._grouping.strided_part.groups]

    @property
    def to_host_map(self) -> list[int] | None:
        """For each group here, the first group of `const_rg` inside it; None if strided."""
        if self.is_const:
            return None
        return [self._grouping.strided_part.group_of(group[0]) for group in self._grouping.groups]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ReplicaGrouping)
            and self._ir is other._ir
            and self._grouping == other._grouping
        )

    def __hash__(self) -> int:
        return hash((self._ir, self._grouping))

    def __repr__(self) -> str:
        if not self.is_const:
            return f"ReplicaGrouping(assignment={self.assignment})"
        return (
            f"ReplicaGrouping(num_replicas={self._grouping.replicas}, stride={self.stride}, "
            f"group_size={self.group_size}, num_groups={self.num_groups})"
        )


def plain_grouping(ir: Ir, grouping: ReplicaGrouping | None) -> Grouping | None:
    """A user's grouping argument as plain data. None, meaning all replicas, stays None."""
    if grouping is None:
        return None
    if not isinstance(grouping, ReplicaGrouping):
        raise TypeError(f"Expected a grouping from ir.replica_grouping(), not {grouping!r}.")
    if grouping._grouping.replicas != ir.replication_factor:
        raise ValueError(
            f"The grouping is of {grouping._grouping.replicas} replicas, "
            f"but the Ir has {ir.replication_factor}."
        )
    return grouping._grouping


def grouping_of(group: ReplicaGrouping | None) -> Grouping:
    """As `plain_grouping` for the current Ir, with None as one group of its present replicas."""
    ir = context.ir
    return plain_grouping(ir, group) or Grouping.strided(ir.replication_factor)
