"""For each value, the partition of the replicas within which it is provably equal."""

from collections.abc import Callable, Collection
from functools import cache

from replicasim._analysis.congruence import join_roles
from replicasim._analysis.partitions import Partition, Partitions
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._ir.grouping import Grouping
from replicasim._ir.op import Op
from replicasim._program.program import Program, VariableSlot
from replicasim.ops._transfers.host import HostLoad

# Where an op over a grouping leaves replicas equal, from where its input is equal.
Rule = Callable[[Partition], Partition]


class Equality:
    """What holds in every run and every iteration. The streams named are taken to be equal.

    Inside a branch, it speaks only of the replicas that take that side. With roles, it speaks
    only of a value's `members`.
    """

    def __init__(self, program: Program, equal_streams: Collection[str] = ()) -> None:
        self.versions = SsaForm(program)
        if program.roles:
            join_roles(self.versions)
        self.partitions = partitions = Partitions(program.replicas)
        self._promises: dict[tuple[Grouping, Grouping | None], Partition] = {}
        self._streams = dict.fromkeys(equal_streams, partitions.everywhere)
        for slot in program.inputs:
            within = partitions.of(slot.equal_within) if slot.equal_within else partitions.nowhere
            self._streams.setdefault(slot.name, within)
        self._rules: dict[Op, Rule] = {}
        self._rule_of = {
            version: self._rule(version.step.op, version.step.op.over)
            for version in self.versions.all
            if version.step and version.step.op.over
        }
        self._known = {version: self.at_best(version) for version in self.versions.all}
        self._settle()

    def __getitem__(self, version: SsaValue) -> Partition:
        return self._known[version]

    def holds(self, version: SsaValue, wanted: Partition) -> bool:
        """Whether a value is equal within each of these sets, on the replicas that have it."""
        return self._known[version] >= wanted.among(version.members)

    def promise(self, slot: VariableSlot) -> Partition:
        """The replicas that are given the same value of a variable, or the same shard of it."""
        key = slot.grouping, slot.shard_grouping
        if key not in self._promises:
            shards = self.partitions.by(map(slot.shard_of, range(slot.grouping.replicas)))
            self._promises[key] = self.partitions.of(slot.grouping) & shards
        return self._promises[key]

    def at_best(self, version: SsaValue) -> Partition:
        """Where a version would be equal if its inputs were equal everywhere."""
        if version.variable:
            return self.promise(version.variable)
        if version.step and isinstance(version.step.op, HostLoad):
            return self._streams[version.step.op.stream]
        if version.step and not version.step.op.deterministic:
            return self.partitions.nowhere
        return self.passed_on(version, self.partitions.everywhere)

    def passed_on(self, version: SsaValue, given: Partition) -> Partition:
        """What a version keeps of the equality of one of its inputs."""
        if version.restricts:
            return given.among(version.members, others_apart=False)
        rule = self._rule_of.get(version)
        return rule(given) if rule else given

    def _rule(self, op: Op, grouping: Grouping) -> Rule:
        if op not in self._rules:
            groups = self.partitions.of(grouping)
            shares = [op.made_from(position) for position in range(grouping.size)]
            self._rules[op] = cache(lambda given: given.exchanged(groups, shares))
        return self._rules[op]

    def _settle(self) -> None:
        # Partitions only get finer, and can do so just a few times, so each edge is seldom taken.
        known = self._known
        pending = [v for v in known if known[v] is not self.partitions.everywhere]
        while pending:
            version = pending.pop()
            for user in version.users:
                finer = known[user] & self.passed_on(user, known[version])
                if finer is not known[user]:
                    known[user] = finer
                    pending.append(user)
