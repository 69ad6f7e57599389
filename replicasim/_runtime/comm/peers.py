"""MPI calls for ranks that each run a script, and so decide on their calls as they go.

MPI hangs on calls that do not match, or completes them with wrong data. So a rank first announces
each call to its other members, and data moves only once all have announced calls that fit.
Nothing blocks inside MPI: a rank that waits for one call keeps all its others going.
"""

import os
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mpi4py import MPI

from replicasim._runtime.comm import calls, world
from replicasim._runtime.comm.calls import Call, Standstill, Wait
from replicasim._runtime.comm.groups import MpiGroup, open_group
from replicasim._runtime.launch.abort import abort_in_turn
from replicasim._support.words import replica_list

# After waiting for so long, a rank tells the others, which may be waiting for it in turn.
_STANDSTILL_SECONDS = 1.0
# Naps stay short while data moves, because MPI moves it only when polled.
_NAP_DIVISOR = 50
_SHORTEST_NAP, _LONGEST_NAP = 1e-5, 5e-3


@dataclass(eq=False)
class Pending:
    """A call that this rank has made."""

    wait: Wait
    # Starts the nonblocking MPI call, if there is data to move, and returns its request.
    start: Callable[[], Any] | None
    finish: Callable[[], object] | None
    # The calls that the members have announced so far.
    announced: dict[int, Call] = field(default_factory=dict)
    is_matched: bool = False
    request: MPI.Request | None = None
    done: bool = False


class Peers:
    """This rank among the others. All ranks create it together, and later `leave`."""

    def __init__(self, timeout: float | None = None) -> None:
        self._comm, self._timeout = MPI.COMM_WORLD.Dup(), timeout
        self._news = self._comm.Dup()
        self.rank, self.size = self._comm.rank, self._comm.size
        self.machines = world.ranks_by_machine(self._comm)
        world.unlink_shared_memory()
        self._lock, self._process = threading.RLock(), os.getpid()
        # On each channel, the members' calls pair up in the order that they were made.
        self._made = Counter[Hashable]()
        self._queues = defaultdict[Hashable, deque[Pending]](deque)
        self._announced = defaultdict[tuple[Hashable, int], dict[int, Call]](dict)
        self._sending: list[MPI.Request] = []
        self._status = MPI.Status()
        self._latest: Call | None = None
        self._standstills: dict[int, Standstill] = {}
        # Each thread that has made a call, and what it is now waiting for.
        self._threads: dict[threading.Thread, Wait | None] = {threading.main_thread(): None}

    def open_group(self, channel: Hashable, call: Call) -> MpiGroup:
        """A communicator for the members of this call, once all of them have made it."""
        self.wait(self.issue(channel, call))
        return open_group(self._comm, call.members)

    def close_group(self, group: MpiGroup) -> None:
        """Free the communicator, unless calls that may need it are still under way."""
        if not self._queues and group.comm and os.getpid() == self._process:
            group.comm.Free()

    def issue(
        self,
        channel: Hashable,
        call: Call,
        start: Callable[[], Any] | None = None,
        finish: Callable[[], object] | None = None,
    ) -> Pending:
        if os.getpid() != self._process:
            raise RuntimeError(f"A forked child of a rank cannot call {call.kind}.")
        with self._lock:
            self._threads.setdefault(threading.current_thread(), None)
            self._made[channel] += 1
            self._latest, number = call, self._made[channel]
            pending = Pending(Wait(call, channel, number), start, finish)
            pending.announced = self._announced[channel, number]
            pending.announced[self.rank] = call
            self._queues[channel].append(pending)
            self._tell(call.members, pending.wait)
            if start and call.kind == "send":
                # The receiver checks the match, and need not wait until this rank next polls.
                pending.request = start()
        return pending

    def wait(self, pending: Pending) -> dict[int, Call]:
        """Wait until the call has ended on this rank. Returns each member's side of it."""
        thread, began, told = threading.current_thread(), time.monotonic(), False
        self._threads[thread] = pending.wait
        try:
            while not pending.done:
                moving, waited = self.progress(), time.monotonic() - began
                if pending.done:
                    break
                if self._timeout and waited > self._timeout:
                    self._time_out(pending)
                if waited > _STANDSTILL_SECONDS:
                    told = told or self._stand_still()
                    self._look_for_deadlock()
                world.pause(waited, _NAP_DIVISOR, _SHORTEST_NAP if moving else _LONGEST_NAP)
        finally:
            self._threads[thread] = None
        return pending.announced

    def progress(self) -> bool:
        """Take every call as far as it can go. Returns whether data is still moving."""
        with self._lock:
            self._listen()
            moving = False
            for channel, queue in list(self._queues.items()):
                while queue and self._advance(queue[0]):
                    queue.popleft()
                if queue:
                    moving |= queue[0].is_matched
                else:
                    del self._queues[channel]
            return moving

    def leave(self) -> None:
        """Finish this rank's calls, say that it will make no more, and wait for the others."""
        for queue in list(self._queues.values()):
            for pending in list(queue):
                self.wait(pending)
        self._standstills[self.rank] = Standstill(self._made, (), self._latest)
        self._tell(range(self.size), self._standstills[self.rank])
        began = time.monotonic()
        while self._sending or sum(not s.waits for s in self._standstills.values()) < self.size:
            self._listen()
            world.pause(time.monotonic() - began, _NAP_DIVISOR, _LONGEST_NAP)

    def gather(self, value: object) -> list[Any] | None:
        """Every rank's value, on rank 0. All ranks call this together, after `leave`."""
        return self._comm.gather(value)

    def _advance(self, pending: Pending) -> bool:
        call, channel, number = pending.wait
        if not pending.is_matched:
            if len(pending.announced) < len(call.members):
                return False
            del self._announced[channel, number]
            if fault := calls.mismatch({r: pending.announced[r] for r in call.members}):
                abort_in_turn(1, fault, sorted(call.members))
            pending.is_matched = True
            if pending.start and pending.request is None:
                pending.request = pending.start()
        if pending.request is not None and not pending.request.Test():
            return False
        if pending.finish:
            pending.finish()
        # They hold the buffers.
        pending.start = pending.finish = pending.request = None
        pending.done = True
        return True

    def _tell(self, ranks: Iterable[int], news: Wait | Standstill) -> None:
        self._sending += [self._news.isend(news, rank) for rank in ranks if rank != self.rank]

    def _listen(self) -> None:
        status = self._status
        while message := self._news.improbe(status=status):
            news = message.recv()
            if isinstance(news, Wait):
                self._announced[news.channel, news.number][status.source] = news.call
                # Another of its threads may have made this call.
                self._standstills.pop(status.source, None)
            else:
                self._standstills[status.source] = news
        if self._sending and MPI.Request.Testall(self._sending):
            self._sending.clear()

    def _stand_still(self) -> bool:
        """Tell all ranks what this one waits for, unless one of its threads may yet make a call."""
        with self._lock:
            waits = [wait for thread, wait in list(self._threads.items()) if thread.is_alive()]
            if None in waits:
                return False
            own = Standstill(dict(self._made), tuple(filter(None, waits)), self._latest)
            self._standstills[self.rank] = own
            self._tell(range(self.size), own)
            return True

    def _look_for_deadlock(self) -> None:
        with self._lock:
            own = self._standstills.get(self.rank)
            if own and own.made == self._made and self.rank in calls.deadlocked(self._standstills):
                # Ranks that began to wait a little later belong in the report too.
                until = time.monotonic() + _STANDSTILL_SECONDS
                while time.monotonic() < until:
                    time.sleep(_LONGEST_NAP)
                    self._listen()
                if self.rank in (stuck := calls.deadlocked(self._standstills)):
                    abort_in_turn(1, calls.deadlock_report(self._standstills), stuck)

    def _time_out(self, pending: Pending) -> NoReturn:
        call = pending.wait.call
        absent = [rank for rank in call.members if rank not in pending.announced]
        abort_in_turn(
            1,
            f"timed out after {self._timeout:g} s.\n  rank {self.rank}: {call}"
            + (f", waiting for {replica_list(absent, 'rank')}" if absent else ""),
            sorted(pending.announced),
        )
