"""Einstein summation, as transposes, sums and matrix products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

from replicasim import ops
from replicasim._ir.node import check_tensors, numbered, op_error
from replicasim._ir.tensor import Tensor
from replicasim.errors import ProgramError
from replicasim.ops._indexing.shape import reshaped
from replicasim.ops._math.elementwise import require_one_dtype

# An axis is labelled by its letter. Under an ellipsis it is "-1" for the last, "-2", and so on.
Labels = list[str]


class _Operand(NamedTuple):
    t: Tensor
    labels: Labels

    def arranged(self, *groups: Labels) -> Tensor:
        """The tensor with one axis for each group of labels. Those that it lacks count as 1."""
        extents = dict(zip(self.labels, self.t.shape, strict=True))
        order = [self.labels.index(label) for g in groups for label in g if label in extents]
        t = self.t if order == sorted(order) else ops.transpose(self.t, order)
        return reshaped(t, (math.prod(extents.get(label, 1) for label in g) for g in groups))

    def summed_to(self, needed: Collection[str]) -> "_Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Operand(ops.sum(self.t, axes), kept) if axes else self

    def without_repeats(self) -> "_Operand":
        """The diagonal, wherever a label stands more than once."""
        label = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if label is None:
            return self
        same = [axis for axis, other in enumerate(self.labels) if other == label]
        rest = [axis for axis in range(self.t.rank) if axis not in same]
        extent = self.t.shape[same[0]]
        shape = (*(self.t.shape[axis] for axis in rest), extent ** len(same))
        step = sum(extent**power for power in range(len(same)))
        diagonal = reshaped(ops.transpose(self.t, rest + same), shape)[..., ::step]
        return _Operand(diagonal, [*(self.labels[axis] for axis in rest), label]).without_repeats()


def _labels(term: str, hidden: int) -> Labels:
    """A term's labels, where its ellipsis, if it has one, stands for `hidden` axes."""
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, range(-hidden if ellipsis else 0, 0)), *after]


def _parse(equation: str, ts: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    for term in (*terms, right):
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?", term):
            raise ProgramError(f"'{term}' must be letters, with at most one '...'.")
    if len(terms) != len(ts):
        raise ProgramError(f"'{equation}' has {len(terms)} operands, but {len(ts)} were given.")
    inputs = []
    for term, t in zip(terms, ts, strict=True):
        inputs.append(_labels(term, t.rank - len(term.replace("...", ""))))
        if len(inputs[-1]) != t.rank:
            raise ProgramError(f"'{term}' does not fit the {t.rank} axes of '{t.name}'.")

    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in counts.items() if n == 1 and c.isalpha()))
    output = _labels(right, sum(not label.isalpha() for label in counts))
    for label in output:
        if label not in counts or output.count(label) > 1:
            raise ProgramError(f"'{label}' must stand once in the result, and in some operand.")
    return inputs, output


def _extents(inputs: Sequence[Labels], ts: Sequence[Tensor]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for labels, t in zip(inputs, ts, strict=True):
        own: dict[str, int] = {}
        for label, extent in zip(labels, t.shape, strict=True):
            known = own.get(label, extents.get(label, 1))
            if known != extent and (label in own or 1 not in (known, extent)):
                name = f"'{label}'" if label.isalpha() else "an axis under '...'"
                raise ProgramError(f"{name} has the extents {known} and {extent}.")
            own[label] = extent
        extents |= {label: n for label, n in own.items() if n != 1 or label not in extents}
    return extents


def _product(a: _Operand, b: _Operand, needed: set[str], extents: dict[str, int]) -> _Operand:
    a, b = a.summed_to(needed | {*b.labels}), b.summed_to(needed | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    each = [[label] for label in batch]
    if not inner:
        t = a.arranged(*each, rows, []) * b.arranged(*each, [], columns)
    elif a.t.dtype.is_floating_point:
        t = a.arranged(*each, rows, inner) @ b.arranged(*each, inner, columns)
    else:
        # matmul takes only floats.
        t = ops.sum(a.arranged(*each, rows, inner, []) * b.arranged(*each, [], inner, columns), -2)
    labels = batch + rows + columns
    return _Operand(reshaped(t, (extents[label] for label in labels)), labels)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """The sum of products that an equation such as `"bqd,bkd->bqk"` describes, as in NumPy.

    `...` stands for axes that broadcast. Without `->`, the result has those axes and then the
    letters that stand once, in alphabetical order. Operands are multiplied two at a time, first
    the pair whose result is smallest.
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum takes an equation such as 'ij,jk->ik' first, not {equation!r}.")
    ts = [*operands[0]] if operands and isinstance(operands[0], list | tuple) else [*operands]
    check_tensors(**numbered("operands", ts))
    try:
        inputs, output = _parse(equation, ts)
        extents = _extents(inputs, ts)
        require_one_dtype(*(t.spec for t in ts))
    except ProgramError as cause:
        raise op_error("einsum", cause, ts) from None

    pending = []
    for t, labels in zip(ts, inputs, strict=True):
        # An axis of extent 1 may broadcast, so it is dropped here and put back at the end.
        kept = [label for label, extent in zip(labels, t.shape, strict=True) if extent != 1]
        pending.append(
            _Operand(reshaped(t, map(extents.__getitem__, kept)), kept).without_repeats()
        )

    def needed(pair: tuple[int, int]) -> set[str]:
        others = (x.labels for index, x in enumerate(pending) if index not in pair)
        return {*output}.union(*others) & {*pending[pair[0]].labels, *pending[pair[1]].labels}

    while len(pending) > 1:
        pairs = combinations(range(len(pending)), 2)
        i, j = min(pairs, key=lambda pair: math.prod(extents[label] for label in needed(pair)))
        pending[i] = _product(pending[i], pending[j], needed((i, j)), extents)
        del pending[j]
    result = pending[0].summed_to(output).arranged(*([label] for label in output))
    return ops.identity(result) if result is ts[0] else result
