"""Norms and counts that divide an update, and that cover only this replica's part of the whole."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.wording import group_argument, groups_named, some_replicas
from replicasim._analysis.forms import Forms
from replicasim._analysis.linearity import routes_of
from replicasim._analysis.partitions import Partition
from replicasim._analysis.pieces import Cut
from replicasim._analysis.ssa import SsaValue
from replicasim._program.program import joined_groups

# A value follows at most this many statistics, which keeps the time linear.
_MOST_FOLLOWED = 8


class _Trace(NamedTuple):
    """A statistic's part in a value that is computed from it."""

    statistic: SsaValue
    # The replicas that hold the parts of what it measures, and those on which its part is equal.
    wanted: Partition
    equal: Partition
    # The cut of the axis that it reduces, unless it reduces them all.
    cut: Cut | None = None
    divides: bool = False
    # Another tensor's statistic has been added to it, as in the norm of a whole model.
    is_total: bool = False
    # It is a multiple of a square root; and the reduction, if any, that has added up such roots.
    is_root: bool = False
    adds_roots: SsaValue | None = None


class LocalStatistic(NamedTuple):
    finding: Finding
    # The values by which it scales updates.
    factors: list[SsaValue]
    is_of_shard: bool


def local_statistics(forms: Forms) -> Iterator[LocalStatistic]:
    if forms.updates.trained:
        yield from _Search(forms).found()


def is_summary(value: SsaValue) -> bool:
    """Whether a step makes one number of all the elements of its operands."""
    step, view = value.step, value.view
    if not (step and view and view.spec.nelms == 1 and value.reads):
        return False
    op = step.op
    if op.elementwise or op.moves_data or op.over or value.reads[0].spec.nelms < 2:
        return False
    # An axis that is kept, though one long, runs over samples: each has a statistic of its own.
    return all(axis is None for route in routes_of(value) for axis in route.axes)


class _Search:
    def __init__(self, forms: Forms) -> None:
        self._forms, self._equality = forms, forms.equality
        self._traces: dict[SsaValue, list[_Trace]] = {}
        # For each statistic: its trace, the small value, and the larger one that it goes into.
        self._uses: defaultdict[SsaValue, list[tuple[_Trace, SsaValue, SsaValue]]]
        self._uses = defaultdict(list)
        # The cuts over which some statistic is reduced, which shows that they are cuts.
        self._confirmed: set[Cut] = set()

    def found(self) -> Iterator[LocalStatistic]:
        for value in self._forms.ssa.all:
            traces = [] if self._traces.keys().isdisjoint(value.inputs) else self._passed(value)
            if traces := traces or self._started(value):
                self._traces[value] = traces
        for statistic, uses in self._uses.items():
            # One that also multiplies is taken to be undone, as a scale for float8 is.
            if all(trace.divides for trace, _, _ in uses):
                trace, _, scaled = uses[0]
                if trace.adds_roots and scaled in self._forms.updates.gradients:
                    yield LocalStatistic(_of_roots(trace.adds_roots, scaled), [], True)
                elif omitted := self._left_out(trace, [scaled for *_, scaled in uses]):
                    yield LocalStatistic(_of_one_role(statistic, scaled, omitted), [], False)
                elif uses := [use for use in uses if self._is_fault(*use)]:
                    is_of_shard = bool(statistic.reads[0].spec.meta_shape)
                    factors = [factor for _, factor, _ in uses]
                    yield LocalStatistic(self._report(*uses[0]), factors, is_of_shard)

    @cached_property
    def _model(self) -> Partition:
        """The replicas that train one model together, unlike the members of an ensemble."""
        forms = self._forms
        used = [v.step.op.over for v in forms.collectives if v.step and v in forms.updates.feeding]
        for slot in forms.updates.trained.values():
            used += [slot.shard_grouping, None if slot.all_replicas else slot.grouping]
        if not (groupings := [grouping for grouping in dict.fromkeys(used) if grouping]):
            return forms.partitions.nowhere
        labels = {replica: group[0] for group in joined_groups(groupings) for replica in group}
        return forms.partitions.by(labels[replica] for replica in range(len(labels)))

    def _started(self, value: SsaValue) -> list[_Trace]:
        step = value.step
        if step is None or step.op.elementwise or step.op.moves_data or not value.reads:
            return []
        if is_summary(value):
            return [_Trace(value, self._model, self._equality[value], is_root=_is_root(value))]
        if len(value.reads) > 1 or step.op.over:
            return []
        cuts = self._forms.pieces.read(value.inputs[0], value.reads[0], guesses=True)
        route = routes_of(value)[0] if cuts else None
        return [
            _Trace(value, self._forms.partitions.of(cut.grouping), self._equality[value], cut)
            for cut, axis, _ in cuts
            if route and route.others == "reduced" and route.axes[axis] is None
        ]

    def _passed(self, value: SsaValue) -> list[_Trace]:
        """The traces that a value takes from its inputs, unless it is where they are used."""
        step, out = value.step, value.view
        if step is None or out is None:
            return _fewest([t for side in value.sides for t in self._traces.get(side, ())])
        if out.spec.dtype.name == "bool":
            return []
        terms = self._forms.linearity.terms(value)
        divisors = {x for term in terms for x in term.divisors}
        passed = []
        for view, given in value.operands:
            for trace in self._traces.get(given, ()):
                trace = trace._replace(divides=trace.divides != (given in divisors))
                if out.spec.nelms > view.spec.nelms and not (
                    step.op.over or step.op.joins_along is not None
                ):
                    if value in self._forms.updates.feeding:
                        self._uses[trace.statistic].append((trace, given, value))
                elif (trace.divides and len(terms) < 2) or self._is_alone(value, trace):
                    equal = trace.equal if step.op.over is None else self._equality[value]
                    if trace.cut and step.op.reduces_by and equal >= trace.wanted:
                        self._confirmed.add(trace.cut._replace(span=0))
                    if trace.is_root and self._adds_different(value):
                        trace = trace._replace(adds_roots=value)
                    is_linear = any(term.factors == (given,) for term in terms)
                    is_root = _is_root(value) or (trace.is_root and is_linear)
                    passed.append(trace._replace(equal=equal, is_root=is_root))
        if len(terms) > 1 and len({trace.statistic for trace in passed}) > 1:
            passed = [trace._replace(is_total=True) for trace in passed]
        return _fewest(passed) if len(terms) > 1 else list(dict.fromkeys(passed))[:_MOST_FOLLOWED]

    def _adds_different(self, value: SsaValue) -> bool:
        """Whether it is a sum or a mean over replicas, of values that are not copies."""
        step = value.step
        if not (step and step.grouping and step.op.reduces_by in ("add", "mean")):
            return False
        return not self._equality.holds(value.inputs[0], self._forms.groups_of(value))

    def _is_alone(self, value: SsaValue, trace: _Trace) -> bool:
        """Whether no local data joins it, as a label joins one sample's prediction."""
        return all(
            x in self._traces
            or x in self._forms.communicated
            or self._equality.holds(x, trace.wanted)
            for x in value.inputs
        )

    def _left_out(self, trace: _Trace, targets: list[SsaValue]) -> str | None:
        """A variable of another role, if a whole model's norm has not left its own role."""
        updates, members = self._forms.updates, targets[0].members
        measured = trace.statistic.inputs[0].step
        is_joined = measured and measured.op.joins_along is not None and len(set(targets)) > 1
        if not (members and (trace.is_total or is_joined) and targets[0] in updates.gradients):
            return None
        labels, first = self._model.labels, min(members)
        for name in updates.trained:
            holders = [value.members or members for value in self._forms.ssa.fetched_by_role[name]]
            if members not in holders and any(labels[r] == labels[first] for r in holders[0]):
                return name
        return None

    def _is_fault(self, trace: _Trace, factor: SsaValue, scaled: SsaValue) -> bool:
        forms, statistic = self._forms, trace.statistic
        if trace.equal >= trace.wanted.among(factor.members):
            return False
        if self._equality.holds(factor, trace.wanted):
            return False
        if not is_summary(statistic):
            return True
        is_sum = len(statistic.reads) == 1 and bool(forms.linearity.terms(statistic))
        if is_sum and statistic.inputs[0] in scaled.inputs:
            # It makes one sample's scores add up to 1.
            return False
        is_count = is_sum and statistic not in forms.updates.learned
        return is_count or scaled in forms.updates.gradients

    def _report(self, trace: _Trace, factor: SsaValue, scaled: SsaValue) -> Finding:
        step, name = trace.statistic.step, trace.statistic.reads[0].name
        assert step and scaled.step
        wanted = trace.wanted.among(factor.members)
        lacking = trace.wanted.across(trace.equal)
        cut, is_norm = trace.cut, trace.statistic in self._forms.updates.learned and not trace.cut
        is_guess = cut and cut.is_guess and cut._replace(span=0) not in self._confirmed
        return finding(
            "possibly-local-statistic" if is_guess else "local-statistic",
            name,
            step.source,
            f"{step.op.label} covers only this replica's part of '{name}', so it differs between "
            f"{some_replicas(wanted.first_split(trace.equal))}, yet it scales an update.",
            f"It divides at {scaled.step.source}, with no reduction over {groups_named(lacking)}.",
            f"{f'If {cut.label} is one layer in pieces, reduce' if cut and is_guess else 'Reduce'} "
            "it first, before any square root: ops.collectives."
            f"replicated_all_reduce(statistic, op{group_argument(lacking.grouping)}).",
            *["To clip a gradient, take the norm of the reduced gradient."] * is_norm,
        )


def _is_root(value: SsaValue) -> bool:
    return value.step is not None and value.step.op.label in ("l2", "sqrt")


def _of_roots(reduction: SsaValue, scaled: SsaValue) -> Finding:
    assert reduction.step and scaled.step
    return finding(
        "reduced-norms",
        reduction.reads[0].name,
        reduction.step.source,
        f"{reduction.step.op.label} combines the norms of the replicas' parts, but the norm of the "
        "whole is neither their sum nor their mean.",
        f"It divides an update at {scaled.step.source}.",
        "Sum the squares over the replicas that hold the pieces, and then take the square root.",
    )


def _of_one_role(statistic: SsaValue, scaled: SsaValue, omitted: str) -> Finding:
    assert statistic.step and scaled.step and scaled.members
    return finding(
        "local-statistic",
        statistic.reads[0].name,
        statistic.step.source,
        f"{statistic.step.op.label} goes into a total that covers only the variables on "
        f"{some_replicas(sorted(scaled.members))}, and not '{omitted}', yet it scales an update.",
        f"It divides at {scaled.step.source}, with no reduction between the roles.",
        "Sum it over the pipeline's stages first, before any square root.",
    )


def _fewest(traces: list[_Trace]) -> list[_Trace]:
    """Of statistics that are added up, one stands for all that are alike."""
    return list({trace[1:]: trace for trace in reversed(traces)}.values())[::-1][:_MOST_FOLLOWED]
