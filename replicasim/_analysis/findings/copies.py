"""Sums over a group that count one value once for each replica that holds a copy of it."""

from collections.abc import Iterator
from typing import NamedTuple

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.findings.scaling import Divided, Scaling, Way
from replicasim._analysis.findings.wording import described, made_by, some_replicas
from replicasim._analysis.forms import Forms
from replicasim._analysis.linearity import Product, may_be_product
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._support.traversal import reached


class _Term(NamedTuple):
    """A value that goes into a sum, and how it gets there."""

    value: SsaValue
    name: str
    # False if only a part of its storage is known to go into the sum.
    is_whole: bool
    way: Way = Way()
    # The op that adds it to something that differs between the replicas.
    added_at: SsaValue | None = None
    # There it is set against each replica's own value, as in `w - sample`, which may be meant.
    is_baseline: bool = False


def counted_copies(forms: Forms) -> Iterator[Finding]:
    search = _Search(forms)
    totals = (v for v in forms.collectives if v.step and v.step.op.reduces_by == "add")
    found = [(total, *pair) for total in totals for pair in search.equal_terms(total)]
    scaling, undivided = Scaling(forms), []
    for total, term, holders in found:
        assert total.step and total.step.op.over
        divisions = scaling.around(total, term.value, term.way)
        divided = divisions.by(len(holders), total.step.op.over.size)
        if divided is Divided.YES:
            continue
        verdicts: set[Divided] = {divided}
        is_repeated = _is_repeated(forms, total, term)
        if not (is_repeated or term.added_at):
            verdicts.add(scaling.at_later_sum(total, len(holders)))
        if Divided.YES not in verdicts:
            is_sure = not term.is_baseline and (is_repeated or Divided.PERHAPS not in verdicts)
            undivided.append((total, term, holders, is_sure, divisions.sums))
    # The copies cancel in a ratio of two such sums, such as a loss over a count of tokens.
    copies = {total: len(holders) for total, _, holders, *_ in undivided}
    settled: set[SsaValue] = set()
    for total, _, holders, _, sums in undivided:
        if alike := {s for s in sums - {total} if copies.get(s) == len(holders)}:
            settled |= {total, *alike}
    # Each sum is reported once, for its surest term.
    for total, term, holders, is_sure, _ in sorted(undivided, key=lambda entry: not entry[3]):
        if total not in settled and search.matters(total, term):
            settled.add(total)
            yield _report(total, term, holders, is_sure)


class _Search:
    def __init__(self, forms: Forms) -> None:
        self._forms, self._equality = forms, forms.equality
        # Each value is taken apart once for a grouping, however many sums it goes into.
        self._seen: set[tuple[SsaValue, Partition]] = set()

    def equal_terms(self, total: SsaValue) -> Iterator[tuple[_Term, list[int]]]:
        """The terms that every member shares with another, each with some that share one."""
        groups, view = self._forms.groups_of(total), total.reads[0]
        pending = [_Term(total.inputs[0], view.name, view.covers_buffer)]
        while pending:
            term = pending.pop()
            value = term.value
            if (value, groups) in self._seen:
                continue
            if parts := [*(self._added(term, groups) if value.step else _joined(term))]:
                self._seen.add((value, groups))
                pending += reversed(parts)
                continue
            holders = (self._equality[value] & groups).least_set(value.members)
            # A role of uneven size has a term of its own to give, not copies of one.
            if len(holders) > 1 and len(groups.sets[0]) % len(holders) == 0:
                yield term, holders

    def _added(self, term: _Term, groups: Partition) -> Iterator[_Term]:
        """The terms of a term. A sum over an axis is not entered: each row has its own bias."""
        value, holds = term.value, self._equality.holds
        assert value.step
        op = value.step.op
        if not (op.elementwise or (op.joins_along is not None and term.is_whole)):
            return
        products = self._forms.linearity.terms(value)
        named = {x for product in products for x in product.factors + product.divisors}
        masks = (x for view, x in value.operands if not view.spec.dtype.is_floating_point)
        if not all(holds(x, groups) for x in masks if x not in named):
            return
        adds = op.elementwise and len(products) > 1 and not holds(value, groups)
        views = {given: view for view, given in value.operands}
        for factors, divisors, scale in products:
            differing = [x for x in factors if not holds(x, groups)]
            if not factors or differing[1:] or not all(holds(x, groups) for x in divisors):
                continue
            main = max(differing or factors, key=lambda x: views[x].spec.nelms)
            others = tuple(x for x in factors if x is not main)
            yield _Term(
                main,
                views[main].name,
                term.is_whole and views[main].covers_buffer,
                term.way.then(scale, others, divisors),
                value if adds else term.added_at,
                self._is_baseline(scale, products, groups) if adds else term.is_baseline,
            )

    def _is_baseline(self, scale: float, products: list[Product], groups: Partition) -> bool:
        """Whether the terms that differ have the other sign, and none is a matrix product."""
        own = [
            (p.scale, x) for p in products for x in p.factors if not self._equality.holds(x, groups)
        ]
        return all(other * scale < 0 and not may_be_product(x) for other, x in own)

    def matters(self, total: SsaValue, term: _Term) -> bool:
        """False for zeros, for a count of the members, and for a sum that is only a flag."""
        assert total.view
        forms, value = self._forms, term.value
        if not total.view.spec.dtype.is_floating_point or (value.step and value.step.op.rounds):
            return False
        if total.users and all(u.view and u.view.spec.dtype.name == "bool" for u in total.users):
            return False
        sides = reached([value], lambda v: () if v.step else v.sides)
        numbers = {forms.linearity.numbers.get(v) for v in sides if v.step or v is forms.ssa.blank}
        if numbers == {0} or forms.linearity.numbers.get(value) == 0:
            return False
        if value in forms.linearity.numbers:
            return bool(term.added_at and value.view and value.view.spec.nelms > 1)
        # Where all of it is equal and always was, the sum is only a slow way to multiply.
        is_plain = self._equality.holds(total.inputs[0], forms.groups_of(total))
        return not is_plain or value in forms.communicated


def _joined(term: _Term) -> Iterator[_Term]:
    """The sides of a branch, what each role brings, or the parts of a buffer; not a loop's."""
    value = term.value
    if value.kind is None and (term.is_whole or not value.patches):
        # What a patch replaces does not reach the sum.
        sides = value.sides[:1] if value.patches else value.sides
        yield from (term._replace(value=side) for side in sides)


def _is_repeated(forms: Forms, total: SsaValue, term: _Term) -> bool:
    """Whether the term is the plain result of a reduction over the very same groups."""
    step = term.value.step
    return bool(
        step
        and step.op.reduces_by
        and term.way == Way()
        and forms.groups_of(term.value) is forms.groups_of(total)
    )


def _report(total: SsaValue, term: _Term, holders: list[int], is_sure: bool) -> Finding:
    step, sides = total.step, [term.value] if term.value.step else term.value.sides
    first = next((side.step for side in sides if side.step and side.step.op.reduces_by), None)
    assert step and step.op.over
    copies, where = len(holders), some_replicas(holders)
    adding = f"{step.op.gradient_of or step.op.label} over {described(step.op.over)}"
    if first:
        code = "reduced-twice"
        cause = f"{first.op.label} ({first.source}) has reduced it already."
        remedy = "Remove one of the two reductions, or give them groups that do not overlap."
        if step.op.cuts and not term.added_at:
            remedy = "Remove the first reduction, or only slice its result."
    else:
        code = "counted-copies"
        cause = f"It comes from {made_by(term.value)}."
        remedy = f"Sum only over replicas whose values differ, or divide it by {copies}."
    if step.op.gradient_of:
        adding = f"the gradient of {adding}"
        remedy = (
            "If all members go on to compute the same loss, use "
            "replicated_all_reduce_identical_grad_inputs, whose gradient is not summed."
            if step.op.all_reduces
            else 'If all members go on to compute the same loss, give it gradient="slice".'
        )
    elif term.added_at and term.added_at.step:
        cause += f" It is added at {term.added_at.step.source}, before the sum."
        remedy = f"Add it after the sum, or divide it by {copies}."
    if not is_sure:
        code = "possibly-counted-copies"
        remedy = f"That is right only if a factor before or after the sum holds 1/{copies}."
        if term.is_baseline:
            remedy = "That is right only if each replica's difference from it is meant to count."
    headline = f"'{term.name}' is equal on {where}, so {adding} counts it {copies} times."
    return finding(code, term.name, step.source, headline, cause, remedy)
