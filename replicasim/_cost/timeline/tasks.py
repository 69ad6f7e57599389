"""One role's steps in a row, with a number for each value that they read and write.

A loop is written as its first trip, one that stands for all those in the middle, and its last trip.
So a collective can move from one trip into the one before, or from after the loop into its end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto

from replicasim._cost.fusion import Charge, apart
from replicasim._cost.timeline.contents import Content, contents
from replicasim._ir.logical_work import KernelKind
from replicasim._program.program import Block, Program, Step, walk
from replicasim._program.storage import Buffer, Lifetime

_PRODUCTS = (KernelKind.MATMUL, KernelKind.ATTENTION)
# Writing out nested loops may make a loop this many times longer, and a short one this much longer.
_MOST_GROWTH, _FREE_TASKS = 10, 1000


class Kind(IntEnum):
    # Compute that passes over memory, and may move with a collective.
    LIGHT = auto()
    # Matrix products, which stay in the order written.
    PRODUCT = auto()
    CALL = auto()
    # A conditional that is decided in the run. It is priced whole, and nothing passes it.
    BRANCH = auto()
    # A step inside one, which is there only for its memory.
    INSIDE_BRANCH = auto()
    # Where a loop's first trip, its middle trips and its last trip begin, and where it ends.
    FIRST = auto()
    MIDDLE = auto()
    LAST = auto()
    END = auto()


MARKS = frozenset({Kind.FIRST, Kind.MIDDLE, Kind.LAST, Kind.END})
FIXED = frozenset({Kind.BRANCH, Kind.INSIDE_BRANCH})


@dataclass(eq=False, slots=True)
class Task:
    step: Step
    kind: Kind
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    # For a mark, the number of middle trips. They are all the trips if the loop is not written out.
    trips: int = 0
    # What it reads or writes, each value once.
    uses: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.uses = tuple({*self.reads, *self.writes})

    @property
    def is_whole_loop(self) -> bool:
        """Whether it marks a loop that is written once, so that nothing crosses its edges."""
        return self.kind in MARKS and self.trips == self.step.op.repeats


@dataclass
class Values:
    """Each value's size and content. One that lasts all through the run has no size here."""

    sizes: list[int] = field(default_factory=list)
    contents: list[Content] = field(default_factory=list)
    lasting: Counter[Content] = field(default_factory=Counter)


def write_out(
    program: Program, charges: Mapping[Step, Charge], peels: bool
) -> tuple[list[Task], Values]:
    """Without `peels`, each loop is written once."""
    writer = _Writer(program, charges, peels)
    writer.add(program.run)
    return writer.tasks, writer.values


class _Writer:
    def __init__(self, program: Program, charges: Mapping[Step, Charge], peels: bool) -> None:
        self.tasks: list[Task] = []
        self.values = Values()
        self._charges, self._peels = charges, peels
        self._contents = contents(program, self._is_product)
        self._numbers: dict[Hashable, int] = {}
        self._lengths: dict[Step, tuple[int, int]] = {}
        # The step that makes each temporary, and those that no kernel writes to memory.
        self._makers: dict[Buffer, Step] = {}
        stored: set[Buffer] = set()
        used = dict.fromkeys(slot.view.buffer for slot in program.variables)
        for step in (s for whole in walk(program.run) for s in apart(whole)):
            for view in step.outputs:
                self._makers.setdefault(view.buffer, step)
                if step not in charges or charges[step].stores:
                    stored.add(view.buffer)
            for view in step.operands:
                used[view.buffer] = None
        self._unstored = self._makers.keys() - stored
        for buffer in used:
            if buffer.lifetime in (Lifetime.PERSISTENT, Lifetime.CONSTANT):
                self.values.lasting[self._content(buffer)] += buffer.spec.nbytes

    def _is_product(self, step: Step) -> bool:
        return self._kind(step) is Kind.PRODUCT

    def _content(self, buffer: Buffer) -> Content:
        return self._contents.get(buffer, Content.ACTIVATIONS)

    def add(self, block: Block, in_branch: bool = False) -> None:
        for whole in block:
            if whole.op.repeats is not None:
                self._add_loop(whole, whole.op.repeats, in_branch)
            elif whole.blocks:
                self._add_step(whole, Kind.INSIDE_BRANCH if in_branch else Kind.BRANCH)
                for side in whole.blocks:
                    self.add(side, in_branch=True)
            else:
                for step in apart(whole):
                    self._add_step(step, Kind.INSIDE_BRANCH if in_branch else self._kind(step))

    def _kind(self, step: Step) -> Kind:
        if (charge := self._charges.get(step)) is None:
            return Kind.CALL
        return Kind.PRODUCT if charge.work.kind in _PRODUCTS else Kind.LIGHT

    def _add_step(self, step: Step, kind: Kind) -> None:
        reads = tuple([self._number(view.buffer) for view in step.inputs])
        writes = []
        for view in step.outputs:
            buffer = view.buffer
            if buffer.lifetime is Lifetime.TEMPORARY and self._makers[buffer] is step:
                # Each trip makes a value of its own, unless it only points into another.
                self._numbers.pop(buffer, None)
                if buffer in self._unstored and self._is_address(step):
                    self._numbers[buffer] = reads[0]
                    continue
            writes.append(self._number(buffer))
        if (effect := step.op.effect) is not None:
            writes.append(self._number(effect))
        self.tasks.append(Task(step, kind, reads, tuple(writes)))

    def _is_address(self, step: Step) -> bool:
        return bool(step.inputs) and self._charges[step].work.kind is KernelKind.ADDRESSING

    def _number(self, thing: Hashable) -> int:
        if (number := self._numbers.get(thing)) is None:
            values = self.values
            number = self._numbers[thing] = len(values.sizes)
            size, content = 0, Content.ACTIVATIONS
            if isinstance(thing, Buffer):
                content = self._content(thing)
                if thing.lifetime is Lifetime.TEMPORARY and thing not in self._unstored:
                    size = thing.spec.nbytes
            values.sizes.append(size)
            values.contents.append(content)
        return number

    def _add_loop(self, loop: Step, count: int, in_branch: bool) -> None:
        (body,) = loop.blocks
        copies = min(count, 1) if in_branch else self._copies(loop)
        if copies == count:
            for _ in range(count):
                self.add(body, in_branch)
        elif copies == 3:
            for kind in (Kind.FIRST, Kind.MIDDLE, Kind.LAST):
                self.tasks.append(Task(loop, kind, trips=count - 2))
                self.add(body)
            self.tasks.append(Task(loop, Kind.END, trips=count - 2))
        else:
            kinds = (Kind.INSIDE_BRANCH,) * 2 if in_branch else (Kind.MIDDLE, Kind.LAST)
            self.tasks.append(Task(loop, kinds[0], trips=count))
            start, known = len(self.tasks), len(self.values.sizes)
            self.add(body, in_branch)
            # What enters the loop is needed until its end.
            entering = {n for t in self.tasks[start:] for n in t.uses if n < known}
            self.tasks.append(Task(loop, kinds[1], tuple(entering), trips=count))

    def _copies(self, loop: Step) -> int:
        """How many of a loop's trips are written."""
        count, (written, own) = loop.op.repeats or 0, self._length(loop.blocks[0])
        fits = self._peels and 3 * written <= _MOST_GROWTH * own + _FREE_TASKS
        return min(count, 3 if fits else 1)

    def _length(self, block: Block) -> tuple[int, int]:
        """About how many tasks a block becomes, and how many steps it has."""
        written = own = len(block)
        for step in (step for step in block if step.blocks):
            if step not in self._lengths:
                inside, steps = map(sum, zip(*map(self._length, step.blocks), strict=True))
                copies = 1 if step.op.repeats is None else self._copies(step)
                self._lengths[step] = copies * inside, steps
            written, own = written + self._lengths[step][0], own + self._lengths[step][1]
        return written, own
