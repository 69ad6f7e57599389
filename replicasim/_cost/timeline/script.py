"""A role's order of tasks as a short list of instructions, with each distinct cost listed once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from replicasim._analysis.rendezvous import Channel, Post, Repeated
from replicasim._cost.fusion import Charge, apart
from replicasim._cost.timeline.tasks import MARKS, Kind, Task
from replicasim._cost.timeline.waiting import Wait
from replicasim._ir.grouping import Grouping
from replicasim._program.program import Block, Step
from replicasim._support.source import Source

T = TypeVar("T")

# An instruction is one of these and two numbers.
COMPUTE = 0  # a segment
START = 1  # a call, and its stream
WAIT = 2  # how many calls may still run, and their stream
BRANCH = 3  # a branch
Instruction = tuple[int, int, int]


class Table(Generic[T]):
    """Numbers the distinct things that it is given."""

    def __init__(self) -> None:
        self.entries: list[T] = []
        self._numbers: dict[Hashable, int] = {}

    def number(self, entry: T, key: Hashable = None) -> int:
        number = self._numbers.setdefault(entry if key is None else key, len(self.entries))
        if number == len(self.entries):
            self.entries.append(entry)
        return number


class Kernel(NamedTuple):
    label: str
    source: Source
    charge: int


class Side(NamedTuple):
    """One side of a branch: how often it runs each kernel, call and inner branch."""

    kernels: Counter[int]
    calls: Counter[int]
    branches: Counter[int]


class Catalogue:
    """All that the instructions of a program's roles refer to."""

    def __init__(self) -> None:
        self.charges = Table[Charge]()
        self.kernels = Table[Kernel]()
        # Kernels that run one after another.
        self.segments = Table[tuple[int, ...]]()
        self.calls = Table[Step]()
        self.streams = Table[Grouping]()
        # Each after those inside it.
        self.branches: list[tuple[Source, list[Side]]] = []

    def call(self, step: Step) -> int:
        specs = (tuple(view.spec for view in views) for views in (step.inputs, step.outputs))
        bare = Step(step.op, step.inputs, step.outputs, step.source)
        return self.calls.number(bare, (step.op, step.source, *specs))


@dataclass(eq=False)
class Stretch(Post):
    """Instructions that need no other role, and then a meeting, at which a call can start."""

    instructions: Sequence[Instruction]
    # The stream that must be free for that call.
    stream: int | None = None
    # It leads into, or ends a trip of, a loop that meets no one and whose trips are all the same.
    opens: bool = False
    closes: bool = False


class Script:
    def __init__(
        self, order: Sequence[Task | Wait], charges: Mapping[Step, Charge], catalogue: Catalogue
    ) -> None:
        self._charges, self._catalogue = charges, catalogue
        self._kernels: dict[Step, int] = {}
        # Instructions, each after the step that it starts if that may meet others, and marks.
        self._items: list[Instruction | Task] = []
        segment: list[int] = []
        starts: dict[Step, Instruction] = {}
        for item in order:
            if isinstance(item, Task) and item.kind in (Kind.LIGHT, Kind.PRODUCT):
                segment.append(self._kernel(item.step))
                continue
            self._end_segment(segment)
            if isinstance(item, Wait):
                self._items.append((WAIT, item.later, catalogue.streams.number(item.grouping)))
            elif item.kind is Kind.BRANCH:
                self._items += [item, (BRANCH, self._branch(item.step), 0)]
            elif item.kind in MARKS:
                self._items.append(item)
            elif item.kind is Kind.CALL and item.step.grouping:
                if item.step not in starts:
                    stream = catalogue.streams.number(item.step.grouping)
                    starts[item.step] = START, catalogue.call(item.step), stream
                self._items += [item, starts[item.step]]
        self._end_segment(segment)

    def _end_segment(self, segment: list[int]) -> None:
        if segment:
            self._items.append((COMPUTE, self._catalogue.segments.number(tuple(segment)), 0))
            segment.clear()

    def _kernel(self, step: Step) -> int:
        if (number := self._kernels.get(step)) is None:
            charge = self._catalogue.charges.number(self._charges[step])
            kernel = Kernel(step.op.label, step.source, charge)
            number = self._kernels[step] = self._catalogue.kernels.number(kernel)
        return number

    def _branch(self, step: Step) -> int:
        sides = [Side(Counter(), Counter(), Counter()) for _ in step.blocks]
        for side, block in zip(sides, step.blocks, strict=True):
            self._count(block, side, 1)
        self._catalogue.branches.append((step.source, sides))
        return len(self._catalogue.branches) - 1

    def _count(self, block: Block, side: Side, times: int) -> None:
        for step in block:
            if step.op.repeats is not None:
                self._count(step.blocks[0], side, times * step.op.repeats)
            elif step.blocks:
                side.branches[self._branch(step)] += times
            elif step.grouping:
                self._catalogue.streams.number(step.grouping)
                side.calls[self._catalogue.call(step)] += times
            else:
                for member in apart(step):
                    side.kernels[self._kernel(member)] += times

    def stretches(
        self, shared: Set[Step], meetings: Callable[[Step], Iterator[Sequence[Channel]]]
    ) -> list[Post | Repeated]:
        """The script of one cohort, which meets others at `shared` steps on these channels."""
        # A stretch that ends with a loop's edge meets no one but itself.
        alone = [Channel(1)]
        bodies: list[list[Post | Repeated]] = [[]]
        instructions: list[Instruction] = []

        # For each open loop, the stretch before it, and the meetings that came before.
        entries: list[tuple[Stretch, int]] = []
        met = 0

        def end(channels: Sequence[Channel], stream: int | None = None) -> Stretch:
            bodies[-1].append(stretch := Stretch(channels, tuple(instructions), stream))
            instructions.clear()
            return stretch

        for item in self._items:
            if not isinstance(item, Task):
                instructions.append(item)
            elif item.kind is Kind.MIDDLE:
                entries.append((end(alone), met))
                bodies.append([])
            elif item.kind is Kind.LAST:
                entry, met_before = entries.pop()
                entry.opens = end(alone).closes = item.is_whole_loop and met == met_before
                body = bodies.pop()
                bodies[-1].append(Repeated(item.trips, body))
            elif item.kind not in MARKS and item.step in shared:
                grouping = item.step.grouping
                for channels in meetings(item.step):
                    end(channels, self._catalogue.streams.number(grouping) if grouping else None)
                    met += 1
        end(alone)
        return bodies[0]
