"""Whether a term of a sum is divided by its number of copies, before the sum or after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from replicasim._analysis.forms import Forms
from replicasim._analysis.partitions import Partition
from replicasim._analysis.ssa import SsaValue
from replicasim._support.traversal import reached

# How many values are searched on each side of a sum, which keeps the time linear.
_REACH = 200
# bfloat16 holds 1/3 to this accuracy.
_ROUNDING = 2**-8


class Divided(Enum):
    YES = auto()
    # By a number in which the count may be hidden, such as a batch size or `rate / replicas`.
    PERHAPS = auto()
    NO = auto()


class Way(NamedTuple):
    """What a term is multiplied and divided by on its way into a sum."""

    scales: tuple[float, ...] = ()
    factors: tuple[SsaValue, ...] = ()
    divisors: tuple[SsaValue, ...] = ()

    def then(self, scale: float, factors: Iterable[SsaValue], divisors: Iterable[SsaValue]) -> Way:
        nearest = slice(-_REACH, None)
        return Way(
            (*self.scales, scale)[nearest] if scale != 1 else self.scales,
            (*self.factors, *factors)[nearest],
            (*self.divisors, *divisors)[nearest],
        )


@dataclass
class Divisions:
    scales: set[float] = field(default_factory=set)
    # What successive scales come to together, as `/ tp / dp` does.
    products: set[float] = field(default_factory=set)
    # The reductions that it is divided by.
    sums: set[SsaValue] = field(default_factory=set)
    # It is divided by a number that only the host knows.
    by_setting: bool = False

    def by(self, copies: int, size: int) -> Divided:
        exact = (abs(s) * count for s in self.scales | self.products for count in (copies, size))
        if any(_is_close(product, 1) for product in exact):
            return Divided.YES
        scales = {abs(scale) for scale in self.scales if 0 < abs(scale) < 1}
        is_hidden = self.by_setting or any(_may_hide(scale, copies) for scale in scales)
        return Divided.PERHAPS if is_hidden else Divided.NO


class Scaling:
    def __init__(self, forms: Forms) -> None:
        self._forms, self._terms = forms, forms.linearity.terms
        self._following = cache(self._scaling_after)
        self._before_division = cache(self._values_before_division)

    def at_later_sum(self, total: SsaValue, copies: int) -> Divided:
        """Whether what follows from a sum is averaged over its groups, as gradients often are."""
        before = self._before_division(self._forms.groups_of(total), copies)
        return next((divided for divided, values in before.items() if total in values), Divided.NO)

    def _values_before_division(
        self, groups: Partition, copies: int
    ) -> dict[Divided, set[SsaValue]]:
        forms = self._forms
        ends: dict[Divided, list[SsaValue]] = {Divided.YES: [], Divided.PERHAPS: []}
        for later in forms.collectives:
            assert later.step and later.step.op.over
            op, spans = later.step.op, forms.groups_of(later) >= groups
            if spans and later in forms.updates.gradients and op.reduces_by in ("add", "mean"):
                divided = (
                    Divided.YES
                    if op.reduces_by == "mean"
                    else self._following(later).by(copies, later.step.op.over.size)
                )
                if divided in ends and not forms.equality.holds(later.inputs[0], groups):
                    ends[divided].append(later)
        return {
            divided: reached(values, lambda v: () if v.kind == "run" else v.inputs)
            for divided, values in ends.items()
        }

    def around(self, total: SsaValue, term: SsaValue, way: Way) -> Divisions:
        after, before = self._following(total), math.prod(way.scales)
        products = {before * product for product in after.products}
        found = Divisions({*after.scales, *way.scales}, products, {*after.sums}, after.by_setting)
        self._note_divisors(found, way.divisors)
        self._note_earlier(found, [term, *way.factors])
        return found

    def _scaling_after(self, total: SsaValue) -> Divisions:
        """What scales the sum, up to where something is added to it."""
        found = Divisions(products={1})
        pending, seen = [(total, 1.0)], {total}
        for value, product in pending:
            for user in (u for u in value.users if u not in seen and len(seen) < _REACH):
                seen.add(user)
                if user.step is None:
                    pending.append((user, product))
                    continue
                terms, op = self._terms(user), user.step.op
                if not (op.elementwise or op.over or op.moves_data):
                    continue
                for factors, divisors, scale in (t for t in terms if value in t.factors):
                    # A mean divides by the copies that it adds itself, and by no others.
                    scale = 1 if op.over else scale
                    found.scales.add(scale)
                    found.products.add(product * scale)
                    self._note_divisors(found, divisors)
                    self._note_earlier(
                        found, [x for x in factors if _is_scalar(x) and x is not value]
                    )
                    if len(terms) == 1 or op.moves_data:
                        pending.append((user, product * scale))
        return found

    def _note_earlier(self, found: Divisions, values: Iterable[SsaValue]) -> None:
        for value in _nearby(values, _local_inputs):
            if value.step and not value.step.op.over:
                for _, divisors, scale in self._terms(value):
                    found.scales.add(scale)
                    self._note_divisors(found, divisors)
            if (number := self._forms.linearity.numbers.get(value)) and value.step:
                found.scales.add(number)

    def _note_divisors(self, found: Divisions, divisors: Iterable[SsaValue]) -> None:
        for divisor in divisors:
            found.by_setting |= _is_scalar(divisor) and divisor not in self._forms.communicated
            made_from = _nearby([divisor], self._proportional_to)
            found.sums.update(v for v in made_from if v.step and v.step.op.reduces_by)

    def _proportional_to(self, value: SsaValue) -> Iterable[SsaValue]:
        """Its inputs, if it is linear in them or is a bound such as `maximum(count, 1)`."""
        is_elementwise = value.step and value.step.op.elementwise
        return value.inputs if is_elementwise and (value.inputs[1:] or self._terms(value)) else ()


def _is_scalar(value: SsaValue) -> bool:
    return value.view is None or value.view.spec.nelms == 1


def _local_inputs(value: SsaValue) -> Iterable[SsaValue]:
    return value.inputs if value.step and not value.step.op.over else ()


def _nearby(
    starts: Iterable[SsaValue], earlier: Callable[[SsaValue], Iterable[SsaValue]]
) -> list[SsaValue]:
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for value in found:
        if len(found) < _REACH:
            found += (new := [x for x in dict.fromkeys(earlier(value)) if x not in seen])
            seen.update(new)
    return found


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_ROUNDING)


def _may_hide(scale: float, copies: int) -> bool:
    """Whether a number looks like a rounder one over `copies`: 0.025 for 4, but not 0.01."""
    if scale * copies > 1:
        return False
    if _digits(scale * copies) < _digits(scale):
        return True
    quotient = 1 / scale / copies
    return _digits(scale) > 9 and _is_close(quotient, round(quotient))


def _digits(number: float) -> int:
    """Its significant digits, such as 25 for 0.025."""
    return int(f"{number:.5e}".partition("e")[0].replace(".", "").rstrip("0"))
