"""Finding each variable's counterpart and layout, and comparing the two."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from replicasim._compare.capture import Capture, Kind
from replicasim._compare.comparison import Result, Status
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.histories import Fit, History, Outcome, side_by_side
from replicasim._compare.judge.layouts import Columns, Declared, Layout, regular_layouts, wholes
from replicasim._compare.judge.numbers import close, joined
from replicasim._compare.judge.wording import How, groups_among, how_differs, sums
from replicasim._support.arrays import Array
from replicasim._support.source import Source
from replicasim._support.words import replica_list

_ANY = "rearranged"


class Variables:
    def __init__(
        self, reference: Capture, subject: Graph, declared: Mapping[str, Declared]
    ) -> None:
        self._graph, self._capture, self._declared = subject, subject.capture, declared
        self._theirs = [History(variable) for variable in reference.variables]
        self._ours = [History(variable) for variable in subject.capture.variables]
        self._partners = dict(_paired(self._ours, self._theirs))
        self._outcomes: dict[History, Outcome] = {}
        # The trained variables whose first values are not the reference's.
        self.strangers: list[History] = []

    def compare(self) -> list[Outcome]:
        open_ours: dict[History, Fit | None] = {}
        settled: set[History | None] = set()
        for ours in self._ours:
            theirs = self._partners.get(ours)
            if self._layout_of(ours) == "ignore":
                self._say(ours, "left out", "it is declared to be ignored")
            elif not (ours.changes or (theirs and theirs.changes)):
                continue
            elif ours.variable.is_seed:
                self._say(ours, "left out", "it is a random seed")
            else:
                fit = max(self._fits(ours, theirs), key=lambda f: f.rank, default=None)
                if not (fit and theirs and self._is_final(fit, ours, theirs)):
                    open_ours[ours] = fit
                    continue
                self._judge(ours, fit)
            settled.add(theirs)
        open_theirs = [
            theirs
            for theirs in self._theirs
            if theirs.changes and theirs not in settled and not theirs.variable.is_seed
            if self._layout_of(theirs) != "ignore"
        ]
        missing = self._match_by_values(open_ours, open_theirs)
        return [self._outcomes[ours] for ours in self._ours if ours in self._outcomes] + missing

    def _layout_of(self, history: History) -> str | None:
        return self._declared[history.name].kind if history.name in self._declared else None

    def _fits(self, ours: History, theirs: History | None) -> Iterator[Fit]:
        """Under each usual layout, until one holds."""
        kind, shapes = (
            self._layout_of(ours),
            {p: a.shape[1:] for p, a in zip(ours.pieces, ours.parts.values(), strict=True)},
        )
        if theirs is None or kind == "any":
            return
        noise = ours.noise + theirs.noise
        if kind in ("sum", "mean"):
            yield from self._reduced_fits(ours, theirs, kind)
            return
        pieces, declared = [shapes[p] for p in sorted(shapes)], self._declared.get(ours.name)
        for whole in wholes(theirs.distinct):
            for layout in regular_layouts(whole.shape[1:], pieces, declared):
                yield (fit := Fit.under(layout, whole, ours.parts, ours.pieces, noise))
                if self._is_final(fit, ours, theirs) and (fit.holds or ours.starts_distinct):
                    return
        if kind is None and self._accumulates(ours):
            yield from (fit for fit in self._reduced_fits(ours, theirs, None) if fit.holds)

    def _accumulates(self, ours: History) -> bool:
        """Whether it may hold a partial sum: it starts at zero, and its terms do not read it.

        It must also be declared to differ between replicas, or else be reduced when it is used.
        """
        if ours.variable.accumulates or any(part[0].any() for part in ours.parts.values()):
            return ours.variable.accumulates
        if not (max(ours.pieces) > 0 or ours.variable.is_exchanged):
            return False
        readers = self._graph.descendants(ours.states[:1])
        joins = {t for t in readers if sum(parent in readers for parent in t.parents) > 1}
        return self._graph.descendants(joins).isdisjoint(ours.states[1:2])

    def _reduced_fits(self, ours: History, theirs: History, kind: str | None) -> Iterator[Fit]:
        total, noise = np.sum(theirs.distinct, axis=0), ours.noise + theirs.noise
        for groups, totals in sums(ours.parts, groups_among(self._capture, list(ours.parts))):
            for name in [kind] if kind else ["sum", "mean"]:
                count, theirs_count = (
                    (len(groups[0]), len(theirs.distinct)) if name == "mean" else (1, 1)
                )
                parts = {group[0]: part / count for group, part in zip(groups, totals, strict=True)}
                for layout in regular_layouts(total.shape[1:], [a.shape[1:] for a in totals]):
                    layout = layout._replace(description=f"partial {name}s")
                    yield Fit.under(layout, total / theirs_count, parts, range(len(parts)), noise)

    def _is_final(self, fit: Fit, ours: History, theirs: History) -> bool:
        """Whether no other layout could explain what this one does not."""
        is_whole = max(ours.pieces) == max(theirs.pieces) == 0
        is_pinned = is_whole or ours.starts_distinct or ours.name in self._declared
        return fit.holds or (fit.holds_for > 0 and is_pinned)

    def _match_by_values(
        self, ours: Mapping[History, Fit | None], theirs: Sequence[History]
    ) -> list[Outcome]:
        """Match single elements by their histories, whichever variables hold them."""
        if theirs and ours:
            parts = [part for history in theirs for part in history.distinct]
            pool = Columns(side_by_side([*parts, np.zeros((len(parts[0]), 1))]))
            noise = np.max([history.noise for history in theirs], axis=0)
        for history, regular in ours.items():
            fit, is_sure = None, False
            if theirs and self._layout_of(history) in (None, "any"):
                own = self._partners.get(history)
                fit, is_sure = self._closest(history, pool, own.noise if own else noise)
                if not fit.holds_for and history.starts_distinct:
                    # Changes that are far off pull its elements to the wrong partners.
                    fit, is_sure = self._closest(
                        history, pool.at_start, own.noise if own else noise
                    )
            self._settle(history, regular, fit, is_sure)
        missing = []
        for history in theirs:
            partner = next((o for o in ours if self._partners.get(o) is history), None)
            outcome = self._outcomes.get(partner) if partner else None
            if outcome and outcome.result.status != "agrees":
                continue
            if not self._is_covered(history, list(ours)):
                how = "some or all of the reference's values are in no variable of this run"
                missing.append(Outcome(Result(history.name, "variable", "not compared", how=how)))
        return missing

    def _closest(self, ours: History, pool: Columns, noise: Array) -> tuple[Fit, bool]:
        """The best fit of any order, and whether the order is more than a guess."""
        index = pool.nearest(side_by_side(ours.parts.values()))
        indices = np.split(index, np.cumsum([part[0].size for part in ours.parts.values()])[:-1])
        fit = Fit.under(
            Layout(_ANY, indices), pool.values, ours.parts, range(len(indices)), noise + ours.noise
        )
        firsts = list(dict.fromkeys(int(own[0]) for own in indices))
        is_orderly = all(a < b for a, b in pairwise(firsts)) and all(
            (np.diff(own) > 0).all() for own in indices
        )
        # A second step reads the first one's changes, and would differ if they were misplaced.
        is_read = self._capture.steps > 1
        return fit, ours.starts_distinct or is_orderly or is_read or self._layout_of(ours) == "any"

    def _is_covered(self, theirs: History, ours: Sequence[History]) -> bool:
        wanted = side_by_side(theirs.distinct)
        held = side_by_side([np.zeros((len(wanted), 1)), *(p for h in ours for p in h.distinct)])
        return all(map(close, held[:, Columns(held).nearest(wanted)], wanted, 2 * theirs.noise))

    def _settle(self, ours: History, regular: Fit | None, fit: Fit | None, is_sure: bool) -> None:
        theirs = self._partners.get(ours)
        declare = f"Declare its layout, such as --layout {ours.name}=any or {ours.name}=ignore."
        if fit and fit.holds and not is_sure:
            why = "it has the reference's values in an order that one step cannot confirm"
            self._say(ours, "not compared", f"{why}. {declare}")
        elif fit and (fit.holds or (fit.holds_for and ours.starts_distinct)):
            self._judge(ours, fit)
        elif regular and regular.holds_for:
            self._judge(ours, regular)
        elif self._is_counter(ours):
            self._say(ours, "left out", "it only counts")
        elif regular and regular.layout == "equal" and (right := _right_at_start(regular)):
            wrong = replica_list(ours.parts.keys() - right)
            how = How(
                "unequal-start",
                f"the reference's at the start on {replica_list(right)}, but not on {wrong}",
            )
            self._outcomes[ours] = Outcome(
                Result(ours.name, "variable", "differs", "equal", how.text, 0), ours.states[:1], how
            )
        elif theirs and fit and fit.holds_for:
            self._judge(ours, fit)
        else:
            self.strangers.append(ours)
            why = (
                "it does not start with the reference's values"
                if theirs
                else "the reference has nothing like it"
            )
            self._say(
                ours, "not compared", f"{why}. If that is meant, pass --layout {ours.name}=ignore."
            )

    def _is_counter(self, ours: History) -> bool:
        """Whole numbers that no data and no other replica affects, as of micro-batches."""
        return all((part == np.rint(part)).all() for part in ours.parts.values()) and not any(
            t.over or t.kind is Kind.INPUT or (t.kind is Kind.VARIABLE and t.name != ours.name)
            for t in self._graph.ancestors(ours.states)
        )

    def _judge(self, ours: History, fit: Fit) -> None:
        steps = range(1, len(fit.noise))
        if fit.holds and all(map(fit.is_loose, steps)):
            self._say(ours, "not compared", "rounding alone moves it too far to tell")
        elif fit.holds and np.isnan(joined(ours.states[1].values.values())).any():
            self._say(ours, "not compared", "it is NaN in both runs")
        elif fit.holds:
            worst = max(steps, key=lambda step: fit.errors[step] / fit.tolerances[step])
            self._outcomes[ours] = Outcome(
                Result(ours.name, "variable", "agrees", fit.layout, "", None, *fit.relative(worst))
            )
        elif self._is_counter(ours):
            self._say(ours, "left out", "it only counts")
        else:
            step = fit.holds_for
            how = how_differs(*fit.row(step), groups_among(self._capture, list(fit.found)))
            result = Result(
                ours.name, "variable", "differs", fit.layout, how.text, step, *fit.relative(step)
            )
            self._outcomes[ours] = Outcome(result, [ours.states[step]], how)

    def _say(self, ours: History, status: Status, why: str) -> None:
        self._outcomes[ours] = Outcome(Result(ours.name, "variable", status, how=why.rstrip(".")))


def _right_at_start(fit: Fit) -> list[int]:
    found, expected, noise = fit.row(0)
    return [replica for replica in found if close(found[replica], expected[replica], noise)]


def _paired(
    ours: Sequence[History], theirs: Sequence[History]
) -> Iterator[tuple[History, History]]:
    """By name. Names that were not given shift as variables are added, so lines come first."""
    lines: defaultdict[Source, tuple[list[History], list[History]]] = defaultdict(lambda: ([], []))
    for side, histories in enumerate((ours, theirs)):
        for history in histories:
            lines[history.states[0].site.source][side].append(history)
    left = {history.name: history for history in theirs}
    unpaired = []
    for own, others in lines.values():
        if len(own) == len(others) and {h.name for h in own} != {h.name for h in others}:
            yield from zip(own, (left.pop(other.name) for other in others), strict=True)
        else:
            unpaired += own
    yield from ((history, left[history.name]) for history in unpaired if history.name in left)
