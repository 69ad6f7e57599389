"""Findings about values that may differ where they must be equal."""

from collections.abc import Iterator
from dataclasses import dataclass

from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.advice import explanation
from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.provenance import Provenance, last_stretch, provenances
from replicasim._analysis.findings.statistics import LocalStatistic
from replicasim._analysis.findings.wording import (
    described,
    group_argument,
    groups_named,
    some_replicas,
)
from replicasim._analysis.forms import Forms
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._program.program import Step, VariableSlot, walk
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


def divergences(
    actual: Equality, forms: Forms, statistics: list[LocalStatistic]
) -> Iterator[Finding]:
    """The faults that have causes of their own, then those that follow from one of them.

    Causes are sought with `forms`, in which every variable starts a run as it should, and with the
    local statistics taken as reduced. A difference that is gone then is only a consequence.
    """
    factors = [factor for s in statistics if s.finding.is_fault for factor in s.factors]
    search = _Search(forms.equality.assuming(dict.fromkeys(factors, actual.partitions.everywhere)))
    causes = _causes(faults := search.faults(), search.origins)
    roots = [search.report(fault, forms) for fault in faults if causes[fault] is fault]
    # The norm of a gradient that is never reduced is local for that reason alone.
    roots += [s.finding for s in statistics if s.is_of_shard or not faults]
    yield from roots
    roots = [root for root in roots if root.is_fault]
    for fault, cause in causes.items():
        if cause is not fault:
            yield _consequence(fault, cause.tensor, cause.source)
    if search.equality is not actual:
        known, later = {(fault.code, fault.tensor) for fault in faults}, _Search(actual)
        for fault in later.faults():
            if not roots:
                yield later.report(fault, forms)
            elif (fault.code, fault.tensor) not in known:
                yield _consequence(fault, roots[0].tensor, Source(roots[0].file, roots[0].line))


def _consequence(fault: _Fault, tensor: str, source: Source) -> Finding:
    cause = f"This follows from the difference that reaches '{tensor}' ({source}). Fix that first."
    return finding(fault.code, fault.tensor, fault.source, fault.headline, cause)


class _Search:
    def __init__(self, equality: Equality) -> None:
        self.equality, self.ssa = equality, equality.ssa
        self.origins: dict[Partition, dict[SsaValue, Provenance]] = {}
        self._splits: dict[tuple[Partition, Partition], str] = {}

    def faults(self) -> list[_Fault]:
        return [*self.variables(), *self.slices(), *self.branches()]

    def report(self, fault: _Fault, forms: Forms) -> Finding:
        lacking = self._lacking(fault.provenance, fault.wanted)
        start, advice = self.start_of(fault), (fault.remedy, fault.alternative)
        lines = explanation(forms, fault.provenance, start, lacking, *advice)
        return finding(fault.code, fault.tensor, fault.source, fault.headline, *lines)

    def _lacking(self, provenance: Provenance, wanted: Partition) -> Partition:
        return wanted.across(self.equality[provenance.value])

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
        for slot in self.equality.promising:
            wanted = self.equality.promise(slot)
            if provenance := self._provenance(self.ssa.fetched[slot.name], wanted):
                what = "a shard of variable" if slot.reorder else "variable"
                lacking = self._lacking(provenance, wanted)
                yield _Fault(
                    "diverging-variable",
                    slot.name,
                    _first_write(provenance, slot),
                    provenance,
                    wanted,
                    f"{what} '{slot.name}' should be equal on {self._where(provenance, wanted)}, "
                    "but its update may differ between them.",
                    f"Reduce the gradient over {groups_named(lacking)} first: ops.collectives."
                    f"replicated_all_reduce(grad, op{group_argument(lacking.grouping)}). The right "
                    "op depends on how the loss is scaled: `replicasim compare` confirms it.",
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
                        *_of_slice(step, self._where(provenance, wanted)),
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


def _of_slice(step: Step, where: str) -> tuple[str, str]:
    """What is wrong with a slice of values that differ, and the remedy."""
    assert step.op.over
    if written := step.op.gradient_of:
        return (
            f"the gradient of {written} keeps only each member's own slice, but the members' "
            f"gradients may differ between {where}, so the rest is lost.",
            f'Sum them over {described(step.op.over)}: give {written} gradient="reduce_scatter".',
        )
    return (
        f"{step.op.label} cuts up '{step.inputs[0].name}', which may differ between {where}, "
        "so the parts do not make one tensor.",
        f"All-reduce it over {described(step.op.over)} first, or reduce and cut it in one step "
        "with ops.collectives.replicated_reduce_scatter.",
    )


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


def _causes(
    faults: list[_Fault], origins: dict[Partition, dict[SsaValue, Provenance]]
) -> dict[_Fault, _Fault]:
    """For each fault, the one to fix first: that whose gradient its own difference comes from."""
    owners: dict[SsaValue, _Fault] = {}
    for fault in sorted(faults, key=lambda fault: fault.provenance.length):
        for provenance in last_stretch(fault.provenance):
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
