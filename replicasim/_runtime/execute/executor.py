"""The run loop: bound calls in a row, with loops and branches as calls that run more of them.

MPI cannot cancel a collective, and mismatched ones may complete with wrong data. So once a kernel
has raised, its replica skips the other kernels but still joins every collective.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import length_hint

import numpy as np

from replicasim._ir.op import Activity
from replicasim._program.program import Step
from replicasim._runtime.execute.report import Failure
from replicasim._support.arrays import Array, Call
from replicasim._support.words import replica_list
from replicasim.errors import RunError


class CollectiveCall:
    """A call that other replicas wait on, and so is made even after a failure."""

    __slots__ = ("call", "members")

    def __init__(self, call: Call, members: Sequence[int] = ()) -> None:
        self.call, self.members = call, members

    def __call__(self) -> object:
        return self.call()


@dataclass
class BoundBlock:
    calls: list[Call] = field(default_factory=list)
    # For each call: its step, itself again if it is a collective call, and what it counts as.
    steps: list[Step] = field(default_factory=list)
    collectives: list[CollectiveCall | None] = field(default_factory=list)
    activities: list[Activity] = field(default_factory=list)

    def add(self, step: Step, call: Call, activity: Activity) -> None:
        collective = call if isinstance(call, CollectiveCall) else None
        self.calls.append(collective.call if collective else call)
        self.steps.append(step)
        self.activities.append(activity)
        self.collectives.append(collective)

    @property
    def has_collectives(self) -> bool:
        return any(self.collectives)

    def position(self, pending: Iterator[Call]) -> int:
        """The index of the call that was last taken from an iterator over the calls."""
        return len(self.calls) - length_hint(pending) - 1


class _Abandoned(Exception):
    """Tells the enclosing blocks that the run has failed."""


class Executor:
    """One replica's way through a run."""

    def __init__(self) -> None:
        self.failure: Failure | None = None
        self.failed = False
        # The watchdog reads these from its thread, so the loop need not record where it is.
        self.current: tuple[BoundBlock, Iterator[Call]] | None = None
        self.blocks_entered = 0
        # The position, in the outermost block, of the call at which the run failed.
        self.failed_at = 0

    def start(self, block: BoundBlock) -> Failure | None:
        self.failure, self.failed, self.current = None, False, None
        with np.errstate(all="ignore"):
            self._run(block)
        return self.failure

    def _run(self, block: BoundBlock) -> None:
        outer, pending = self.current, iter(block.calls)
        self.current = block, pending
        self.blocks_entered += 1
        if not self.failed:
            try:
                for call in pending:
                    call()
            except _Abandoned:
                pass
            except Exception as error:
                step = block.steps[block.position(pending)]
                self.failure, self.failed = Failure.of(error, step), True
            if outer is None:
                self.failed_at = block.position(pending)
        for call in pending:
            if block.collectives[block.position(pending)]:
                try:
                    call()
                except Exception:
                    continue
        self.current = outer

    def loop(self, body: BoundBlock, count: int) -> None:
        for _ in range(count):
            self._run(body)
            if self.failed and not body.has_collectives:
                break
        if self.failed:
            raise _Abandoned

    def branch(self, condition: Array, blocks: Sequence[BoundBlock]) -> None:
        self.loop(blocks[0 if condition else 1], 1)

    def voted_branch(self, condition: Array, blocks: Sequence[BoundBlock], vote: "Vote") -> None:
        """A branch that holds collectives: taken only if all the replicas concerned agree."""
        vote.own[0] = _FAILED if self.failed else bool(condition)
        vote.exchange()
        if _FAILED in vote.all:
            self.failed = True
            raise _Abandoned
        if vote.all.min() != vote.all.max():
            then, otherwise = (
                replica_list(np.extract(vote.all == v, vote.members)) for v in (1, 0)
            )
            raise RunError(
                f"the condition is true on {then} but false on {otherwise}, and the branches hold "
                "collectives that they share. Make it equal first, for example with an all-reduce."
            )
        self.branch(condition, blocks)


_FAILED = 2


@dataclass(frozen=True)
class Vote:
    members: Sequence[int]
    own: Array
    all: Array
    exchange: Call
