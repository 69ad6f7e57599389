"""What an output stream carried in one step, and the ways in which that may make a whole."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from replicasim._compare.capture import Capture, Captured, Kind, Values
from replicasim._compare.judge.histories import Fit
from replicasim._compare.judge.layouts import Declared, regular_layouts, wholes
from replicasim._compare.judge.numbers import close, finite
from replicasim._compare.judge.wording import Groups, group_name, groups_among, sums
from replicasim._support.arrays import Array


class Form(NamedTuple):
    """One way to put an output's slices together."""

    # The axis along which a replica's transfers are joined, or the reduction of them.
    join: str | int = 0
    # The reduction over the replicas, if there is one, and its groups.
    reduction: str = ""
    groups: Groups = ()

    def __str__(self) -> str:
        words = [f"{self.join} over transfers"] * isinstance(self.join, str)
        if self.reduction:
            words.append(f"{self.reduction} over {group_name(self.groups)}")
        return ", ".join(words)


class Sent:
    def __init__(self, capture: Capture, tensors: Sequence[Captured], native: bool = False) -> None:
        """With `native`, it has the values that the script was given, not those of float64."""
        self.capture, self.tensors = capture, tensors
        self.noise = max(tensor.noise for tensor in tensors)
        runs = (t.native if native and t.native else t.values for t in tensors)
        self.slices: dict[int, list[Array]] = {}
        for replica, array in sorted((p for run in runs for p in run.items()), key=lambda p: p[0]):
            self.slices.setdefault(replica, []).append(finite(array))
        self.first = next(iter(self.slices.values()))
        self.ways = groups_among(capture, list(self.slices))

    def combined(self, form: Form) -> Values:
        """For each replica or group, one array behind an axis for the one step."""
        parts = {
            r: getattr(np, form.join)(own, axis=0)[None]
            if isinstance(form.join, str)
            else np.concatenate([np.atleast_1d(a) for a in own], form.join)[None]
            for r, own in self.slices.items()
        }
        if not form.reduction:
            return parts
        reduce = getattr(np, form.reduction)
        return {group[0]: reduce([parts[r] for r in group], axis=0) for group in form.groups}

    def forms(self, join: str | int, reductions: Sequence[str]) -> list[Form]:
        ways = (groups for groups, _ in sums(self.combined(Form(join)), self.ways))
        return [Form(join), *(Form(join, name, groups) for groups in ways for name in reductions)]

    def wholes(self, form: Form) -> Iterator[Array]:
        distinct: list[Array] = []
        for part in self.combined(form).values():
            if not any(close(part, other, self.noise) for other in distinct):
                distinct.append(part)
        return wholes(distinct)


def sent_in(capture: Capture) -> dict[str, dict[int, Sent]]:
    """By the stream's name and the step."""
    streams: defaultdict[str, dict[int, list[Captured]]] = defaultdict(dict)
    for tensor in capture.tensors:
        if tensor.kind is Kind.OUTPUT and tensor.elements:
            streams[tensor.name].setdefault(tensor.step, []).append(tensor)
    return {
        name: {step: Sent(capture, own) for step, own in steps.items()}
        for name, steps in streams.items()
    }


def fits(ours: Sent, theirs: Sent, declared: Declared | None) -> Iterator[tuple[Form, Fit]]:
    """Under each form and each usual layout. The plainest come first."""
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
        forms = [(form, ours.combined(form)) for form in ours.forms(join, kinds)]
        for whole in (w for form in theirs.forms(join, kinds) for w in theirs.wholes(form)):
            for form, values in forms:
                shapes = [array.shape[1:] for array in values.values()]
                for layout in regular_layouts(
                    whole.shape[1:], shapes, None if is_reduced else declared
                ):
                    words = [str(form), layout.description * (layout.description != "equal")]
                    layout = layout._replace(description=", ".join(filter(None, words)) or "equal")
                    yield form, Fit.under(layout, whole, values, range(len(values)), noise)
