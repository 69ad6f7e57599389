"""When each buffer is used, along one timeline of the whole program."""

from replicasim._program.program import Block, Step
from replicasim._program.storage import Buffer


class Timeline:
    """Steps numbered in order, nested ones too.

    A buffer that enters a loop from outside is in use until the loop ends.
    """

    def __init__(self, block: Block) -> None:
        self.position: dict[Step, int] = {}
        self.first: dict[Buffer, int] = {}
        self._now = 0
        self.last = self._visit(block)

    def _visit(self, block: Block) -> dict[Buffer, int]:
        """Returns the last use, in this block, of each buffer that it uses."""
        first, last = self.first, {}
        for step in block:
            start = self.position[step] = self._now = self._now + 1
            for view in step.inputs + step.outputs:
                first.setdefault(view.buffer, start)
                last[view.buffer] = start
            for nested in step.blocks:
                last |= (inside := self._visit(nested))
                if step.op.repeats is not None:
                    self._now += 1
                    last.update((buffer, self._now) for buffer in inside if first[buffer] < start)
        return last
