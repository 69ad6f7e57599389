"""How one step's formula reaches its operands.

The elements of a domain are numbered in order, whatever its shape. So two steps can share a loop
even with a reshape between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, cast

from replicasim import dtypes
from replicasim._ir.formula import Value
from replicasim._ir.op import Op
from replicasim._program.program import Step
from replicasim._program.storage import Buffer, View, Window
from replicasim._support.arrays import Shape

# The length and stride of each axis, outermost first.
Runs = tuple[tuple[int, int], ...]

_FLOATS = ("float32", "float16", "bfloat16")
_COUNTERS = ("int32", "uint32")


class Access(NamedTuple):
    """The element of a buffer that each element of a domain reads or writes."""

    # The position of the buffer, among those of a step or of a chain.
    buffer: int
    dtype: dtypes.dtype
    offset: int
    runs: Runs

    def cuts(self) -> set[int]:
        """The counts of elements after which one of its axes starts again."""
        return {prod(n for n, _ in self.runs[axis:]) for axis in range(1, len(self.runs))}

    def repeated(self, times: int) -> "Access":
        """In a domain where each element has become this many in a row."""
        if times == 1:
            return self
        return self._replace(runs=_merged([*self.runs, (times, 0)]))

    def strides(self, shape: Shape) -> Shape:
        """In loops of these extents, which are cut wherever it is."""
        window = _window(self.runs).reshape(shape)
        assert window is not None
        return tuple(stride * (n > 1) for n, stride in zip(shape, window.strides, strict=True))


@dataclass(frozen=True, eq=False)
class Form:
    """What steps of one op share if their operands have the same shapes, strides and dtypes."""

    op: Op
    size: int
    # The length of the rows that it reduces, or 0.
    row: int
    stores: tuple[Access, ...]
    loads: tuple[Access, ...]
    # For each store, whether it is a column sum, which no later member of a chain can use.
    at_end: tuple[bool, ...]
    cuts: frozenset[int]


def results_of(op: Op, stores: Sequence[Access], inputs: Sequence[Value]) -> list[Value]:
    found = op.formula(*inputs)
    return [
        Value("column_sum" if store.runs[-1][1] else "row_sum", *value.arguments)
        if value.kind == "sum"
        else value
        for store, value in zip(stores, [found] if isinstance(found, Value) else found, strict=True)
    ]


def form_of(step: Step, numbers: dict[Buffer, int]) -> Form | None:
    """None if the step, whose op has a formula, gets no native kernel."""
    if not _has_native_dtypes(step) or not all(view.spec.nelms for view in step.operands):
        return None
    domain = step.op.domain(step.outputs, step.inputs)
    if domain is None:
        return None
    shape, row = domain.shape, domain.shape[-1] if domain.by_rows else 0
    views = cast(list[View], [*domain.outputs, *domain.inputs])
    strides = [_broadcast(view.window, shape) for view in views]
    # Unless rows fix the order, the loops follow the result through memory.
    axes = range(len(shape))
    order = axes if row else sorted(axes, key=lambda axis: -abs(strides[0][axis]))
    accesses = [
        Access(
            numbers[view.buffer],
            view.spec.dtype,
            view.window.offset,
            _merged([(shape[axis], own[axis]) for axis in order]),
        )
        for view, own in zip(views, strides, strict=True)
    ]
    stores, loads = accesses[: len(domain.outputs)], accesses[len(domain.outputs) :]
    written = {store.buffer for store in stores}
    # A kernel writes as it goes, whereas NumPy notices an overlap and works on a copy.
    overlaps = any(load.buffer in written and load not in stores for load in loads)
    repeats = not row and any(stride == 0 for store in stores for _, stride in store.runs)
    cuts = frozenset({row} - {0}).union(*(access.cuts() for access in accesses))
    if overlaps or repeats or row == 1 or min(cuts, default=row) < row:
        return None
    results = results_of(step.op, stores, [Value("load", dtype=load.dtype) for load in loads])
    at_end = tuple(result.kind == "column_sum" for result in results)
    return Form(step.op, prod(shape), row, tuple(stores), tuple(loads), at_end, cuts)


def _has_native_dtypes(step: Step) -> bool:
    """Floats of at most 32 bits, and bools. A factor after them may be a step counter."""
    first = len(step.outputs)
    return all(
        (name := view.spec.dtype.name) in _FLOATS
        or name == "bool"
        or (name in _COUNTERS and position > first and step.op.takes_counters)
        for position, view in enumerate(step.operands)
    )


def _broadcast(window: Window, shape: Shape) -> Shape:
    own = [stride * (n > 1) for n, stride in zip(window.shape, window.strides, strict=True)]
    # A scalar factor may have more axes than the result.
    return tuple(([0] * len(shape) + own)[len(own) :])


def _window(runs: Sequence[tuple[int, int]]) -> Window:
    return Window(tuple(n for n, _ in runs), tuple(stride for _, stride in runs))


def _merged(runs: Sequence[tuple[int, int]]) -> Runs:
    return tuple(_window(runs).runs())
