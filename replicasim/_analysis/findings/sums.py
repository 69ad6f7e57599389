"""Partial sums that are not added up, and means where the rest of the program has sums."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.statistics import is_summary
from replicasim._analysis.findings.wording import described, groups_named
from replicasim._analysis.forms import Forms
from replicasim._analysis.ssa import SsaValue


def unsummed_partials(forms: Forms) -> Iterator[Finding]:
    """Notes, since an ensemble of whole models looks just like one model in pieces."""
    cut = {slot.grouping: None for slot in forms.ssa.program.variables if slot.grouping.count > 1}
    for groups in dict.fromkeys(forms.partitions.of(grouping).positions for grouping in cut):
        partial_sums, reported = forms.partial_sums(groups), set()
        for value, start in partial_sums.start.items():
            assert start.step and start.view
            if partial_sums.earliest[value] is not start or start in reported:
                continue
            for user in value.users:
                if user.step is None or not (misuse := _misuse(forms, user, value)):
                    continue
                reported.add(start)
                yield finding(
                    "partial-sum",
                    start.view.name,
                    user.step.source,
                    f"{user.step.op.label} {misuse} '{start.view.name}', "
                    f"which looks like a partial sum over {groups_named(groups)}.",
                    f"{start.step.op.label} ({start.step.source}) multiplies a piece of a variable "
                    "by another piece.",
                    "If those replicas hold one layer between them, sum the result over them.",
                )
                break


def _misuse(forms: Forms, user: SsaValue, value: SsaValue) -> str | None:
    assert user.step
    if user.step.op.reduces_by == "mean" and user.step.grouping:
        scales = (t.scale for u in user.users for t in forms.linearity.terms(u))
        return None if user.step.grouping.size in scales else "takes the mean of"
    is_linear = any(value in term.factors for term in forms.linearity.terms(user))
    return None if is_linear or user.step.op.over else "is not linear, and reads"


def mixed_reductions(forms: Forms) -> Iterator[Finding]:
    """Gradients that make one norm are parts of one gradient, so must be reduced alike."""
    if not {"add", "mean"} <= {v.step.op.reduces_by for v in forms.collectives if v.step}:
        return
    alike: defaultdict[Hashable, dict[str | None, list[SsaValue]]] = defaultdict(dict)
    norms: dict[SsaValue, SsaValue] = {}
    seen: set[SsaValue] = set()
    for summary in filter(is_summary, forms.ssa.all):
        for reduction, scale in _reductions_behind(forms, summary, seen):
            assert reduction.step
            key = _total(forms, summary, norms), forms.groups_of(reduction), round(scale, 9)
            alike[key].setdefault(reduction.step.op.reduces_by, []).append(reduction)
    for kinds in alike.values():
        if {"add", "mean"} <= kinds.keys():
            few, many = sorted((kinds["mean"], kinds["add"]), key=len)
            yield from (_unlike(odd, many[0]) for odd in few)


def _reductions_behind(
    forms: Forms, summary: SsaValue, seen: set[SsaValue]
) -> Iterator[tuple[SsaValue, float]]:
    """The reductions of gradients that a norm measures, with the scale on both sides of each."""
    pending = [(x, 1.0) for x in summary.inputs]
    while pending:
        value, scale = pending.pop()
        if value in seen or (step := value.step) is None:
            continue
        seen.add(value)
        if step.grouping and step.op.reduces_by and value in forms.updates.gradients:
            if not forms.equality.holds(value.inputs[0], forms.groups_of(value)):
                yield value, scale * _scale_of(forms, value.inputs[0])
            pending.append((value.inputs[0], scale))
        elif step.op.elementwise:
            terms = (t for t in forms.linearity.terms(value) if not t.divisors)
            pending += ((t.factors[0], scale * t.scale) for t in terms if len(set(t.factors)) == 1)


def _scale_of(forms: Forms, value: SsaValue) -> float:
    """The numbers that a value has last been multiplied by. NaN if one is known only in a run."""
    scale = 1.0
    while (
        value.step and value.step.op.elementwise and len(terms := forms.linearity.terms(value)) == 1
    ):
        if len(terms[0].factors) != 1 or terms[0].divisors:
            return float("nan")
        value, scale = terms[0].factors[0], scale * terms[0].scale
    return scale


def _total(forms: Forms, value: SsaValue, known: dict[SsaValue, SsaValue]) -> SsaValue:
    """The last of the sums that a number is added into."""
    way = []
    while value not in known:
        way.append(value)
        sums = (
            u for u in value.users if any(t.factors == (value,) for t in forms.linearity.terms(u))
        )
        known[value] = value
        value = next((u for u in sums if u.view and u.view.spec.nelms == 1), value)
    known.update(dict.fromkeys(way, known[value]))
    return known[value]


def _unlike(odd: SsaValue, other: SsaValue) -> Finding:
    assert odd.step and other.step and odd.step.op.over
    verbs = {"add": "summed", "mean": "averaged"}
    first, second = (verbs[step.op.reduces_by or ""] for step in (odd.step, other.step))
    return finding(
        "mixed-reductions",
        odd.reads[0].name,
        odd.step.source,
        f"'{odd.reads[0].name}' is {first} over {described(odd.step.op.over)}, "
        f"but '{other.reads[0].name}' ({other.step.source}) is {second}.",
        "They go into one norm, so they are parts of one gradient, and one of them is "
        f"{odd.step.op.over.size} times too large or too small.",
        "Reduce them in the same way, unless these replicas hold different pieces of one of the "
        "weights: its gradient needs no reduction over them.",
    )
