"""Precision that a program loses in its own dtypes, measured against its run in float64."""

from collections.abc import Iterator

import numpy as np

from replicasim._compare.capture import FLOAT32_ROUNDOFF, Capture, Captured, Kind
from replicasim._compare.comparison import Difference
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.histories import NEGLIGIBLE, History
from replicasim._compare.judge.numbers import finite, joined
from replicasim._compare.judge.wording import difference_at, named, percent
from replicasim._support.words import counted, first_few

# No smaller error is a fault.
_NOTICEABLE = 0.01
# The reference only stands in for the real run, so it may lose more.
_GROSS = 0.1
_LONG_SUM = 16
_ROUNDINGS = 8
# How many times the reference's error the other run's may be.
_WORSE = 30


def precision_faults(ours: Graph, theirs: Graph) -> Iterator[Difference]:
    yield from _long_sums(ours, _NOTICEABLE)
    yield from _long_sums(theirs, _GROSS)
    usual = _errors(theirs.capture)
    for tensor, error in (errors := _errors(ours.capture)).items():
        alike = [e for t, e in usual.items() if t.step == tensor.step]
        limit = max(_NOTICEABLE, _WORSE * max(alike, default=0))
        if error > limit or (error == np.inf and tensor.kind is Kind.VARIABLE):
            yield _at_worst_op(ours, tensor, errors[tensor])
            return


def precision_notes(capture: Capture) -> Iterator[str]:
    errors = _errors(capture)
    if poor := {
        t.name: e
        for t, e in errors.items()
        if t.step == 1 and t.kind is Kind.VARIABLE and t.roundoff > FLOAT32_ROUNDOFF and e > _GROSS
    }:
        yield (
            "In the program's own dtypes, the first update of "
            f"{first_few([repr(n) for n in poor], 3)} is typically "
            f"{percent(min(poor.values()))} or more away from float64. Wider variables may help."
        )


def _long_sums(graph: Graph, limit: float) -> Iterator[Difference]:
    """Accumulators that end further from float64 than their terms' errors explain."""
    # For each value of an accumulator: the count, the errors and the squared sizes of its terms.
    totals: dict[Captured, tuple[int, float, float]] = {}
    results = graph.ancestors(
        t for t in graph.capture.tensors if t.kind in (Kind.VARIABLE, Kind.OUTPUT)
    )
    for tensor in graph.capture.tensors:
        earlier = [p for p in tensor.parents if p.site == tensor.site and p.step == tensor.step]
        terms = [p for p in tensor.parents if p not in earlier and p.elements >= tensor.elements]
        if tensor.kind is not Kind.INTERMEDIATE or not (
            tensor.roundoff and terms and tensor.elements
        ):
            continue
        count, inherited, squares = totals.get(earlier[0], (0, 0, 0)) if earlier else (0, 0, 0)
        count, inherited = count + 1, inherited + sum(term.error for term in terms)
        totals[tensor] = (
            count,
            inherited,
            (squares := squares + sum(term.size**2 for term in terms)),
        )
        if count < _LONG_SUM or tensor not in results or graph.is_running_sum(tensor):
            continue
        size = max(tensor.size, squares**0.5, NEGLIGIBLE)
        if tensor.error - inherited > max(limit, _ROUNDINGS * tensor.roundoff) * size:
            on = counted(graph.capture.replicas, "replica")
            yield difference_at(
                tensor,
                "precision",
                f"{named(tensor)} loses precision: on {on}, after {count:,} terms in "
                f"{tensor.dtype}, it is {_distance(tensor.error / size)} a float64 run.",
                "Keep the running total in a wider dtype, such as float32.",
            )


def _errors(capture: Capture) -> dict[Captured, float]:
    """The typical relative error of each output, and of each change to a variable.

    A median, since one gradient near zero can turn a step of Adam right round.
    """
    pairs = {
        t: (t.values, t.native, t.noise)
        for t in capture.tensors
        if t.kind is Kind.OUTPUT and t.roundoff
    }
    for history in map(History, capture.variables):
        native = history.native
        for step, state in enumerate(history.states[1:] if history.states[0].roundoff else (), 1):
            exact, own = ({r: a[step] for r, a in run.items()} for run in (history.parts, native))
            pairs[state] = exact, own, history.noise[step]
    errors = {}
    for tensor, (exact, own, noise) in sorted(pairs.items(), key=lambda pair: pair[0].step):
        want, have = finite(joined(exact.values())), finite(joined(own.values()))
        clear = np.abs(want) > max(1000 * noise, NEGLIGIBLE * 1e-3)
        if tensor.error == np.inf:
            errors[tensor] = np.inf
        elif clear.any():
            errors[tensor] = float(np.median(np.abs(have[clear] / want[clear] - 1)))
    return errors


def _at_worst_op(graph: Graph, result: Captured, error: float) -> Difference:
    """Blames the op at which the relative error grows most."""

    def relative(tensor: Captured) -> float:
        return tensor.error / tensor.size if tensor.size > NEGLIGIBLE * 1e-3 else 0

    def growth(tensor: Captured) -> float:
        before = max(map(relative, tensor.parents), default=0)
        return relative(tensor) - before if before < np.inf else 0

    worst = max(graph.in_order(graph.ancestors([result])), key=growth)
    return difference_at(
        worst,
        "precision",
        f"{named(worst)} loses precision: in {worst.dtype} it is {_distance(relative(worst))} a "
        "float64 run.",
        f"After it, {named(result)} is {_distance(error)} a float64 run.",
    )


def _distance(error: float) -> str:
    return f"{percent(error)} away from" if error < np.inf else "not finite, unlike"
