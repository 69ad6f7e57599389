"""A program on one rank: allocated and bound once, then run as often as the host asks."""

import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from replicasim._ir.grouping import Grouping
from replicasim._ir.op import Activity
from replicasim._ir.replica import Group
from replicasim._native.kernel import AnyKernel, Kernel
from replicasim._native.processor import loaded
from replicasim._native.products import Multiplier, ProductKernel
from replicasim._program.program import (
    Block,
    Branch,
    Program,
    Step,
    groupings_in,
    joined_groups,
    kernel_scratch,
    walk,
)
from replicasim._program.storage import Buffer, Lifetime, View, aligned
from replicasim._runtime.execute.executor import BoundBlock, CollectiveCall, Executor, Vote
from replicasim._runtime.execute.recorder import Recorder
from replicasim._runtime.execute.report import Report, describe
from replicasim._runtime.execute.staging import StreamStaging
from replicasim._support.arrays import Array, Call, Shape, aligned_bytes, as_float64, kind_of
from replicasim.errors import KernelError, RunError

Members = tuple[int, ...]
BlockName = Literal["push", "run", "fetch"]
# The replicas that call MPI together, for each grouping, or each set of them under one branch.
GroupKey = tuple[Grouping, ...]


def group_keys(program: Program) -> list[GroupKey]:
    """The communicators that a program needs, in one order for all replicas."""
    branches = [step for step in walk(program.steps) if isinstance(step.op, Branch)]
    keys = [(grouping,) for grouping in groupings_in(program.steps)]
    return list(dict.fromkeys(keys + [key for step in branches if (key := groupings_in([step]))]))


def members_of(key: GroupKey, replica: int) -> Members:
    return next(tuple(group) for group in joined_groups(key) if replica in group)


def lasting_writes(steps: Iterable[Step]) -> set[Buffer]:
    """The buffers that these steps may change and that outlast a run."""
    written = {view.buffer for step in walk(steps) for view in step.outputs}
    return {b for b in written if b.lifetime in (Lifetime.PERSISTENT, Lifetime.REMOTE)}


class BoundReplica:
    def __init__(
        self,
        program: Program,
        index: int,
        groups: Mapping[GroupKey, Group],
        mark_limit: int | None = None,
        code: Mapping[AnyKernel, bytes] | None = None,
    ) -> None:
        """With a `mark_limit`, its runs are timed. `code` is that of its native kernels."""
        self.program = own = next(part for part in program.by_role() if index in part.members)
        self.index = index
        self.executor = Executor()
        self._recorder = None if mark_limit is None else Recorder(program, mark_limit)
        self._groups = groups
        self._functions = dict(zip(code, loaded(code.values()), strict=True)) if code else {}
        persistent = aligned_bytes(own.memory.persistent_bytes)
        self._memory = {
            Lifetime.PERSISTENT: persistent,
            Lifetime.REMOTE: persistent,
            Lifetime.TEMPORARY: aligned_bytes(own.memory.temporary_bytes),
            Lifetime.SCRATCH: aligned_bytes(own.memory.scratch_bytes),
        }
        self._arrays: dict[View, Array] = {}
        # What the kernels' costs declare, then room for what they leave out, such as scalars.
        self._scratch = [aligned_bytes(kernel_scratch(own.steps) + 4096), aligned_bytes(0)]
        self._scratch_used = [0, 0]
        self._printed: list[str] = []
        self._kept: list[tuple[int, Array]] = []
        self._constants: dict[str, Array] = {}
        self._set_aside: Array | int = 0

        inbox = StreamStaging(program.inputs, program.host_transfers)
        outbox = StreamStaging(program.outputs, program.host_transfers)
        self.inbox, self.outbox = aligned_bytes(inbox.nbytes), aligned_bytes(outbox.nbytes)
        self._streams = inbox.views(self.inbox[None]) | outbox.views(self.outbox[None])
        self._transfers: dict[str, int] = {}

        held = own.role.variables if own.role else range(len(own.variables))
        self._variables = {p: self._array(program.variables[p].view) for p in held}
        self._blocks = {
            "push": self._bind_block(own.push),
            "run": self._bind_block(own.run),
            "fetch": self._bind_block(own.fetch),
        }
        self._arrays.clear()

    def run(self, block: BlockName = "run") -> Report | None:
        """Run a block. There is a report only if the outputs do not say everything."""
        counts = self._transfers = dict.fromkeys(self._streams, 0)
        if recorder := self._recorder:
            recorder.start()
        failure = self.executor.start(self._blocks[block])
        timing = recorder.finish(failure.cause if failure else None) if recorder else None
        full = self.program.host_transfers
        short = {s.name: counts[s.name] for s in self.program.outputs if counts[s.name] < full}
        if not (failure or short or self._printed or timing):
            return None
        printed, self._printed = self._printed, []
        harmless = failure is not None and not lasting_writes(self._steps_taken(block))
        return Report(failure, printed, short, timing, harmless)

    def _steps_taken(self, name: BlockName) -> Iterator[Step]:
        """Those that a failed run started: all up to the failure, then only collectives."""
        block = self._blocks[name]
        for position, (step, shared) in enumerate(zip(block.steps, block.collectives, strict=True)):
            if shared or position <= self.executor.failed_at:
                yield step

    def clear(self) -> None:
        """Forget all that lasts from run to run, as if newly loaded."""
        self._memory[Lifetime.PERSISTENT][:] = 0

    def switch(self, constants: Mapping[str, Array]) -> None:
        """Go over to the other of two runs that differ only in their state and these constants."""
        memory = self._memory[Lifetime.PERSISTENT]
        self._set_aside, memory[:] = memory.copy(), self._set_aside
        for name in constants.keys() & self._constants.keys():
            self._constants[name][...] = constants[name]

    def write(self, values: Mapping[int, Array]) -> None:
        """Set variables, given by their positions in the program. Any surplus is padding."""
        for position, value in values.items():
            flat = self._variables[position].reshape(-1)
            flat[: value.size] = value.reshape(-1)
            flat[value.size :] = np.zeros((), flat.dtype)

    def read(self, positions: Iterable[int]) -> dict[int, Array]:
        return {position: self._variables[position] for position in positions}

    def checksums(self) -> dict[int, int]:
        return {position: _checksum(array) for position, array in self._variables.items()}

    def take_kept(self) -> tuple[list[int], Array]:
        """The numbers of the arrays kept since the last call, and their values end to end."""
        kept, self._kept = self._kept, []
        return [number for number, _ in kept], np.concatenate([[], *(a for _, a in kept)])

    def clock(self) -> int:
        return time.perf_counter_ns()

    def release(self) -> None:
        """Free the memory now. Bound calls refer back to the replica, which would delay that."""
        self._blocks.clear()

    # What kernels may ask for.

    def scratch(self, shape: Shape, dtype: DTypeLike) -> Array:
        size, used = aligned(math.prod(shape) * np.dtype(dtype).itemsize), self._scratch_used
        slot = int(used[0] + size > self._scratch[0].size)
        if used[slot] + size > self._scratch[slot].size:
            # Earlier kernels keep the old block, so doubling bounds what they all hold together.
            self._scratch[slot] = aligned_bytes(
                max(used[slot] + size, 2 * self._scratch[slot].size)
            )
        used[slot] += size
        return np.ndarray(shape, dtype, self._scratch[slot], used[slot] - size)

    def native(self, kernel: Kernel) -> Callable[..., object]:
        return self._functions[kernel]

    def multiplier(self) -> Multiplier:
        return Multiplier(self, self._functions[ProductKernel()])

    def group(self, grouping: Grouping) -> Group:
        return self._groups[grouping,]

    def next_transfer(self, stream: str) -> Array:
        count = self._transfers[stream]
        if count == self.program.host_transfers:
            raise RunError(
                f"Unable to fetch slice {count + 1} of stream '{stream}': "
                f"ir.num_host_transfers is {count}. Raise it to the most transfers in one run."
            )
        self._transfers[stream] = count + 1
        return self._streams[stream][count, 0, ...]

    def keep(self, number: int, array: Array) -> None:
        self._kept.append((number, as_float64(array).reshape(-1)))

    def print(self, text: str) -> None:
        self._printed.append(text)

    # Binding.

    def _array(self, view: View) -> Array:
        """The same array for equal views, so that a kernel can tell when it works in place."""
        if view not in self._arrays:
            buffer, window, dtype = view.buffer, view.window, view.buffer.spec.dtype.as_numpy()
            if buffer.data is not None:
                memory, start = buffer.data, 0
                self._constants[buffer.name] = memory
            else:
                memory, start = self._memory[buffer.lifetime], self.program.memory.offsets[buffer]
            strides = [stride * dtype.itemsize for stride in window.strides]
            start += window.offset * dtype.itemsize
            self._arrays[view] = np.ndarray(window.shape, dtype, memory, start, strides)
        return self._arrays[view]

    def _bind_block(self, block: Block) -> BoundBlock:
        bound = BoundBlock()
        for step in block:
            try:
                for call, activity in self._bind_step(step):
                    bound.add(step, call, activity)
            except KernelError:
                raise
            except Exception as error:
                raise KernelError(f"{describe(step)} could not be bound: {error!r}") from error
        return self._recorder.instrumented(bound) if self._recorder else bound

    def _bind_step(self, step: Step) -> Iterator[tuple[Call, Activity]]:
        if step.blocks:
            activity = Activity.COMMUNICATION if step.mpi_calls else Activity.COMPUTE
            yield from ((call, activity) for call in self._bind_control(step))
            return
        for kernel in step.kernels:
            self._scratch_used = [0, 0]
            for call in kernel.op.bind(self, *map(self._array, kernel.operands)):
                yield call, kernel.op.activity

    def _bind_control(self, step: Step) -> Iterator[Call]:
        blocks = [self._bind_block(block) for block in step.blocks]
        if step.op.repeats is not None:
            loop = partial(self.executor.loop, blocks[0], step.op.repeats)
            yield CollectiveCall(loop) if blocks[0].has_collectives else loop
            return
        condition = self._array(step.inputs[0])
        if key := groupings_in([step]):
            members = members_of(key, self.index)
            own, votes = np.zeros(1, np.uint8), np.zeros((len(members), 1), np.uint8)
            exchange = self._groups[key].bind("Allgather", own, votes)
            vote = Vote(members, own, votes[:, 0], exchange)
            yield CollectiveCall(
                partial(self.executor.voted_branch, condition, blocks, vote), members
            )
        else:
            yield partial(self.executor.branch, condition, blocks)


def _checksum(array: Array) -> int:
    if kind_of(array.dtype) in "fc" and np.isnan(array).any():
        # Which of two NaNs a sum keeps depends on the order of its operands.
        array = np.where(np.isnan(array), np.nan, array).astype(array.dtype)
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)
