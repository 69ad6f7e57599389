"""The way by which a difference between replicas reaches a value."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from replicasim._analysis.equality import Equality
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue


@dataclass(eq=False, slots=True)
class Provenance:
    """A shortest way from where a difference starts to `value`."""

    value: SsaValue
    before: Provenance | None
    start: SsaValue
    length: int
    # The last reduction on the way, which the difference survived.
    survived: SsaValue | None

    def extended(self, value: SsaValue) -> Provenance:
        step = value.step
        survived = value if step and step.op.reduces_by else self.survived
        return Provenance(value, self, self.start, self.length + 1, survived)

    @property
    def enters_by_condition(self) -> bool:
        """Whether the last move is from a branch's condition to what the branch writes."""
        value = self.value
        return bool(value.branch and self.before and self.before.value is value.inputs[-1])


def provenances(equality: Equality, wanted: Partition) -> dict[SsaValue, Provenance]:
    """One for each value that may differ inside a set of `wanted`, after those it extends."""
    broken = _broken(equality, wanted)
    differing = [v for v in equality.ssa.all if v in broken]
    unreached = set(differing)
    # A scatter or slice makes members differ by design, so it is blamed only if nothing else is.
    sources, makers = [], []
    for v in differing:
        best, own = equality.at_best(v), broken[v]
        if not v.reads and not best >= own:
            sources.append(v)
        if not best & equality.passed_on(v, wanted) >= own:
            makers.append(v)
    # What is left starts where roles meet: at a call that they share, or else at a variable.
    calls = [v for v in differing if v.step and v.step.grouping]
    meetings = [v for v in differing if v.inputs and v.inputs[0].restricts]
    origins: dict[SsaValue, Provenance] = {}
    for starts in (sources, makers, calls, meetings):
        queue = deque(Provenance(v, None, v, 0, None) for v in starts if v in unreached)
        unreached.difference_update(starts)
        while queue:
            provenance = queue.popleft()
            origins[provenance.value] = provenance
            for user in provenance.value.users:
                if user in unreached:
                    unreached.remove(user)
                    queue.append(provenance.extended(user))
    return origins


def _broken(equality: Equality, wanted: Partition) -> dict[SsaValue, Partition]:
    """The values that may differ, each with the sets within which it should not."""
    values = (v for v in equality.ssa.all if not equality.holds(v, wanted))
    broken = {v: wanted.among(v.members) for v in values}
    # What several roles compute alike may differ between them, though within none of them.
    pending = [v for v in broken if v.restricts]
    for value in pending:
        for given in value.inputs:
            if given not in broken and not equality[given] >= broken[value]:
                broken[given] = broken[value]
                pending.append(given)
    return broken


def last_stretch(provenance: Provenance) -> Iterator[Provenance]:
    """From the end back to the gradient, through the optimiser's elementwise arithmetic."""
    here: Provenance | None = provenance
    while here:
        yield here
        step = here.value.step
        if step and not (step.op.elementwise or step.op.over or step.op.remote_buffer):
            return
        here = here.before
