"""Timeouts. Collectives block, so separate threads report which step each rank is in."""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from replicasim._runtime.control.channel import Channel
from replicasim._runtime.control.worker import Worker
from replicasim._runtime.execute.report import describe
from replicasim._support.words import replica_list

if TYPE_CHECKING:
    from replicasim._runtime.control.controller import PendingCommand

TICK_SECONDS = 0.2


class Status(NamedTuple):
    """Where a rank is in a run."""

    # Changes whenever the rank moves on.
    progress: Hashable = None
    step: str | None = None
    # If it is inside MPI, the replicas that it waits with.
    members: Sequence[int] = ()
    timeout: float = math.inf


def status_of(worker: Worker) -> Status:
    for replica in list(worker.replicas.values()):
        if current := replica.executor.current:
            block, pending = current
            position = block.position(pending)
            if position >= 0:
                call = block.collectives[position]
                return Status(
                    (replica.executor.blocks_entered, id(block), position),
                    describe(block.steps[position]),
                    call.members if call else (),
                    replica.program.options.timeout,
                )
    return Status()


@dataclass
class _Heartbeat:
    status: Status
    changed: float
    heard: float


class Watchdog:
    """A thread on the host that polls the ranks during a command, and reports a stuck one."""

    def __init__(
        self,
        pending: Callable[[], PendingCommand | None],
        channels: Mapping[int, Channel],
        worker: Worker | None,
        on_fault: Callable[[str], object],
    ) -> None:
        self._pending, self._channels = pending, channels
        self._worker, self._on_fault = worker, on_fault
        self._asked: set[int] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="replicasim-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        watched, seen = None, dict[int, _Heartbeat]()
        tick = time.monotonic()
        while not self._stopping.wait(TICK_SECONDS):
            command, before, tick = self._pending(), tick, time.monotonic()
            # After the whole job was suspended, silence says nothing about the ranks.
            if command is not watched or tick - before > 10 * TICK_SECONDS:
                watched = command
                seen = {
                    rank: _Heartbeat(Status(), tick, tick)
                    for rank in range(command.ranks if command else 0)
                }
            elif command:
                try:
                    self._poll(seen, tick)
                except OSError:
                    self._on_fault("")
                    return
                if fault := _diagnose(seen, tick, command.timeout):
                    self._on_fault(f"timed out after {command.timeout:g} s: {fault}")
                    return

    def _poll(self, seen: dict[int, _Heartbeat], now: float) -> None:
        for rank, last in seen.items():
            if (status := self._answer(rank)) is not None:
                changed = last.changed if status == last.status else now
                seen[rank] = _Heartbeat(status, changed, now)

    def _answer(self, rank: int) -> Status | None:
        """Return the rank's reply to the last poll, if it has arrived, and poll again."""
        if rank not in self._channels:
            return status_of(self._worker) if self._worker else None
        channel, status = self._channels[rank], None
        if rank in self._asked:
            if not channel.ready():
                return None
            status = channel.receive_object()
        channel.send_object(None)
        self._asked.add(rank)
        return status


def _diagnose(seen: Mapping[int, _Heartbeat], now: float, timeout: float) -> str | None:
    silent = [rank for rank, s in seen.items() if now - s.heard > timeout + 2 * TICK_SECONDS]
    running = {rank: s for rank, s in seen.items() if s.status.step and rank not in silent}
    stalled = [rank for rank, s in running.items() if s.heard - s.changed >= timeout]
    stuck = [rank for rank in stalled if not running[rank].status.members]
    # It is a deadlock only if every rank has stalled and every rank still answers. Otherwise
    # they are waiting for one that is at work, or that will soon be reported as silent.
    deadlocked = (
        running and len(stalled) == len(running) and all(s.heard == now for s in seen.values())
    )
    if not (silent or stuck or deadlocked):
        return None

    by_status: defaultdict[tuple[str | None, Sequence[int]], list[int]] = defaultdict(list)
    for rank, s in running.items():
        if rank in stuck or s.status.members:
            by_status[s.status.step, s.status.members].append(rank)
    lines = [f"no answer from {replica_list(silent)}, which may be stopped."] if silent else []
    for (step, members), ranks in sorted(by_status.items(), key=lambda item: len(item[0][1])):
        missing = set(members) - set(ranks)
        if not members:
            lines.append(f"{step} is stuck on {replica_list(ranks)}.")
        else:
            awaited = f" for {replica_list(missing)}" if missing else ""
            lines.append(f"{step} is waiting on {replica_list(ranks)}{awaited}.")
    return "\n  ".join(lines)
