"""Timing out. Collectives block, so threads on the side ask and tell where each rank is."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from replicasim._runtime.control.channel import Channel
from replicasim._runtime.control.controller import Errand
from replicasim._runtime.control.worker import Worker
from replicasim._runtime.execute.report import describe
from replicasim._support.words import replica_list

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
class _Sighting:
    status: Status
    changed: float
    heard: float


class Watchdog:
    """The host's thread. While a command lasts it asks after the ranks, and reports a fault."""

    def __init__(
        self,
        errand: Callable[[], Errand | None],
        lines: Mapping[int, Channel],
        worker: Worker | None,
        on_fault: Callable[[str], object],
    ) -> None:
        self._errand, self._lines, self._worker, self._on_fault = errand, lines, worker, on_fault
        self._asked: set[int] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="replicasim-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _watch(self) -> None:
        watched, seen = None, dict[int, _Sighting]()
        tick = time.monotonic()
        while not self._stopping.wait(TICK_SECONDS):
            errand, before, tick = self._errand(), tick, time.monotonic()
            # After the whole job was suspended, silence says nothing about the ranks.
            if errand is not watched or tick - before > 10 * TICK_SECONDS:
                watched = errand
                seen = {
                    rank: _Sighting(Status(), tick, tick)
                    for rank in range(errand.ranks if errand else 0)
                }
            elif errand:
                try:
                    self._look(seen, tick)
                except OSError:
                    self._on_fault("")
                    return
                if fault := _diagnose(seen, tick, errand.timeout):
                    self._on_fault(f"timed out after {errand.timeout:g} s: {fault}")
                    return

    def _look(self, seen: dict[int, _Sighting], now: float) -> None:
        for rank, sighting in seen.items():
            if (status := self._answer(rank)) is not None:
                changed = sighting.changed if status == sighting.status else now
                seen[rank] = _Sighting(status, changed, now)

    def _answer(self, rank: int) -> Status | None:
        """The rank's answer to the last question, if it has come. Then asks again."""
        if rank not in self._lines:
            return status_of(self._worker) if self._worker else None
        line, status = self._lines[rank], None
        if rank in self._asked:
            if not line.ready():
                return None
            status = line.receive_object()
        line.send_object(None)
        self._asked.add(rank)
        return status


def _diagnose(seen: Mapping[int, _Sighting], now: float, timeout: float) -> str | None:
    silent = [rank for rank, s in seen.items() if now - s.heard > timeout + 2 * TICK_SECONDS]
    running = {rank: s for rank, s in seen.items() if s.status.step and rank not in silent}
    stalled = [rank for rank, s in running.items() if s.heard - s.changed >= timeout]
    stuck = [rank for rank in stalled if not running[rank].status.members]
    # Waiting for a replica that is still at work is no fault, nor is a rank that is about to
    # count as silent the fault of those that wait for it.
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
