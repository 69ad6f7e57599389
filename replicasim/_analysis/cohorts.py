"""The replicas that behave alike, and the links on which their calls meet those of others.

Replicas that are placed alike, such as a stage's data-parallel copies, form a cohort, which can be
played as one process.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from replicasim._analysis.partitions import numbered
from replicasim._analysis.rendezvous import Channel
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Program, Role, Step, groupings_in, joined_groups, walk

# The groupings whose groups, joined, call MPI together.
_Key = tuple[Grouping, ...]
Pairs = Sequence[tuple[int, int]]


@dataclass(eq=False, kw_only=True)
class Link(Channel):
    cohorts: Sequence[Cohort]
    # For a transfer, whose cohorts are its source and its destination.
    pair: tuple[int, int] | None


@dataclass(eq=False)
class Cohort:
    role: Role
    members: list[int]


class Cohorts:
    """The cohorts of a program that has roles."""

    def __init__(self, program: Program) -> None:
        self._links: dict[Hashable, Link] = {}
        self._keys = {
            step: key
            for part in program.by_role()
            for step in walk(part.steps)
            if (step.blocks or step.grouping) and (key := groupings_in([step]))
        }
        self._find_cohorts(program)

    def __iter__(self) -> Iterator[Cohort]:
        return iter(dict.fromkeys(self._cohort_of))

    def communicates(self, step: Step) -> bool:
        """Whether the step calls MPI, or holds one that does."""
        return step in self._keys

    def _find_cohorts(self, program: Program) -> None:
        """Split the roles until a cohort's members all have the same cohorts around them."""
        self._groups: dict[_Key, list[list[int]]] = {}
        transfers: dict[Grouping, None] = {}
        for step, key in self._keys.items():
            if key not in self._groups and step.op.repeats is None:
                self._groups[key] = joined_groups(key)
            if step.op.rounds is not None:
                transfers[key[0]] = None
        role_of = {replica: role for role in program.roles for replica in role.members}
        replicas = range(program.replicas)
        labels = numbered((role_of[r], *(g.position_of(r) for g in transfers)) for r in replicas)
        while True:
            # For each key, each replica's group, and a number that groups made up alike share.
            self._around: dict[_Key, dict[int, tuple[int, list[int]]]] = {}
            for key, groups in self._groups.items():
                kinds = numbered(tuple(labels[r] for r in group) for group in groups)
                self._around[key] = {
                    r: pair for pair in zip(kinds, groups, strict=True) for r in pair[1]
                }
            finer = numbered(
                (labels[r], *(around[r][0] for around in self._around.values())) for r in replicas
            )
            if finer == labels:
                break
            labels = finer
        cohorts = {label: Cohort(role_of[r], []) for r, label in enumerate(labels)}
        self._cohort_of = [cohorts[label] for label in labels]
        for replica, cohort in enumerate(self._cohort_of):
            cohort.members.append(replica)

    def links(self, step: Step, pairs: Pairs | None, cohort: Cohort) -> Iterator[Link]:
        """The link of a collective or a vote, or one for each of `pairs` that names the cohort."""
        key, replica = self._keys[step], cohort.members[0]
        kind, group = self._around[key][replica]
        position = key[0].position_of(replica)
        for pair in [None] if pairs is None else (pair for pair in pairs if position in pair):
            if (name := (key, kind, pair)) not in self._links:
                members = [group[position] for position in pair] if pair else group
                cohorts = list(dict.fromkeys(self._cohort_of[member] for member in members))
                self._links[name] = Link(len(cohorts), cohorts=cohorts, pair=pair)
            yield self._links[name]
