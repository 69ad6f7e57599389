"""Comparing what the runs send to the host.

An output may be whole on each replica, or in pieces, or in parts that the host is to add up.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from replicasim._compare.comparison import Result, Status
from replicasim._compare.judge.histories import Fit, Outcome
from replicasim._compare.judge.layouts import Declared
from replicasim._compare.judge.numbers import Pool, close, is_varied, joined
from replicasim._compare.judge.parts import is_estimate, is_fragment, is_local
from replicasim._compare.judge.printed import Shown, shown
from replicasim._compare.judge.relations import Relations
from replicasim._compare.judge.sent import Form, Sent, fits, sent_in
from replicasim._compare.judge.wording import REORDERED, How, groups_among, how_differs
from replicasim._support.words import replica_list


class Outputs:
    def __init__(
        self, relations: Relations, declared: Mapping[str, Declared], is_regular: bool
    ) -> None:
        """`is_regular` says that no variable is rearranged in a way that an output might follow."""
        self._relations, self._declared, self._is_regular = relations, declared, is_regular
        self._graph = relations.ours

    def compare(self) -> Iterator[Outcome]:
        theirs, ours = sent_in(self._relations.theirs.capture), sent_in(self._graph.capture)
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

    def _judge(self, name: str, ours: Sent, theirs: Sent) -> Outcome:
        declared, plain = self._declared.get(name), []
        for form, fit in fits(ours, theirs, None if declared == Declared("any") else declared):
            if not fit.holds:
                plain += [fit] * (not form.reduction or bool(declared))
            elif np.isnan(joined(ours.tensors[0].values.values())).all():
                return _said(name, "not compared", "it is NaN in both runs")
            elif fit.is_loose(0):
                return _said(name, "not compared", "rounding alone moves it too far to tell")
            elif form.reduction and not declared and self._is_misread(ours, theirs, form, fit):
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
        self, name: str, ours: Sent, theirs: Sent, best: Fit | None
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
            whole = wanted[0].flat[0]
            if (
                is_partial
                and (not rest or rest[0] < holders[0])
                and shown(ours, theirs, whole, whole) is not Shown.PART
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
        if is_local(ours, self._relations):
            return _said(
                name,
                "left out",
                "each replica works it out from its own share, and the tensors that it uses match",
            )
        return None

    def _is_misread(self, ours: Sent, theirs: Sent, form: Form, fit: Fit) -> bool:
        """Whether parts that make the right whole are not put together by anything."""
        native = Sent(ours.capture, ours.tensors, native=True)
        whole = next(iter(native.combined(form).values())).flat[0]
        match shown(native, theirs, whole, next(iter(fit.expected.values())).flat[0]):
            case Shown.WHOLE:
                return False
            case Shown.PART:
                return not is_estimate(ours, form, self._relations)
            case Shown.NEITHER:
                return is_fragment(ours, form, self._graph)

    def _differs(self, name: str, ours: Sent, fit: Fit) -> Outcome:
        how: How = how_differs(*fit.row(0), groups_among(ours.capture, list(fit.found)))
        step = ours.tensors[0].step
        return Outcome(
            Result(name, "output", "differs", fit.layout, how.text, step, *fit.relative(0)),
            ours.tensors,
            how,
        )


def _said(name: str, status: Status, why: str) -> Outcome:
    return Outcome(Result(name, "output", status, how=why))
