"""Writing steps whose operands are all strided views, whatever views the user took."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from replicasim._ir.locations import Placement
from replicasim._ir.op import Copy, Op, ViewOp
from replicasim._ir.spec import TensorSpec
from replicasim._program.indirect import Indirect, Value
from replicasim._program.program import Step
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim._support.source import Source
from replicasim.errors import ProgramError
from replicasim.ops._indexing.shape import Reshape, Transpose
from replicasim.ops._indexing.slicing import Concat

# Views that take a tensor apart and join it again multiply the ways to its storage.
_MOST_PATHS = 100_000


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

    def emit(self, op: Op, inputs: Iterable[View], outputs: Iterable[View]) -> None:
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
        """Overwrite the storage behind `target` with the elements of `view`."""
        if isinstance(target, Indirect) and target.depth > 2 and target.paths > _MOST_PATHS:
            raise ProgramError(
                f"it writes through nested views with over {_MOST_PATHS:,} parts, which is the "
                "limit. Use ops.concat in place of some concat_."
            )
        if target != view:
            self._scatter(target, view, set(), {})

    def read(self, value: Value) -> View:
        """A view with `value`'s elements as they are now; for an indirect one, of a copy."""
        return value if isinstance(value, View) else self._gather(value, {})

    def _gather(self, value: Value, gathered: dict[Indirect, View]) -> View:
        if isinstance(value, View):
            return value
        if value not in gathered:
            parts = [self._gather(part, gathered) for part in value.parts]
            if isinstance(value.op, Concat):
                gathered[value] = temporary(value.name, value.spec, parts[0].buffer.placement)
                self.emit(value.op, parts, [gathered[value]])
            else:
                gathered[value] = self._through(parts[0], value.op, value.name, value.spec)
        return gathered[value]

    def _through(self, view: View, op: ViewOp, name: str, spec: TensorSpec) -> View:
        return view.through(op, name, spec) or dense_view(self.copy(view), op, name, spec)

    def _scatter(
        self, target: Value, view: View, written: set[View], gathered: dict[Indirect, View]
    ) -> None:
        if not target.spec.nelms:
            return
        if isinstance(target, View):
            if target in written:
                raise ProgramError("it writes through a concat_ that holds one tensor twice.")
            written.add(target)
            # Other parts of a concat_ may read what this one writes.
            gathered.clear()
            self.emit(Copy(), [view], [target])
            return
        op, parts = target.op, target.parts
        if isinstance(op, Concat):
            for window, part in zip(op.windows([p.spec.shape for p in parts]), parts, strict=True):
                self._scatter(
                    part, self._through(view, window, part.name, part.spec), written, gathered
                )
            return
        (part,) = parts
        if isinstance(op, Reshape | Transpose):
            inverse = Reshape(part.spec.shape) if isinstance(op, Reshape) else Transpose(op.inverse)
            self._scatter(
                part, self._through(view, inverse, part.name, part.spec), written, gathered
            )
        else:
            whole = self.copy(self._gather(part, gathered))
            self.emit(Copy(), [view], [dense_view(whole, op, target.name, target.spec)])
            self._scatter(part, whole, set(), gathered)


def temporary(name: str, spec: TensorSpec, placement: Placement) -> View:
    return Buffer(name, spec, Lifetime.TEMPORARY, placement).whole()


def dense_view(whole: View, op: ViewOp, name: str, spec: TensorSpec) -> View:
    """A view of a dense array, which strides can always express."""
    view = whole.through(op, name, spec)
    assert view is not None
    return view
