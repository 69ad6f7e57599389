"""For each value, the partition of the replicas within which it is provably equal."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import cache, cached_property

from replicasim._analysis.accumulators import local_accumulators
from replicasim._analysis.congruence import join_roles
from replicasim._analysis.partitions import Partition, Partitions
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._ir.grouping import Grouping
from replicasim._ir.op import Op
from replicasim._program.program import Program, VariableSlot

# Where an op over a grouping leaves replicas equal, from where its input is equal.
Rule = Callable[[Partition], Partition]


class Equality:
    """What holds in every run and every iteration. The streams named are taken to be equal.

    Inside a branch, it speaks only of the replicas that take that side. With roles, it speaks
    only of a value's `members`.
    """

    def __init__(self, program: Program, equal_streams: Collection[str] = ()) -> None:
        self.ssa = SsaForm(program, by_region=True)
        if program.roles:
            join_roles(self.ssa)
        self.partitions = partitions = Partitions(program.replicas)
        self._promises: dict[tuple[Grouping, Grouping | None], Partition] = {}
        self._streams = dict.fromkeys(equal_streams, partitions.everywhere)
        for slot in program.inputs:
            within = partitions.of(slot.equal_within) if slot.equal_within else partitions.nowhere
            self._streams.setdefault(slot.name, within)
        self._rules: dict[Op, Rule] = {}
        self._rule_of = {
            value: self._rule(value.step.op, value.step.op.over)
            for value in self.ssa.all
            if value.step and value.step.op.over
        }
        self._assumed: dict[SsaValue, Partition] = {}
        self._settle()

    def assuming(self, assumed: Mapping[SsaValue, Partition]) -> Equality:
        """What would hold if these values were equal within these sets."""
        if not assumed:
            return self
        other = copy(self)
        other._assumed = {**self._assumed, **assumed}
        other._settle()
        return other

    def with_promises_kept(self) -> Equality:
        """What would hold if no variable had drifted apart in an earlier run."""
        broken = (
            s for s in self.promising if not self.holds(self.ssa.fetched[s.name], self.promise(s))
        )
        starts = self.ssa.between_runs
        return self.assuming({v: self.promise(slot) for slot in broken for v in starts[slot.name]})

    @cached_property
    def promising(self) -> list[VariableSlot]:
        """The variables that must stay equal within their groups."""
        exempt = local_accumulators(self.ssa.program)
        return [
            slot
            for slot in self.ssa.program.variables
            if not slot.all_replicas and slot.name not in exempt and slot.name in self.ssa.fetched
        ]

    def __getitem__(self, value: SsaValue) -> Partition:
        return self._known[value]

    def holds(self, value: SsaValue, wanted: Partition) -> bool:
        """Whether a value is equal within each of these sets, on the replicas that have it."""
        return self._known[value] >= wanted.among(value.members)

    def promise(self, slot: VariableSlot) -> Partition:
        """The replicas that are given the same value of a variable, or the same shard of it."""
        key = slot.grouping, slot.shard_grouping
        if key not in self._promises:
            shards = self.partitions.by(map(slot.shard_of, range(slot.grouping.replicas)))
            self._promises[key] = self.partitions.of(slot.grouping) & shards
        return self._promises[key]

    def at_best(self, value: SsaValue) -> Partition:
        """Where a value would be equal if its inputs were equal everywhere."""
        if value.variable:
            return self.promise(value.variable)
        if value.step and value.step.op.stream_read:
            return self._streams[value.step.op.stream_read]
        if value.step and not value.step.op.deterministic:
            return self.partitions.nowhere
        return self.passed_on(value, self.partitions.everywhere)

    def passed_on(self, value: SsaValue, given: Partition) -> Partition:
        """What a value keeps of the equality of one of its inputs."""
        if value.restricts:
            return given.among(value.members, others_apart=False)
        rule = self._rule_of.get(value)
        return rule(given) if rule else given

    def _rule(self, op: Op, grouping: Grouping) -> Rule:
        if op not in self._rules:
            groups = self.partitions.of(grouping)
            shares = [op.made_from(position) for position in range(grouping.size)]
            self._rules[op] = cache(lambda given: given.exchanged(groups, shares))
        return self._rules[op]

    def _settle(self) -> None:
        # Partitions only get finer, and can do so just a few times, so each edge is seldom taken.
        known = self._known = {v: self.at_best(v) for v in self.ssa.all} | self._assumed
        pending = [v for v in known if known[v] is not self.partitions.everywhere]
        while pending:
            value = pending.pop()
            for user in value.users:
                finer = known[user] & self.passed_on(user, known[value])
                if finer is not known[user] and user not in self._assumed:
                    known[user] = finer
                    pending.append(user)
