"""Dropout that gives different data the same mask."""

from collections.abc import Iterator

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import groups_named, made_by, some_replicas
from replicasim._analysis.forms import Forms
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._support.traversal import reached


def shared_seeds(forms: Forms) -> Iterator[Finding]:
    equality, seen = forms.equality, set()
    for value in forms.ssa.all:
        step = value.step
        if step is None or (index := step.op.mask_seed) is None:
            continue
        # The gradient draws the mask again at the same line, for values that may be partial sums.
        if (key := (step.source, step.op, value.members)) in seen:
            continue
        seen.add(key)
        data, seed = value.inputs[0], value.inputs[index]
        sharers = equality[seed]
        if equality.holds(data, sharers):
            continue
        lacking = sharers.across(equality[data])
        if data in forms.partial_sums(lacking).earliest or _is_summed(forms, value, lacking):
            continue
        name = value.reads[index].name
        yield finding(
            "shared-seed",
            name,
            step.source,
            f"{step.op.label} has the same seed on "
            f"{some_replicas(sharers.among(value.members).first_split(equality[data]))}, "
            f"whose '{value.reads[0].name}' may differ, so different data gets the same mask.",
            f"The seed comes from {made_by(seed)}, and does not vary over {groups_named(lacking)}.",
            "Give each sample or each of those replicas its own seed, from create_seeds. "
            "If their data is the same, declare that with h2d_stream(..., equal_within=grouping).",
        )


def _is_summed(forms: Forms, value: SsaValue, groups: Partition) -> bool:
    """Whether the masked values are terms of one tensor, which must all have its mask."""

    def onward(v: SsaValue) -> Iterator[SsaValue]:
        for user in v.users:
            terms = forms.linearity.terms(user) if user.step and user.step.op.elementwise else []
            if any(term.factors == (v,) for term in terms):
                yield user

    sums = (
        u
        for v in reached([value], onward)
        for u in v.users
        if u.step and u.step.op.reduces_by == "add"
    )
    return any(
        forms.groups_of(total) >= groups for total in sums if total not in forms.updates.gradients
    )
