"""Sending commands to the ranks that hold a program's replicas, and collecting their replies."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

from replicasim._native.kernel import AnyKernel
from replicasim._native.processor import instruction_set
from replicasim._program.program import Program
from replicasim._runtime.control.channel import OUTPUTS_AND_REPORT, RUN, Channel
from replicasim._runtime.control.locks import lock_of
from replicasim._runtime.control.shipping import pack
from replicasim._runtime.control.worker import Worker
from replicasim._runtime.execute import recorder
from replicasim._runtime.execute.replica import group_keys
from replicasim._runtime.execute.report import Report
from replicasim._runtime.host.streams import HostStaging
from replicasim._support import script_context

Reports = list[Report | None]


class OutOfStepError(RuntimeError):
    """The ranks' scripts made different calls, and none was carried out."""


@dataclass(frozen=True)
class Loaded:
    """A program that the ranks hold."""

    handle: int
    program: Program


class PendingCommand(NamedTuple):
    """A command that the host is waiting on, which the watchdog times."""

    ranks: int
    timeout: float
    started: float


class Controller:
    """Commands a set of ranks. Given a `worker`, this process is itself rank 0."""

    # Whether the ranks all run the script, so that each has host copies of its own.
    is_spmd = False
    # The reason that the ranks are gone, or None while they are alive.
    lost: str | None = None

    def __init__(self, channels: Sequence[Channel] = (), worker: Worker | None = None) -> None:
        self._channels, self._worker = channels, worker
        self._first_remote = 1 if worker else 0
        self.size = len(channels) + self._first_remote
        self.handles: set[int] = set()
        self._sinks: dict[int, recorder.Sink] = {}
        self.pending: PendingCommand | None = None
        self._pid = os.getpid()

    @property
    def is_reachable(self) -> bool:
        """False in a forked child, whose messages would mix with its parent's."""
        return self.size == 1 or os.getpid() == self._pid

    def check_reachable(self) -> None:
        if not self.is_reachable:
            raise RuntimeError(
                "The replicas belong to the process that this one was forked from. To read "
                "variables here, call session.weights_to_host() there before the fork."
            )

    def load(self, program: Program) -> Loaded:
        self.check_reachable()
        program, code = self._with_code(program)
        shipped = pack(program) if self._channels else program
        with lock_of(self):
            handle = next(n for n in itertools.count() if n not in self.handles)
            self.handles.add(handle)
        loaded = Loaded(handle, program)
        arguments = program.replicas, group_keys(program), shipped
        try:
            listener = script_context.current().listener
            mark_limit = listener.mark_limit(program) if listener else None
            self.command(loaded, "load", [(*arguments, mark_limit, code)] * program.replicas)
            if listener:
                self._sinks[handle] = listener.opened(program, self._clock_offsets(loaded))
        except Exception:
            self.close(loaded)
            raise
        return loaded

    def _with_code(self, program: Program) -> tuple[Program, dict[AnyKernel, bytes]]:
        """Code that every replica can run. If there is none, they all use NumPy's kernels."""
        if not program.native:
            return program, {}
        # Ranks never need these.
        from replicasim._native.cache import code_for
        from replicasim._passes.kernel_choice import (
            native_kernels,
            with_bfloat16_products,
            with_kernels,
        )

        common = min(instruction_set(), *self.command(Loaded(-1, program), "instruction_set"))
        if not common:
            return with_kernels(program, native=False), {}
        program = with_bfloat16_products(program) if common.multiplies_bfloat16 else program
        return program, code_for(native_kernels(program), common)

    def close(self, loaded: Loaded, cause: BaseException | None = None) -> None:
        """Free a program. `cause` is the exception, if any, that ends its session."""
        self._sinks.pop(loaded.handle, None)
        self.command(loaded, "close")
        self.handles.discard(loaded.handle)

    def command(
        self, loaded: Loaded, name: str, arguments: Sequence[Sequence[Any]] = ()
    ) -> list[Any]:
        """Have each replica carry out a `Worker` command, with its own row of the arguments."""
        rows = arguments or [()] * loaded.program.replicas
        with self._commanding(loaded) as channels:
            for channel, row in zip(channels, rows[self._first_remote :], strict=True):
                channel.send_object((name, loaded.handle, row))
            results = [self._worker.attempt(name, loaded.handle, rows[0])] if self._worker else []
            results += [channel.receive_object() for channel in channels]
        for result in results:
            if isinstance(result, Exception):
                raise result
        if self._sinks and name == "run":
            self._hand_over_timings(loaded, rows[0][0], results)
        return results

    def run(self, loaded: Loaded, staging: HostStaging) -> Reports:
        """Send each replica its inputs, run it once, and receive its outputs."""
        staging.check_equal(staging.equal_inputs())
        inboxes, outboxes = staging.inboxes, staging.outboxes
        reports: Reports = []
        with self._commanding(loaded) as channels:
            for rank, channel in enumerate(channels, self._first_remote):
                channel.send(RUN + loaded.handle, inboxes[rank])
            for channel in channels:
                channel.flush()
            if self._worker:
                replica = self._worker.replicas[loaded.handle]
                replica.inbox[:] = inboxes[0]
                reports.append(replica.run())
                outboxes[0] = replica.outbox
            for rank, channel in enumerate(channels, self._first_remote):
                tag = channel.wait()
                channel.receive_into(outboxes[rank])
                reports.append(channel.receive_object() if tag == OUTPUTS_AND_REPORT else None)
        if self._sinks:
            self._hand_over_timings(loaded, "run", reports)
        return reports

    def dismiss(self) -> None:
        """Tell the ranks that no more commands will come."""
        for channel in self._channels if self.is_reachable else ():
            channel.send_object(None)

    def _clock_offsets(self, loaded: Loaded) -> list[int]:
        def read_clock(channel: Channel) -> Any:
            channel.send_object(("clock", loaded.handle, ()))
            return channel.receive_object()

        with self._commanding(loaded) as channels:
            remote = [recorder.clock_offset(partial(read_clock, channel)) for channel in channels]
        return [0] * self._first_remote + remote

    def _hand_over_timings(self, loaded: Loaded, block: str, reports: Reports) -> None:
        """Move the timings to the listener. In SPMD the reports then go to every rank."""
        if sink := self._sinks.get(loaded.handle):
            sink(block, [report.timing for report in reports if report and report.timing])
            for report in filter(None, reports):
                report.timing = None

    @contextmanager
    def _commanding(self, loaded: Loaded) -> Iterator[Sequence[Channel]]:
        self.check_reachable()
        program = loaded.program
        # Sessions on different threads may share the ranks.
        with lock_of(self):
            self.pending = PendingCommand(
                program.replicas, program.options.timeout, time.monotonic()
            )
            try:
                yield self._channels[: program.replicas - self._first_remote]
            except BaseException as error:
                self._interrupted(error)
            finally:
                self.pending = None

    def _interrupted(self, error: BaseException) -> NoReturn:
        """A command was cut short, so ranks in other processes are no longer in step."""
        raise error
