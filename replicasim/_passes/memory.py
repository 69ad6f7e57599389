"""Give every buffer an address, reusing those of dead ones.

The members of a collective are placed side by side, so that their producers write straight into
the MPI buffer and their consumers read straight from it.
"""

from bisect import bisect_left, insort
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from itertools import accumulate

from replicasim._analysis.lifetimes import Timeline
from replicasim._ir.spec import TensorSpec
from replicasim._program.program import Memory, Program, Step
from replicasim._program.storage import Buffer, Lifetime, View, aligned

# The staging buffer that holds a buffer, and how far into it.
Nesting = dict[Buffer, tuple[Buffer, int]]


def plan_memory(program: Program, timeline: Timeline | None = None) -> Program:
    timeline = timeline or Timeline(program.steps)
    nested: Nesting = {}
    program = program.with_steps(partial(_with_staging, timeline, nested))

    offsets: dict[Buffer, int] = {}
    # The first and the last use of each temporary, in order of the first.
    starts: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    persistent = remote = 0
    for buffer in dict.fromkeys(slot.view.buffer for slot in program.variables) | timeline.first:
        if buffer in nested:
            starts.setdefault(owner := nested[buffer][0], timeline.first[buffer])
            ends[owner] = max(ends.get(owner, 0), timeline.last[buffer])
        elif buffer.lifetime is Lifetime.TEMPORARY:
            starts[buffer], ends[buffer] = timeline.first[buffer], timeline.last[buffer]
        elif buffer.lifetime in (Lifetime.PERSISTENT, Lifetime.REMOTE):
            offsets[buffer] = persistent
            persistent += (size := aligned(buffer.spec.nbytes))
            remote += size * (buffer.lifetime is Lifetime.REMOTE)

    arena, dying = _Arena(), deque(sorted(ends, key=ends.__getitem__))
    for buffer, start in starts.items():
        # At one position, a step's results are allocated before its inputs are freed.
        while ends[dying[0]] < start:
            arena.free(offsets[dying.popleft()])
        offsets[buffer] = arena.allocate(aligned(buffer.spec.nbytes))
    offsets |= {buffer: offsets[owner] + offset for buffer, (owner, offset) in nested.items()}
    return replace(program, memory=Memory(offsets, persistent, arena.size, remote_bytes=remote))


def peak_bytes(finished: Program) -> int:
    """The memory that a replica works in. Remote buffers lie outside it."""
    memory = finished.memory
    return memory.nbytes - memory.remote_bytes


def least_bytes(timeline: Timeline) -> int:
    """A quick lower bound on `peak_bytes`: the variables, and the temporaries live at one time."""
    changes = [0] * (max(timeline.last.values(), default=0) + 2)
    for buffer, first in timeline.first.items():
        if buffer.lifetime is Lifetime.TEMPORARY:
            # An all-reduce's result may take the place of its input, so a last use is left out.
            changes[first] += (nbytes := buffer.spec.nbytes)
            changes[timeline.last[buffer]] -= nbytes
        elif buffer.lifetime is Lifetime.PERSISTENT:
            changes[0] += buffer.spec.nbytes
    return max(accumulate(changes))


def _with_staging(timeline: Timeline, nested: Nesting, step: Step) -> Step:
    if not step.grouping:
        return step
    dtype = step.inputs[0].spec.dtype
    stages_inputs, stages_outputs = step.op.staged(dtype)
    now = timeline.position[step]
    repeated = Counter(view.buffer for view in step.inputs) if step.merged else {}

    def movable(view: View) -> bool:
        buffer = view.buffer
        return buffer.lifetime is Lifetime.TEMPORARY and buffer not in nested and view.is_whole

    placed: dict[Buffer, int] = {}
    size = 0
    for x, out in zip(step.inputs, step.outputs, strict=True):
        if stages_outputs and movable(out):
            placed[out.buffer] = size
        # The call may overwrite its buffer, so an input goes there only if nothing else needs it.
        spent = timeline.last[x.buffer] == now and repeated.get(x.buffer, 1) == 1
        if stages_inputs and spent and movable(x):
            placed[x.buffer] = size
        size += (out if stages_outputs else x).spec.nbytes
    if not placed:
        return step
    spec = TensorSpec((size // dtype.as_numpy().itemsize,), dtype)
    staging = Buffer("staging", spec, Lifetime.TEMPORARY, step.outputs[0].buffer.placement)
    nested.update((buffer, (staging, offset)) for buffer, offset in placed.items())
    return replace(step, staging=staging.whole())


class _Arena:
    """A best-fit allocator that joins neighbouring gaps."""

    def __init__(self) -> None:
        self.size = 0
        self._by_length: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._in_use: dict[int, int] = {}

    def allocate(self, length: int) -> int:
        index = bisect_left(self._by_length, (length, 0))
        fits = index < len(self._by_length)
        start = self._by_length[index][1] if fits else self._start_of.get(self.size, self.size)
        end = self._close_gap(start) if start in self._end_of else start
        self._in_use[start] = stop = start + length
        if stop < end:
            self._open_gap(stop, end)
        elif stop > self.size:
            self.size = stop
        return start

    def free(self, start: int) -> None:
        end = self._in_use.pop(start)
        if end in self._end_of:
            end = self._close_gap(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._close_gap(start)
        self._open_gap(start, end)

    def _open_gap(self, start: int, end: int) -> None:
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_length, (end - start, start))

    def _close_gap(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_length[bisect_left(self._by_length, (end - start, start))]
        return end
