"""Writing steps whose operands are all strided views, whatever views the user took."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from replicasim._compiler.program import Step
from replicasim._compiler.storage import Buffer, Lifetime, View
from replicasim._ir.locations import Placement
from replicasim._ir.op import Copy, Op, ViewOp
from replicasim._ir.spec import TensorSpec
from replicasim._source import Source
from replicasim.errors import ProgramError
from replicasim.ops._slicing import Concat


@dataclass(frozen=True)
class Indirect:
    """A view that strides cannot express. It is gathered to be read and scattered when written."""

    op: ViewOp | Concat
    parts: tuple[Value, ...]
    name: str
    spec: TensorSpec


Value = View | Indirect


class Emitter:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        # The line that new steps are credited to.
        self.source = Source("", 0)

    @contextmanager
    def into(self, steps: list[Step]) -> Iterator[list[Step]]:
        outer, self.steps = self.steps, steps
        try:
            yield steps
        finally:
            self.steps = outer

    def emit(self, op: Op, inputs: Sequence[View], outputs: Sequence[View]) -> None:
        self.steps.append(Step(op, tuple(inputs), tuple(outputs), self.source))

    def copy(
        self,
        value: Value,
        name: str | None = None,
        placement: Placement | None = None,
    ) -> View:
        """A value as it is now, in a buffer of its own."""
        view = self.read(value)
        result = temporary(name or view.name, view.spec, placement or view.buffer.placement)
        self.emit(Copy(), [view], [result])
        return result

    def assign(self, target: Value, view: View) -> None:
        if target != view:
            with self.writing(target) as destination:
                self.emit(Copy(), [view], [destination])

    def read(self, value: Value) -> View:
        return self._gather(value, [])

    @contextmanager
    def writing(self, value: Value) -> Iterator[View]:
        """A view for steps to overwrite, such that the write reaches `value`'s storage."""
        gathered: list[tuple[View, View]] = []
        view = self._gather(value, gathered)
        if view.buffer.lifetime is Lifetime.CONSTANT:
            view = self.copy(view)
        yield view
        origins = [
            origin for _, origin in gathered if origin.buffer.lifetime is not Lifetime.CONSTANT
        ]
        if len(set(origins)) < len(origins):
            raise ProgramError("it writes through a concat_ that holds one tensor twice.")
        for copy, origin in reversed(gathered):
            if origin.buffer.lifetime is not Lifetime.CONSTANT:
                self.emit(Copy(), [copy], [origin])

    def _gather(self, value: Value, gathered: list[tuple[View, View]]) -> View:
        """A view with `value`'s elements. Each copy made goes in `gathered`, with its origin."""
        if isinstance(value, View):
            return value
        parts = [self._gather(part, gathered) for part in value.parts]
        if isinstance(value.op, Concat):
            joined = temporary(value.name, value.spec, parts[0].buffer.placement)
            self.emit(value.op, parts, [joined])
            windows = value.op.windows([part.spec.shape for part in parts])
            for window, part in zip(windows, parts, strict=True):
                gathered.append((dense_view(joined, window, part.name, part.spec), part))
            return joined
        (part,) = parts
        if view := part.through(value.op, value.name, value.spec):
            return view
        gathered.append((dense := self.copy(part), part))
        return dense_view(dense, value.op, value.name, value.spec)


def temporary(name: str, spec: TensorSpec, placement: Placement) -> View:
    return Buffer(name, spec, Lifetime.TEMPORARY, placement).whole()


def dense_view(whole: View, op: ViewOp, name: str, spec: TensorSpec) -> View:
    """A view of a dense array, which strides can always express."""
    view = whole.through(op, name, spec)
    assert view is not None
    return view


def view_of(op: Op, parts: Sequence[Value], name: str, spec: TensorSpec) -> Value:
    assert isinstance(op, ViewOp | Concat)
    first = parts[0]
    if isinstance(op, ViewOp) and isinstance(first, View):
        return first.through(op, name, spec) or Indirect(op, (first,), name, spec)
    return Indirect(op, tuple(parts), name, spec)


def renamed(value: Value, name: str, spec: TensorSpec) -> Value:
    return replace(value, name=name, spec=spec)
