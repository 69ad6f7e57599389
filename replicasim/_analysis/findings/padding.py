"""What the padding of each shard holds, and the reductions that it spoils.

Ops are asked by running their kernels. Made-up numbers stand in for values that are known only at
run time, and a result that is the same for all of them is taken not to depend on them.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Enum

import numpy as np

from replicasim._analysis.findings.finding import Finding, finding
from replicasim._analysis.probe import probe
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._program.program import Step
from replicasim._program.storage import View
from replicasim._support.arrays import Array, kind_of
from replicasim._support.traversal import settle


class _Fill(Enum):
    VARIES = "varies"
    # A member of its own, since NaN is not equal to itself.
    NAN = "NaN"


Fill = complex | _Fill

# Rates and scales, and for integers, counts.
_STAND_INS = ((0.375, 2), (0.8125, 3))
# Real elements: all above zero, then all below, so that a minimum and a maximum both show.
_SAMPLES = (np.array([1.5, 2.25, 4.0]), np.array([-1.5, -2.25, -4.0]))
# How many ops back samples start, so that the maximum of absolute values sees no negative ones.
_SAMPLE_DEPTH = 4


# A part's first value, and its length.
Padded = tuple[SsaValue, int]


def _spread(parts: Iterable[Padded]) -> dict[SsaValue, Padded]:
    """The values that are laid out like one of these parts, each with that part."""
    reached = {part[0]: part for part in parts}
    queue = deque(reached)
    while queue:
        value = queue.popleft()
        part = reached[value]
        for user in value.users:
            if user not in reached and (length := _length_in(user, value, part[1])):
                reached[user] = part[0], length
                queue.append(user)
    return reached


def _length_in(user: SsaValue, source: SsaValue, length: int) -> int:
    """The elements of a user that holds all of a padded value; 0 if it does not."""
    if user.step and user.view and user.step.op.joins_along is not None:
        is_whole = any(x is source and view.spec.nelms == length for view, x in user.operands)
        return user.view.spec.nelms * is_whole
    return length * _keeps_places(user, source, length)


def _keeps_places(user: SsaValue, source: SsaValue, length: int) -> bool:
    if user.step is None or user.view is None:
        return user.branch is None or source is not user.inputs[-1]
    op, spec = user.step.op, user.view.spec
    if op.remote_buffer:
        return source is user.inputs[0]
    if not (op.keeps_positions or spec.meta_shape):
        return False
    reads = (view for view, given in user.operands if given is source)
    return spec.nelms == length and any(view.spec.nelms == length for view in reads)


def padded_reductions(ssa: SsaForm) -> Iterator[Finding]:
    padded = _spread(filter(None, map(_padded_part, ssa.all)))
    reductions = [value for value in ssa.all if padded and _reduces(value, padded)]
    if not reductions:
        return
    padding = _Padding(ssa, padded)
    for value in reductions:
        if value.step and padding.changes(value):
            yield padding.report(value, value.step)


def _padded_part(value: SsaValue) -> Padded | None:
    if (slot := value.variable) and slot.reorder:
        length, shards, whole = slot.view.spec.nelms, slot.reorder.shards, slot.spec.nelms
    elif value.step and value.view and value.step.op.cuts_shard:
        assert value.step.op.over
        length, shards = value.view.spec.nelms, value.step.op.over.size
        whole = math.prod(value.view.spec.meta_shape)
    else:
        return None
    return (value, length) if length * shards > whole else None


def _reduces(value: SsaValue, padded: dict[SsaValue, Padded]) -> bool:
    if value.step is None or value.view is None or value.view.spec.nelms != 1:
        return False
    op = value.step.op
    if op.elementwise or op.moves_data or op.over:
        return False
    return any(_covers(view, given, padded) for view, given in value.operands)


def _covers(view: View, given: SsaValue, padded: dict[SsaValue, Padded]) -> bool:
    return given in padded and view.spec.nelms == padded[given][1]


class _Padding:
    def __init__(self, ssa: SsaForm, padded: dict[SsaValue, Padded]) -> None:
        self._padded = padded
        self._answers: dict[Hashable, Fill] = {}
        # The value in a shard's padding, or in all of a constant. Values not yet met are absent.
        self._fills: dict[SsaValue, Fill] = {}
        settle(ssa.all, self._update)

    def _update(self, value: SsaValue) -> Sequence[SsaValue]:
        old, new = self._fills.get(value), self._fill(value)
        if old is _Fill.VARIES or new == old:
            return ()
        self._fills[value] = new if old is None else _Fill.VARIES
        return value.users

    def _fill(self, value: SsaValue) -> Fill:
        step, view = value.step, value.view
        if value.variable:
            return 0 if value.variable.reorder else _Fill.VARIES
        if view is None:
            fills = {self._fills[side] for side in value.sides if side in self._fills} or {0}
            return fills.pop() if len(fills) == 1 else _Fill.VARIES
        if step is None:
            data = view.buffer.data
            return _fill_of(data) if data is not None and data.size == 1 else _Fill.VARIES

        given = tuple(self._fills[source] for _, source in value.operands)
        if step.op.cuts_shard:
            return 0
        if step.op.joins_along is not None:
            fills = {self._fills[part] for part in value.inputs if part in self._padded}
            return fills.pop() if len(fills) == 1 else _Fill.VARIES
        if step.op.over and step.op.keeps_positions:
            return 0 if given == (0,) else _Fill.VARIES
        if step.is_copy or step.op.remote_buffer:
            return given[0]
        if value not in self._padded and not view.spec.meta_shape:
            return _Fill.VARIES
        views = step.outputs + step.inputs
        question = step.op, given, views.index(view), *(v.spec.dtype for v in views)
        if question not in self._answers:
            self._answers[question] = self._ask(step, view, given)
        return self._answers[question]

    def _ask(self, step: Step, result: View, given: tuple[Fill, ...]) -> Fill:
        answers = set()
        for trial in range(len(_STAND_INS)):
            inputs = [_example(f, v, trial) for f, v in zip(given, step.inputs, strict=True)]
            answer = probe(step, inputs, result, 1)
            answers.add(_Fill.VARIES if answer is None else _fill_of(answer))
        return answers.pop() if len(answers) == 1 else _Fill.VARIES

    def changes(self, reduction: SsaValue) -> bool:
        """Whether a reduction gives another result with the padding than without it."""
        assert reduction.step and reduction.view
        for sample in _SAMPLES:
            bare, whole = [], []
            for view, given in reduction.operands:
                bare.append(self._elements(view, given, sample, _SAMPLE_DEPTH))
                last = [_example(self._fills[given], view, 0)] if bare[-1].size > 1 else []
                whole.append(np.concatenate([bare[-1], *last]))
            without, within = (probe(reduction.step, x, reduction.view, 1) for x in (bare, whole))
            if without is None or within is None:
                return any(self._fills[v] != 0 for v in reduction.inputs if v in self._padded)
            if not np.allclose(without, within, equal_nan=True):
                return True
        return False

    def _elements(self, view: View, value: SsaValue, sample: Array, depth: int) -> Array:
        """What some real elements of an operand could be."""
        if view.spec.nelms == 1 and value not in self._padded:
            return _example(self._fills[value], view, 0)
        step = value.step
        if depth and step and value.view and step.op.elementwise and value in self._padded:
            inputs = [self._elements(v, given, sample, depth - 1) for v, given in value.operands]
            if (result := probe(step, inputs, value.view, sample.size)) is not None:
                return result
        kind = view.spec.dtype.as_numpy().kind
        return sample > 0 if kind == "b" else abs(sample) if kind == "u" else sample

    def report(self, reduction: SsaValue, step: Step) -> Finding:
        view, given = next(pair for pair in reduction.operands if _covers(*pair, self._padded))
        fill, first = self._fills[given], self._padded[given][0]
        cut = first.step.source if first.step else first.variable.source if first.variable else ""
        if fill == 0:
            cause = f"The shard is padded with zeros ({cut}), and {step.op.label} counts them."
            remedy = (
                "All-gather the shard first, or for a mean, sum it and divide by the whole "
                "tensor's element count."
            )
        else:
            held = "NaN" if fill is _Fill.NAN else "other values" if fill is _Fill.VARIES else fill
            cause = f"The padding starts as zeros ({cut}), but here it holds {held}."
            remedy = "All-gather the shard first, or multiply it by a shard of a tensor of ones."
        return finding(
            "padding-in-reduction",
            view.name,
            step.source,
            f"{step.op.label} covers the padding of the shard '{view.name}', "
            "which changes its result.",
            cause,
            remedy,
        )


def _fill_of(element: Array) -> Fill:
    if kind_of(element.dtype) not in "biufc":
        return _Fill.VARIES
    number: complex = element.item()
    return number if number == number else _Fill.NAN


def _example(fill: Fill, view: View, trial: int) -> Array:
    """One element that holds a fill, or a stand-in for it."""
    if fill is not _Fill.VARIES:
        return np.array([np.nan if fill is _Fill.NAN else fill])
    kind = view.spec.dtype.as_numpy().kind
    return np.array([trial == 0 if kind == "b" else _STAND_INS[trial][kind in "iu"]])
