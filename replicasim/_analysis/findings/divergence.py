"""Findings about values that may differ where they must be equal."""

from collections.abc import Iterator
from dataclasses import dataclass

from replicasim._analysis.accumulators import local_accumulators
from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.provenance import Provenance, provenances
from replicasim._analysis.findings.wording import described, group_argument, some_replicas
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._program.program import VariableSlot, walk
from replicasim._support.source import Source


@dataclass(eq=False)
class _Fault:
    code: str
    tensor: str
    source: Source
    provenance: Provenance
    wanted: Partition
    # The first line of the message, and how to fix it if the difference was not meant.
    headline: str
    remedy: str
    alternative: str | None = None


def divergences(equality: Equality) -> Iterator[Finding]:
    """The faults that have causes of their own, then those that follow from one of them."""
    search = _Search(equality)
    faults = [*search.variables(), *search.slices(), *search.branches()]
    causes = _causes(faults, search.origins)
    for fault in sorted(faults, key=lambda fault: causes[fault] is not fault):
        cause = causes[fault]
        if cause is fault:
            lines = list(_explanation(fault, search))
        else:
            lines = [
                f"This follows from the difference that reaches '{cause.tensor}' ({cause.source}). "
                "Fix that first."
            ]
        yield finding(fault.code, fault.tensor, fault.source, fault.headline, *lines)


class _Search:
    def __init__(self, equality: Equality) -> None:
        self.equality, self.ssa = equality, equality.ssa
        self.origins: dict[Partition, dict[SsaValue, Provenance]] = {}
        self._splits: dict[tuple[Partition, Partition], str] = {}

    def _provenance(self, value: SsaValue, wanted: Partition) -> Provenance | None:
        if self.equality.holds(value, wanted):
            return None
        if wanted not in self.origins:
            self.origins[wanted] = provenances(self.equality, wanted)
        return self.origins[wanted][value]

    def start_of(self, fault: _Fault) -> SsaValue:
        """Where the part of a difference starts that the reductions on its way do not remove."""
        provenance, wanted = fault.provenance, fault.wanted
        while (reduction := provenance.survived) and reduction.step and reduction.step.grouping:
            across = wanted & self.equality.partitions.of(reduction.step.grouping).positions
            earlier = None if across is wanted else self._provenance(reduction.inputs[0], across)
            if earlier is None:
                break
            provenance, wanted = earlier, across
        return provenance.start

    def _where(self, provenance: Provenance, wanted: Partition) -> str:
        wanted = wanted.among(provenance.value.members)
        key = wanted, self.equality[provenance.value]
        if key not in self._splits:
            self._splits[key] = some_replicas(wanted.first_split(key[1]))
        return self._splits[key]

    def variables(self) -> Iterator[_Fault]:
        exempt = local_accumulators(self.ssa.program)
        for slot in self.ssa.program.variables:
            if slot.all_replicas or slot.name in exempt or slot.name not in self.ssa.fetched:
                continue
            wanted = self.equality.promise(slot)
            if provenance := self._provenance(self.ssa.fetched[slot.name], wanted):
                what = "a shard of variable" if slot.reorder else "variable"
                group = ", group=..." if slot.reorder else group_argument(slot.grouping)
                yield _Fault(
                    "diverging-variable",
                    slot.name,
                    _first_write(provenance, slot),
                    provenance,
                    wanted,
                    f"{what} '{slot.name}' should be equal on {self._where(provenance, wanted)}, "
                    "but its update may differ between them.",
                    "Reduce the gradient first: "
                    f'ops.collectives.replicated_all_reduce(grad, "mean"{group}).',
                    "If the variable is meant to differ, give it a replica_grouping, or "
                    'retrieval_mode="all_replicas".',
                )

    def slices(self) -> Iterator[_Fault]:
        for value in self.ssa.all:
            if (step := value.step) and step.op.cuts and step.op.over and not step.op.traffic:
                name, wanted = step.inputs[0].name, self.equality.partitions.of(step.op.over)
                if provenance := self._provenance(value.inputs[0], wanted):
                    yield _Fault(
                        "unreduced-slice",
                        name,
                        step.source,
                        provenance,
                        wanted,
                        f"{step.op.label} cuts up '{name}', which may differ between "
                        f"{self._where(provenance, wanted)}, so the parts do not make one tensor.",
                        "All-reduce it first, or reduce and cut it in one step with "
                        "ops.collectives.replicated_reduce_scatter.",
                    )

    def branches(self) -> Iterator[_Fault]:
        for branch, condition in self.ssa.conditions.items():
            for step in walk([branch]):
                if not step.grouping:
                    continue
                name, wanted = branch.inputs[0].name, self.equality.partitions.of(step.grouping)
                if provenance := self._provenance(condition, wanted):
                    yield _Fault(
                        "divergent-branch",
                        name,
                        branch.source,
                        provenance,
                        wanted,
                        f"the condition '{name}' may differ between "
                        f"{self._where(provenance, wanted)}, "
                        f"but all of them or none must reach {step.op.label} ({step.source}).",
                        "Make the condition equal first: ops.collectives.replicated_all_reduce("
                        f'condition, "or"{group_argument(step.grouping)}).',
                    )
                    break


def _first_write(provenance: Provenance, slot: VariableSlot) -> Source:
    """The line at which the difference enters a variable."""
    source = slot.source
    here: Provenance | None = provenance
    while here:
        value = here.value
        if value.branch and here.enters_by_condition:
            return value.branch.source
        if value.step and value.view:
            if value.view.buffer is not slot.view.buffer:
                break
            source = value.step.source
        here = here.before
    return source


def _last_stretch(provenance: Provenance) -> Iterator[Provenance]:
    """From the end back to the gradient, through the optimiser's elementwise arithmetic."""
    here: Provenance | None = provenance
    while here:
        yield here
        step = here.value.step
        if step and not (step.op.elementwise or step.op.over or step.op.remote_buffer):
            return
        here = here.before


def _causes(
    faults: list[_Fault], origins: dict[Partition, dict[SsaValue, Provenance]]
) -> dict[_Fault, _Fault]:
    """For each fault, the one to fix first: that whose gradient its own difference comes from."""
    owners: dict[SsaValue, _Fault] = {}
    for fault in sorted(faults, key=lambda fault: fault.provenance.length):
        for provenance in _last_stretch(fault.provenance):
            if provenance.value in owners:
                break
            owners[provenance.value] = fault

    earliest: dict[Provenance | None, _Fault] = {}
    for tree in origins.values():
        for provenance in tree.values():
            if owner := earliest.get(provenance.before) or owners.get(provenance.value):
                earliest[provenance] = owner
    blamed = {fault: earliest[fault.provenance] for fault in faults}
    return {fault: cause if blamed[cause] is cause else fault for fault, cause in blamed.items()}


def _explanation(fault: _Fault, search: _Search) -> Iterator[str]:
    start = search.start_of(fault)
    survived = fault.provenance.survived.step if fault.provenance.survived else None
    if not (start.step or start.variable):
        yield from _between_roles(start)
        return
    origin, cure = _origin(start, search.equality)
    if survived and survived.op.over:
        yield (
            f"The difference starts at {origin}, and {survived.op.label} ({survived.source}) over "
            f"{described(survived.op.over)} does not remove it."
        )
    else:
        yield f"The difference starts at {origin} and no all-reduce removes it."

    stretch = list(_last_stretch(fault.provenance))
    branch = next((link.value.branch for link in stretch if link.enters_by_condition), None)
    on_stretch = any(provenance.value.step is survived for provenance in stretch)
    if branch:
        yield (
            f"It decides the branch at {branch.source}. Make the condition equal first: "
            'ops.collectives.replicated_all_reduce(condition, "or").'
        )
    elif survived and on_stretch and start.variable:
        yield f"All-reduce the partial results that are computed from '{start.variable.name}'."
    elif survived and on_stretch and survived.op.all_reduces:
        yield f"Give the reduction at {survived.source} groups that hold those replicas together."
    elif survived and on_stretch:
        yield (
            "All-reduce the scattered parts between the groups, or scatter over all the replicas. "
            "Then all-gather them, unless a shard is wanted."
        )
    elif cure and _is_setting(start) and stretch[-1].value is start:
        cure += " If not, all-reduce it."
    else:
        yield fault.remedy
    if advice := cure or fault.alternative:
        yield advice


def _between_roles(meeting: SsaValue) -> Iterator[str]:
    ways = (
        f"{_last_line(part)} on {some_replicas(sorted(part.members or ()))}"
        for part in meeting.inputs[:2]
    )
    yield f"Roles come by it in different ways: it is {', and '.join(ways)}."
    yield "All-reduce what they compute it from, then apply the same ops to the result in each."


def _last_line(value: SsaValue) -> str:
    pending, seen = [value], {value}
    for value in pending:
        if value.step:
            return f"computed at {value.step.source}"
        pending += (earlier := [x for x in value.inputs if x not in seen])
        seen.update(earlier)
    return "left as it is"


def _is_setting(start: SsaValue) -> bool:
    """Whether it is one float, such as a learning rate, which it would be odd to reduce."""
    view = start.view
    return view is not None and view.spec.nelms == 1 and view.spec.dtype.is_floating_point


def _origin(start: SsaValue, equality: Equality) -> tuple[str, str | None]:
    """Where a difference starts, and what would remove it there, if anything."""
    if slot := start.variable:
        return f"variable '{slot.name}' ({slot.source})", None
    assert start.step
    op = start.step.op
    if op.stream_read:
        stream = next(s for s in equality.ssa.program.inputs if s.name == op.stream_read)
        return f"stream '{stream.name}' ({stream.source})", (
            f"If '{stream.name}' brings these replicas the same data, say so: "
            f"h2d_stream(..., equal_within=grouping), or check --equal-stream {stream.name}."
        )
    place = f"{op.label} ({start.step.source})"
    if not op.deterministic:
        return place, "If equal inputs give that op equal results, declare it deterministic."
    if op.traffic and op.over and op.over.count > 1:
        return place, None
    return place, "That op gives each member its own part; an all-gather puts the parts together."
