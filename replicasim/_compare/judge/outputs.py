"""Comparing what the runs send to the host.

An output may be whole on each replica, or in pieces, or in parts that the host is to add up.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

import numpy as np

from replicasim._compare.capture import Capture, Captured, Kind, Values
from replicasim._compare.comparison import Result, Status
from replicasim._compare.judge.counterparts import Match
from replicasim._compare.judge.graph import reachable
from replicasim._compare.judge.histories import Fit, Outcome
from replicasim._compare.judge.layouts import Declared, regular_layouts, wholes
from replicasim._compare.judge.numbers import Pool, close, finite, is_varied, joined
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.wording import (
    REORDERED,
    How,
    group_name,
    groups_among,
    how_differs,
    sums,
)
from replicasim._support.arrays import Array
from replicasim._support.words import replica_list

_NUMBER = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?")


class _Sent:
    """What one output stream carried in one step."""

    def __init__(self, capture: Capture, tensors: Sequence[Captured]) -> None:
        self.capture, self.tensors = capture, tensors
        self.noise = max(tensor.noise for tensor in tensors)
        self.slices: dict[int, list[Array]] = {}
        for replica, array in sorted(
            ((r, a) for t in tensors for r, a in t.values.items()), key=lambda pair: pair[0]
        ):
            self.slices.setdefault(replica, []).append(finite(array))
        self.first = next(iter(self.slices.values()))
        self.ways = groups_among(capture, list(self.slices))

    def over_transfers(self, how: str | int) -> Values:
        """Each replica's slices as one array, behind an axis for the one step."""
        if isinstance(how, str):
            return {r: getattr(np, how)(own, axis=0)[None] for r, own in self.slices.items()}
        return {
            r: np.concatenate([np.atleast_1d(a) for a in own], how)[None]
            for r, own in self.slices.items()
        }

    def over_replicas(
        self, parts: Values, kinds: Sequence[str]
    ) -> Iterator[tuple[str, str, Values]]:
        for groups, _ in sums(parts, self.ways):
            for kind in kinds:
                reduced = {g[0]: getattr(np, kind)([parts[r] for r in g], axis=0) for g in groups}
                yield kind, f"{kind} over {group_name(groups)}", reduced

    def wholes(self, parts: Values, kinds: Sequence[str]) -> Iterator[Array]:
        for values in (parts, *(reduced for *_, reduced in self.over_replicas(parts, kinds))):
            distinct: list[Array] = []
            for part in values.values():
                if not any(close(part, other, self.noise) for other in distinct):
                    distinct.append(part)
            yield from wholes(distinct)


class Outputs:
    def __init__(
        self, relations: Relations, declared: Mapping[str, Declared], is_regular: bool
    ) -> None:
        """`is_regular` says that no variable is rearranged in a way that an output might follow."""
        self._relations, self._declared, self._is_regular = relations, declared, is_regular
        self._graph = relations.ours

    def compare(self) -> Iterator[Outcome]:
        theirs, ours = _sent(self._relations.theirs.capture), _sent(self._graph.capture)
        for name in {**ours, **theirs}:
            if self._declared.get(name) == Declared("ignore"):
                yield _said(name, "left out", "it is declared to be ignored")
            elif name not in theirs:
                yield _said(name, "left out", "the reference has no such output")
            elif name not in ours or ours[name].keys() != theirs[name].keys():
                yield _said(
                    name,
                    "not compared",
                    "the reference writes it in steps in which this run does not",
                )
            else:
                steps = [self._judge(name, sent, theirs[name][s]) for s, sent in ours[name].items()]
                ranks = ("differs", "not compared", "left out", "agrees")
                yield min(steps, key=lambda outcome: ranks.index(outcome.result.status))

    def _fits(
        self, ours: _Sent, theirs: _Sent, declared: Declared | None
    ) -> Iterator[tuple[str, Fit]]:
        """Each with its reduction over the replicas, if it has one. The plainest come first."""
        noise, kind = np.array([ours.noise + theirs.noise]), declared.kind if declared else None
        is_reduced = kind in ("sum", "mean")
        kinds = [kind] if kind and is_reduced else [] if kind else ["mean", "sum", "max", "min"]
        joins: list[str | int] = [0]
        if max(len(ours.first), len(theirs.first)) > 1:
            joins += range(1, min(ours.first[0].ndim, theirs.first[0].ndim))
            # Micro-batches may hold other samples, so that only their totals can be the same.
            if len(ours.first) != len(theirs.first) or ours.first[0].size == 1:
                joins += [k for k in kinds if k in ("mean", "sum")]
        for join in joins:
            parts, across = (
                ours.over_transfers(join),
                f"{join} over transfers" * isinstance(join, str),
            )
            forms = [("", "", parts), *ours.over_replicas(parts, kinds)]
            for whole in theirs.wholes(theirs.over_transfers(join), kinds):
                for reduction, text, values in forms:
                    shapes = [array.shape[1:] for array in values.values()]
                    for layout in regular_layouts(
                        whole.shape[1:], shapes, None if is_reduced else declared
                    ):
                        words = [across, text, layout.description * (layout.description != "equal")]
                        layout = layout._replace(
                            description=", ".join(filter(None, words)) or "equal"
                        )
                        yield reduction, Fit.under(layout, whole, values, range(len(values)), noise)

    def _judge(self, name: str, ours: _Sent, theirs: _Sent) -> Outcome:
        declared, plain = self._declared.get(name), []
        for reduction, fit in self._fits(
            ours, theirs, None if declared == Declared("any") else declared
        ):
            if not fit.holds:
                plain += [fit] * (not reduction or bool(declared))
            elif np.isnan(joined(ours.tensors[0].values.values())).all():
                return _said(name, "not compared", "it is NaN in both runs")
            elif fit.is_loose(0):
                return _said(name, "not compared", "rounding alone moves it too far to tell")
            elif not declared and (
                (reduction == "sum" and self._is_unfinished(ours, fit))
                or (reduction and self._is_reduced_wrongly(ours, fit))
            ):
                return self._differs(name, ours, plain[0] if plain else fit)
            else:
                return Outcome(
                    Result(name, "output", "agrees", fit.layout, "", None, *fit.relative(0))
                )
        best = max(plain, key=lambda fit: fit.rank, default=None)
        is_open = declared is None or declared.kind == "any"
        if is_open and (outcome := self._judge_irregular(name, ours, theirs, best)):
            return outcome
        if best is None:
            return _said(
                name,
                "not compared",
                f"its shape fits the reference's in no known way. Pass --layout {name}=ignore to "
                "leave it out",
            )
        return self._differs(name, ours, best)

    def _judge_irregular(
        self, name: str, ours: _Sent, theirs: _Sent, best: Fit | None
    ) -> Outcome | None:
        noise = ours.noise + theirs.noise
        wanted = [array for own in theirs.slices.values() for array in own if array.any()]
        held = {
            r: [a for a in own if any(close(a, b, noise) for b in wanted[:256])]
            for r, own in ours.slices.items()
        }
        holders = [replica for replica, own in held.items() if own]
        if holders and Pool([a for own in held.values() for a in own]).has_all(
            joined(wanted), noise
        ):
            # Other stages of a pipeline, and its first ticks, send whatever they have.
            rest = [r for r in ours.slices if r not in holders and joined(ours.slices[r]).any()]
            is_partial = any(len(own) < len(ours.slices[r]) for r, own in held.items())
            if (
                is_partial
                and (not rest or rest[0] < holders[0])
                and not self._is_misread(ours, wanted[0])
            ):
                return Outcome(Result(name, "output", "agrees", f"only on {replica_list(holders)}"))
        found = joined(array for own in ours.slices.values() for array in own)
        if Pool(wanted).has_all(found, noise) and Pool([found]).has_all(joined(wanted), noise):
            if name in self._declared or (is_varied(found) and not self._is_regular):
                return Outcome(Result(name, "output", "agrees", "rearranged"))
            if is_varied(found) and not (best and best.layout == "equal"):
                return _said(
                    name,
                    "not compared",
                    f"it has {REORDERED.text}. If that is meant, pass --layout {name}=any",
                )
        if self._is_local(ours):
            return _said(
                name,
                "left out",
                "each replica works it out from its own share, and the tensors that it uses match",
            )
        return None

    def _is_local(self, ours: _Sent) -> bool:
        """Whether it is a statistic of each replica's own share, such as a mean of its tokens."""
        if ours.first[0].size > 1 or not any(sums(ours.over_transfers(0), ours.ways)):
            return False
        matches, graph = self._relations.matches, self._graph
        trail = reachable(ours.tensors, lambda t: (p for p in t.parents if not matches(p)))
        if not any(
            t.kind is Kind.INPUT or t in graph.learnt for t in graph.ancestors(ours.tensors)
        ):
            return True
        return len(trail) > len(ours.tensors) and all(t.elements == 1 and not t.over for t in trail)

    def _is_unfinished(self, ours: _Sent, fit: Fit) -> bool:
        """Whether a partial sum lacks its all-reduce, and is not meant for the host to add up."""
        total = next(iter(fit.expected.values()))
        if self._is_misread(ours, total):
            return True
        sources = self._graph.ancestors(ours.tensors)
        is_split = any(
            len(set(v.pieces.values())) > 1 and v.states[0] in sources
            for v in self._graph.capture.variables
        )
        parts = sum(bool(joined(own).any()) for own in ours.slices.values())
        is_added = _shows(ours.capture.printed, total.flat[0])
        return total.size > 1 and is_split and parts > len(fit.found) and not is_added

    def _is_reduced_wrongly(self, ours: _Sent, fit: Fit) -> bool:
        """Whether a collective over the wrong groups made the part that the script prints.

        Such parts can still average to the whole, as each replica's own loss rightly does.
        """
        if not self._is_misread(ours, next(iter(fit.expected.values())), slack=1e-4):
            return False
        relations, whole = self._relations, (Match.EQUAL, Match.PIECES)

        def unfinished(tensor: Captured) -> Iterator[Captured]:
            own = (p for p in tensor.parents if p.step == tensor.step and p.roundoff)
            return (p for p in own if relations[p].match not in whole)

        def is_wrong(tensor: Captured) -> bool:
            if tensor.over:
                return relations[tensor].match is Match.DIFFERENT or _adds_copies(tensor)
            # Right pieces, combined element by element, give a piece. If they give only a term of
            # a sum, the collective that brought one of them mixed it with other samples.
            operands = tensor.parents
            return (
                relations[tensor].match is Match.PARTIAL
                and len(operands) > 1
                and any(p.over for p in operands)
                and all(p.elements == tensor.elements > 1 for p in operands)
                and all(relations[p].match in whole for p in operands)
            )

        return any(map(is_wrong, reachable(ours.tensors, unfinished)))

    def _is_misread(self, ours: _Sent, whole: Array, slack: float = 0.01) -> bool:
        """Whether the script prints replica 0's part where the reference's prints the whole."""
        here, there, total = (
            ours.capture.printed,
            self._relations.theirs.capture.printed,
            whole.flat[0],
        )
        return (
            _shows(there, total)
            and not _shows(here, total, slack)
            and _shows(here, ours.first[0].flat[0], slack)
        )

    def _differs(self, name: str, ours: _Sent, fit: Fit) -> Outcome:
        how: How = how_differs(*fit.row(0), groups_among(ours.capture, list(fit.found)))
        step = ours.tensors[0].step
        return Outcome(
            Result(name, "output", "differs", fit.layout, how.text, step, *fit.relative(0)),
            ours.tensors,
            how,
        )


def _adds_copies(total: Captured) -> bool:
    """Whether a collective's result is its own operand times the size of its group."""
    count = total.over.size if total.over else 1
    return count > 1 and any(
        term.values.keys() == total.values.keys()
        and all(close(total.values[r], array * count) for r, array in term.values.items())
        for term in total.parents
        if term.size
    )


def _said(name: str, status: Status, why: str) -> Outcome:
    return Outcome(Result(name, "output", status, how=why))


def _sent(capture: Capture) -> dict[str, dict[int, _Sent]]:
    streams: defaultdict[str, dict[int, list[Captured]]] = defaultdict(dict)
    for tensor in capture.tensors:
        if tensor.kind is Kind.OUTPUT and tensor.elements:
            streams[tensor.name].setdefault(tensor.step, []).append(tensor)
    return {
        name: {step: _Sent(capture, own) for step, own in steps.items()}
        for name, steps in streams.items()
    }


def _shows(text: str, value: float, slack: float = 0.01) -> bool:
    """Whether the text has this number, give or take its last digit and 16-bit rounding."""
    for word in _NUMBER.findall(text[:100_000]):
        last_digit = 10.0 ** int(Decimal(word).as_tuple().exponent)
        if abs(float(word) - value) <= last_digit / 2 + slack * abs(value):
            return True
    return False
