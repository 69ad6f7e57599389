"""When each buffer is used, along one timeline of the whole program."""

from collections import defaultdict

from replicasim._program.program import Block, Step
from replicasim._program.storage import Buffer


class Timeline:
    """Steps numbered in order, nested ones too.

    A buffer that enters a loop from outside is in use until the loop ends.
    """

    def __init__(self, block: Block) -> None:
        self.position: dict[Step, int] = {}
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self.writes: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._now = 0
        self._visit(block)

    def _visit(self, block: Block) -> set[Buffer]:
        used: set[Buffer] = set()
        for step in block:
            start = self.position[step] = self._now = self._now + 1
            for view in step.inputs + step.outputs:
                if (buffer := view.buffer) not in used:
                    used.add(buffer)
                    self.first.setdefault(buffer, start)
                self.last[buffer] = start
            for view in step.outputs:
                self.writes[view.buffer].append(start)
            for nested in step.blocks:
                inside = self._visit(nested)
                used |= inside
                if step.op.repeats is not None:
                    self._now += 1
                    self.last.update((b, self._now) for b in inside if self.first[b] < start)
        return used
