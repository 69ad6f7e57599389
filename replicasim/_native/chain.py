"""Neighbouring steps in one loop. Values pass between them in registers."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache

from replicasim._ir.op import Op
from replicasim._native.forms import Form, form_of
from replicasim._native.loop import Loop
from replicasim._program.program import Step
from replicasim._program.storage import Buffer

# More than a layer needs. A program in which nothing repeats would otherwise fill the memory.
_MOST_KEPT = 1024


class Chains:
    """Starts chains. Layers repeat, so it keeps the forms, loops and kernels that they work out."""

    def __init__(self) -> None:
        self._starts: dict[tuple[object, ...], tuple[Form, Loop] | None] = {}
        self.joined, self.plan = (
            lru_cache(_MOST_KEPT)(Loop.joined),
            lru_cache(_MOST_KEPT)(Loop.plan),
        )

    def start(self, step: Step) -> Chain | None:
        """The chain of only this step, or None if it has no native kernel."""
        if type(step.op).formula is Op.formula or not step.outputs:
            return None
        numbers: dict[Buffer, int] = {}
        operands = [
            (numbers.setdefault(view.buffer, len(numbers)), view.window, view.spec.dtype)
            for view in step.outputs + step.inputs
        ]
        try:
            found = self._starts[key := (step.op, *operands)]
        except KeyError:
            form, own = form_of(step, numbers), tuple(numbers.values())
            found = self._starts[key] = (form, Loop(form, own)) if form else None
        return Chain(self, step, numbers, *found) if found else None


class Chain:
    def __init__(
        self, known: Chains, step: Step, numbers: dict[Buffer, int], form: Form, loop: Loop
    ) -> None:
        self._known, self._numbers, self._form, self._loop = known, numbers, form, loop
        self.steps = [step]

    @property
    def is_plain_copy(self) -> bool:
        """Whether its first step only moves contiguous elements of one dtype."""
        form = self._form
        if not form.op.moves_data or len(form.loads) > 1 or form.cuts:
            return False
        return len({access.dtype for access in form.stores + form.loads}) == 1

    def join(self, other: Chain) -> bool:
        """Add a chain of one step, if that is right and saves a pass."""
        numbers, shares_tensor = self._numbers.copy(), False
        for buffer in other._numbers:
            if buffer not in numbers:
                numbers[buffer] = len(numbers)
            elif not shares_tensor:
                shares_tensor = buffer.spec.nelms > 1
        own = tuple(map(numbers.__getitem__, other._numbers))
        if loop := self._known.joined(self._loop, other._form, own, shares_tensor):
            self._loop, self._numbers = loop, numbers
            self.steps += other.steps
        return loop is not None

    def made(self) -> list[Buffer]:
        """The buffers whose earlier contents it does not read."""
        return [b for b, number in self._numbers.items() if number not in self._loop.read]

    def as_step(self, unstored: Collection[Buffer]) -> Step:
        """The call of its kernel, which leaves out the results in `unstored`."""
        buffers, dropped = list(self._numbers), frozenset(map(self._numbers.__getitem__, unstored))
        op, stores, loads = self._known.plan(self._loop, dropped)
        inputs = tuple([buffers[number].part(window) for number, window in loads])
        outputs = tuple([buffers[number].part(window) for number, window in stores])
        return Step(op, inputs, outputs, self.steps[0].source)
