"""This process as a rank of an MPI job. Importing this module starts MPI."""

import os
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mpi4py import MPI

from replicasim._ir.replica import MESSAGE_LIMIT, pieces
from replicasim._runtime.comm.groups import close_groups, open_groups
from replicasim._runtime.control.channel import Channel
from replicasim._runtime.control.worker import Worker
from replicasim._runtime.launch import limits
from replicasim._support.arrays import Array

# Waiting inside MPI takes a whole core, so ranks poll. Waking from a nap takes longer than a small
# call, so at first a rank only offers its core to the others.
_SPIN_SECONDS = 0.01
# A channel's later naps grow to a tenth of the time waited.
_NAP_DIVISOR, _LONGEST_NAP = 10, 0.03


class MpiChannel(Channel):
    def __init__(self, comm: MPI.Intracomm, peer: int, limit: int = MESSAGE_LIMIT) -> None:
        self._comm, self._peer, self._limit = comm, peer, limit
        self._status = MPI.Status()
        self._sending: list[MPI.Request] = []

    def send(self, tag: int, data: Array) -> None:
        for part in self._parts(data):
            self._sending.append(self._comm.Isend(part, self._peer, tag))

    def flush(self) -> None:
        for request in self._sending:
            self._until(request.Test)
        self._sending.clear()

    def ready(self) -> bool:
        return self._comm.Iprobe(self._peer, MPI.ANY_TAG, self._status)

    def wait(self) -> int:
        self._until(self.ready)
        return self._status.tag

    def receive_into(self, data: Array) -> None:
        for part in self._parts(data):
            self._comm.Recv(part, self._peer)

    def _parts(self, data: Array) -> list[Array]:
        return (
            [data]
            if data.size <= self._limit
            else [data[p] for p in pieces(data.size, 1, self._limit)]
        )

    def _until(self, done: Callable[[], bool]) -> None:
        start = time.monotonic()
        while not done():
            pause(time.monotonic() - start, _NAP_DIVISOR, _LONGEST_NAP)


def pause(waited: float, divisor: int, longest: float) -> None:
    """Let time pass between two polls. A nap lasts `waited / divisor` seconds, up to `longest`."""
    if waited < _SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(min(waited / divisor, longest))


def new_worker(world: MPI.Intracomm, threads: int | None = None) -> Worker:
    """This rank's worker. All ranks call this together."""
    share = _share_of_cores(world)
    unlink_shared_memory()
    return Worker(world.rank, partial(open_groups, world), close_groups, threads or share)


def ranks_by_machine(world: MPI.Intracomm) -> list[tuple[int, ...]]:
    """The ranks of each machine, in order of their first. All ranks call this together."""
    return sorted(set(world.allgather(tuple(_gather_on_machine(world, world.rank)))))


def _gather_on_machine(world: MPI.Intracomm, value: Any) -> list[Any]:
    machine = MPI.Intracomm(world.Split_type(MPI.COMM_TYPE_SHARED))
    try:
        return machine.allgather(value)
    finally:
        machine.Free()


def unlink_shared_memory() -> None:
    """MPICH leaves its segment behind if it is killed. By now all ranks here have mapped it."""
    if sys.platform == "linux":
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for segment in re.findall(r"/dev/shm/mpich_shm_\w+$", maps, re.MULTILINE):
            Path(segment).unlink(missing_ok=True)


def _share_of_cores(world: MPI.Intracomm) -> int:
    """How many BLAS threads this rank may use. With more threads than cores, steps crawl."""
    own = limits.allowed_cores()
    neighbours = _gather_on_machine(world, own)
    # Each rank may be bound to cores of its own, but they all share a container's quota.
    cores = min(len(set().union(*neighbours)), limits.cpu_quota() or sys.maxsize)
    return max(1, min(len(own), cores // len(neighbours)))
