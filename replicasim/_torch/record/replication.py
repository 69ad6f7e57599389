"""Which ranks form groups, and which of them should hold the same value of each variable."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import combinations

from replicasim._analysis.partitions import numbered
from replicasim._ir.grouping import Grouping
from replicasim._support.ranks import Sets, joined, sets_by
from replicasim._torch.record.trace import Trace, Variable
from replicasim._torch.record.transfers import pipelines


@lru_cache(maxsize=256)
def grouping_with(members: tuple[int, ...], ranks: int) -> Grouping | None:
    """A grouping that has this group: if it can, one of shifted copies, as a device mesh makes."""
    group, labels = sorted(members), dict[int, int]()
    for first in (rank for rank in range(ranks) if rank not in labels):
        labels.update({first + member - group[0]: first for member in group})
    if len(labels) == ranks and {labels[member] for member in group} == {group[0]}:
        sets = sets_by(labels)
        if all(len(each) == len(group) for each in sets):
            return grouping_of(sets, ranks)
    return grouping_of([group], ranks)


def grouping_of(sets: Sets, ranks: int) -> Grouping | None:
    """The grouping with these sets, and the other ranks in order. None if their sizes differ."""
    size = len(sets[0])
    if ranks % size or any(len(members) != size for members in sets):
        return None
    labels = {rank: members[0] for members in sets for rank in members}
    others = [rank for rank in range(ranks) if rank not in labels]
    labels |= {rank: -1 - index // size for index, rank in enumerate(others)}
    return Grouping.from_assignment(ranks, numbered(labels[rank] for rank in range(ranks)))


class Replication:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self._copies: defaultdict[str, dict[int, Variable]] = defaultdict(dict)
        self._modules: defaultdict[tuple[int, str | None], list[Variable]] = defaultdict(list)
        for trace in traces:
            for variable in trace.variables:
                self._copies[variable.name][trace.rank] = variable
                if variable.kind == "parameter" and not variable.is_constant:
                    self._modules[trace.rank, variable.owner].append(variable)
        self._stages = self._find_stages(traces)

    def sets(self, name: str) -> Sets:
        """The ranks on which it starts a step equal. A parameter must also end the step so."""
        copies = self._copies[name]
        first = next(iter(copies.values()))
        if first.kind == "parameter":
            return self._of_parameter(copies)
        owners = self._copies.get(first.owner or "", {}) if first.kind == "state" else {}
        if all(r in owners and owners[r].ref.elements == v.ref.elements for r, v in copies.items()):
            # If its parameter drifts, that is the cause and this only follows.
            within = self._of_parameter(owners)
            return sets_by({r: s[0] for s in within for r in s if r in copies})
        return sets_by({rank: variable.later for rank, variable in copies.items()})

    def stayed_equal(self, name: str) -> bool:
        """Whether it was equal where it should be after each recorded step."""
        copies = self._copies[name]
        return all(len({copies[r].later for r in members}) == 1 for members in self.sets(name))

    def _of_parameter(self, copies: dict[int, Variable]) -> Sets:
        if any(variable.declared for variable in copies.values()):
            return sets_by({rank: v.declared or rank for rank, v in copies.items()})
        keys = {rank: (self._stages[rank], v.piece, v.first) for rank, v in copies.items()}
        sets = sets_by(keys)
        if all(variable.is_constant for variable in copies.values()):
            sets = [part for members in sets for part in self._of_constant(members, copies)]
        return joined(sets, {group for v in copies.values() for group in v.replicas})

    def _of_constant(self, members: list[int], copies: dict[int, Variable]) -> Sets:
        """Zeros are equal whether or not they are split, so the rest of the module decides."""
        keys: dict[int, Hashable] = {}
        for rank in members:
            owner = copies[rank].owner
            others = self._modules[rank, owner]
            keys[rank] = rank if owner is None else tuple((v.first, v.piece) for v in others)
        # The bias of a row-parallel layer is whole though its weight is split, and so stays equal.
        stayed = sets_by({r: copies[r].later for r in members})
        return joined(sets_by(keys), stayed)

    def _find_stages(self, traces: Sequence[Trace]) -> dict[int, int]:
        """Stages may have equal names and equal seeds, but their parameters soon part."""
        chains = pipelines(traces)
        places = {rank: chain.index(rank) for rank, chain in chains.items()}
        longest = max(chains.values(), key=len)
        alike = [(places[a], places[b]) for a, b in combinations(longest, 2) if self._alike(a, b)]
        stages = joined([[place] for place in range(len(longest))], alike)
        stage_of = {place: members[0] for members in stages for place in members}
        return {rank: stage_of[place] for rank, place in places.items()}

    def _alike(self, a: int, b: int) -> bool:
        """Whether most of their parameters stayed equal, as in a ring that passes keys round."""
        pairs = [(c[a], c.get(b)) for c in self._copies.values() if a in c]
        same = [y is not None and x.later == y.later for x, y in pairs if x.kind == "parameter"]
        return 2 * sum(same) > len(same)
