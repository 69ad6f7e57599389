"""Each value as a sum of terms, from what its op says, with known numbers multiplied out."""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from replicasim._analysis.probe import probe
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._ir.routes import Route
from replicasim._support.arrays import kind_of


class Product(NamedTuple):
    """A term: `scale` times its factors, over its divisors."""

    factors: tuple[SsaValue, ...]
    divisors: tuple[SsaValue, ...]
    scale: float


class Linearity:
    def __init__(self, ssa: SsaForm) -> None:
        self._terms: dict[SsaValue, list[Product]] = {}
        self._answers: dict[Hashable, float | None] = {}
        # The one number that fills a value, in every run and on every replica.
        self.numbers: dict[SsaValue, float] = {ssa.blank: 0}
        for value in ssa.all:
            if value.view and (number := self._number(value)) is not None:
                self.numbers[value] = number

    def terms(self, value: SsaValue) -> list[Product]:
        """The terms of a step's result that are not zero. None, if its op is not linear."""
        if value not in self._terms:
            self._terms[value] = [term for term in self._products(value) if term.scale]
        return self._terms[value]

    def _products(self, value: SsaValue) -> Iterator[Product]:
        if value.step is None:
            return
        inputs = value.inputs[: len(value.reads)]
        numbers = [self.numbers.get(x) for x in inputs]
        for factors, divisors, scale in value.step.op.terms([v.spec for v in value.reads], numbers):
            # A term that is all numbers keeps one, to stand for it.
            unknown = [i for i in factors if numbers[i] is None]
            kept = unknown or factors[:1]
            scale *= math.prod(
                n for i in factors if (n := numbers[i]) is not None and i not in kept
            )
            scale /= math.prod(numbers[i] or 1 for i in divisors)
            if all(numbers[i] != 0 for i in factors):
                below = tuple(inputs[i] for i in divisors if not numbers[i])
                yield Product(tuple(inputs[i] for i in kept), below, scale)

    def _number(self, value: SsaValue) -> float | None:
        step, view = value.step, value.view
        assert view
        if kind_of(view.spec.dtype.as_numpy()) not in "biuf" or not view.spec.nelms:
            return None
        if step is None:
            data = view.buffer.data
            assert data is not None
            return float(data.flat[0]) if data.size == 1 or (data == data.flat[0]).all() else None
        given = tuple(map(self.numbers.get, value.inputs))
        op = step.op
        if op.over or op.effect is not None or (given and not op.elementwise):
            return None
        if None in given:
            # An accumulator may be cleared by a factor of zero.
            may_be_zero = 0 in given or view in step.inputs
            is_linear = may_be_zero and op.terms([v.spec for v in value.reads], given)
            return 0 if is_linear and not self.terms(value) else None
        if op.moves_data and len(given) == 1:
            return given[0]
        question = op, given, *(v.spec.dtype for v in step.operands)
        if question not in self._answers:
            answer = probe(step, [np.array([number]) for number in given], view, 1)
            self._answers[question] = None if answer is None else float(answer[0])
        return self._answers[question]


def routes_of(value: SsaValue) -> list[Route]:
    """How the elements of each of a step's operands reach this result."""
    step, out = value.step, value.view
    assert step and out
    known = [view.buffer.data if view.is_whole else None for view in step.inputs]
    routes = step.op.routes(out.spec, [view.spec for view in step.inputs], known)
    return list(routes[len(routes) - len(value.reads) :])


def may_be_product(value: SsaValue) -> bool:
    """Whether a step combines two operands across their elements, as a matrix product does."""
    op = value.step.op if value.step else None
    return op is not None and len(value.reads) == 2 and not (op.elementwise or op.moves_data)
