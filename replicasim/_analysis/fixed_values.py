"""The conditions that `replica_index` and constants fix for each replica, and their values.

This is constant propagation over the SSA form, with a value for each replica. It is optimistic,
so a value that a loop passes on unchanged stays fixed. Variables are never fixed, since the host
may write them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cache

import numpy as np

from replicasim._analysis.probe import run_kernel
from replicasim._analysis.ssa import SsaForm, SsaValue
from replicasim._program.program import Branch, Program, Step, walk
from replicasim._program.storage import Buffer, View
from replicasim._support.arrays import Array
from replicasim._support.traversal import reached, settle

# For each replica, the side that it takes, or None if only a run can tell.
Sides = tuple[bool | None, ...]


class _Open(Enum):
    NOT_YET_SEEN = auto()
    VARIES = auto()


# The bytes of a whole buffer on one replica.
_Held = bytes | _Open


def decided_branches(program: Program) -> dict[Step, Sides]:
    steps = list(walk(program.steps))
    branches = [step for step in steps if isinstance(step.op, Branch)]
    if not branches or not any(map(_is_index, steps)):
        return {}
    needed = _steps_behind(branches, steps)
    relevant = program.with_steps(lambda step: step if step.blocks or step in needed else None)
    ssa = SsaForm(replace(relevant, variables=()))
    indexed = reached([v for v in ssa.all if v.step and _is_index(v.step)], lambda v: v.users)
    varying = _varying(ssa)
    conditions = {
        branch: condition
        for branch, copy in zip(
            branches, (s for s in walk(relevant.steps) if isinstance(s.op, Branch)), strict=True
        )
        if (condition := ssa.conditions.get(copy)) in indexed and condition not in varying
    }
    wanted = reached(conditions.values(), lambda v: (x for x in v.inputs if x not in varying))
    values = _Values(program.replicas, [v for v in ssa.all if v in wanted])
    return {
        branch: tuple(map(_side_of(branch), values.of(condition)))
        for branch, condition in conditions.items()
    }


def _is_index(step: Step) -> bool:
    return step.op.over is not None and not step.inputs


def _is_pure(step: Step) -> bool:
    return step.op.deterministic and step.op.effect is None and not step.grouping


def _steps_behind(branches: Sequence[Step], steps: Sequence[Step]) -> set[Step]:
    """The steps that may lead to a condition, which spares the SSA form the rest of a model."""
    writers: defaultdict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for view in step.outputs:
            writers[view.buffer].append(step)

    def earlier(step: Step) -> list[Step]:
        inputs = step.inputs if _is_pure(step) else ()
        return [writer for view in inputs for writer in writers.pop(view.buffer, ())]

    return reached(branches, earlier)


def _varying(ssa: SsaForm) -> set[SsaValue]:
    """The values that plainly vary on every replica, so that no kernel is run for their sake."""
    starts = [ssa.blank, *(v for v in ssa.all if v.step and not _is_pure(v.step))]
    seen: set[SsaValue] = set()

    def following(value: SsaValue) -> list[SsaValue]:
        seen.add(value)
        return [user for user in value.users if not user.branch or seen >= {*user.inputs[:2]}]

    return reached(starts, following)


def _side_of(branch: Step) -> Callable[[_Held], bool | None]:
    @cache
    def side(held: _Held) -> bool | None:
        return bool(_elements(branch.inputs[0], held)) if isinstance(held, bytes) else None

    return side


class _Values:
    def __init__(self, replicas: int, values: Sequence[SsaValue]) -> None:
        self._replicas = replicas
        self._unknown = (_Open.VARIES,) * replicas
        self._held: dict[SsaValue, tuple[_Held, ...]]
        self._held = dict.fromkeys(values, (_Open.NOT_YET_SEEN,) * replicas)
        settle(values, self._update)

    def _update(self, value: SsaValue) -> Sequence[SsaValue]:
        old, self._held[value] = self._held[value], self._computed(value)
        return value.users if self._held[value] != old else ()

    def of(self, value: SsaValue) -> tuple[_Held, ...]:
        return self._held.get(value, self._unknown)

    def _computed(self, value: SsaValue) -> tuple[_Held, ...]:
        step, view = value.step, value.view
        if view and not step:
            assert view.buffer.data is not None
            return (view.buffer.data.tobytes(),) * self._replicas
        grouping = step.op.over if step else None
        side = value.branch and _side_of(value.branch)
        results: dict[tuple[object, ...], _Held] = {}
        row = []
        inputs = [self.of(x) for x in value.inputs]
        for replica in range(self._replicas):
            given = [x[replica] for x in inputs]
            if (key := (grouping and grouping.position_of(replica), *given)) not in results:
                results[key] = _chosen(side, *given) if side else _result(value, given, replica)
            row.append(results[key])
        return tuple(row)


def _chosen(side: Callable[[_Held], bool | None], *given: _Held) -> _Held:
    then, otherwise, condition = given
    if condition is _Open.VARIES:
        return _either([then, otherwise])
    return condition if condition is _Open.NOT_YET_SEEN else then if side(condition) else otherwise


def _either(given: Iterable[_Held]) -> _Held:
    seen = {*given} - {_Open.NOT_YET_SEEN}
    return _Open.VARIES if len(seen) > 1 else next(iter(seen), _Open.NOT_YET_SEEN)


def _result(value: SsaValue, given: Sequence[_Held], replica: int) -> _Held:
    if not (value.step or value.patches):
        return _either(given)
    known = [held for held in given if isinstance(held, bytes)]
    if len(known) < len(given):
        return _Open.VARIES if _Open.VARIES in given else _Open.NOT_YET_SEEN
    if value.step:
        return _run(value, known, replica)
    view, whole = value.inputs[0].view, bytearray(known[1])
    assert view
    _elements(view, whole)[...] = _elements(view, known[0])
    return bytes(whole)


def _elements(view: View, whole: bytes | bytearray) -> Array:
    dtype, window = view.buffer.spec.dtype.as_numpy(), view.window
    strides = [stride * dtype.itemsize for stride in window.strides]
    return np.ndarray(window.shape, dtype, whole, window.offset * dtype.itemsize, strides)


def _run(value: SsaValue, given: Sequence[bytes], replica: int) -> _Held:
    step, out = value.step, value.view
    assert step and out
    op = step.op

    arrays = {
        view: np.zeros(view.window.shape, op.kernel_dtype(view.spec.dtype).as_numpy())
        for view in step.operands
    }
    for view, held in zip(value.reads, given, strict=True):
        arrays[view][...] = _elements(view, held)
    whole = bytearray(out.buffer.spec.nbytes)
    try:
        with np.errstate(all="ignore"):
            run_kernel(op, [arrays[view] for view in step.operands], replica)
            _elements(out, whole)[...] = arrays[out]
    except Exception:
        # This replica may never reach the step. If it does, the run reports the failure.
        return _Open.VARIES
    return bytes(whole)
