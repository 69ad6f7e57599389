"""Ranks that a host starts for itself. The host is not a rank, and never starts MPI."""

import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

import psutil

from replicasim._runtime.control.channel import SocketChannel
from replicasim._runtime.control.controller import Controller, Loaded
from replicasim._runtime.control.watchdog import Watchdog
from replicasim._runtime.launch import launcher, limits
from replicasim._support.words import replica_list
from replicasim.errors import LaunchError, ReplicaLostError

# Starting fails if no further rank reports for this long.
_START_SECONDS = 300
_LEAVE_SECONDS = 10
_CLEAR_UP_SECONDS = 3
# A socket's path holds 103 bytes on macOS and 107 on Linux, and we add 25 to the folder's.
_LONGEST_FOLDER = 75


class Pool(Controller):
    """Each rank has two sockets to the host: one for commands, and one for the watchdog."""

    def __init__(self, size: int) -> None:
        self._sockets: dict[tuple[str, int], SocketChannel] = {}
        self._ranks: dict[int, psutil.Process] = {}
        self._ending = threading.Lock()
        _allow_open_files(size)
        self._start(size)
        super().__init__([self._sockets["commands", rank] for rank in range(size)])
        side_channels = {rank: self._sockets["watchdog", rank] for rank in range(size)}
        self._watchdog = Watchdog(lambda: self.pending, side_channels, None, self._kill)

    def _start(self, size: int) -> None:
        threads = max(1, limits.cores() // size)
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        # Only this user can enter the folder, and it is gone as soon as all ranks have connected.
        with (
            tempfile.TemporaryDirectory(
                prefix="replicasim-", dir=None if fits else "/tmp"
            ) as folder,
            socket.socket(socket.AF_UNIX) as listener,
            tempfile.TemporaryFile("w+", errors="replace") as log,
        ):
            address = str(Path(folder, "host"))
            listener.bind(address)
            listener.listen(2 * size)
            listener.settimeout(0.1)
            rank_main = [sys.executable, "-P", "-m", "replicasim._runtime.launch.pool_rank"]
            self._launcher = subprocess.Popen(
                [*launcher.library().local_command(size), *rank_main, address, str(threads)],
                env=_environment(size, threads),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C is for the host alone: between commands, it must not cost a session.
                start_new_session=True,
            )
            try:
                self._admit(listener, size, log)
            except BaseException:
                self._kill("")
                raise

    def _admit(self, listener: socket.socket, size: int, log: IO[str]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while len(self._sockets) < 2 * size:
            try:
                channel = SocketChannel(listener.accept()[0])
            except TimeoutError:
                if self._launcher.poll() is None and time.monotonic() < deadline:
                    continue
                log.seek(0)
                raise LaunchError(
                    f"{launcher.library().mpiexec} could not start {size} ranks:\n{log.read(4000)}"
                ) from None
            channel.connection.settimeout(None)
            socket.send_fds(channel.connection, [b"."], [1, 2])
            role, rank, pid = channel.receive_object()
            self._sockets[role, rank], self._ranks[rank] = channel, psutil.Process(pid)
            deadline = time.monotonic() + _START_SECONDS

    @property
    def alive(self) -> bool:
        if self.lost is None and self._launcher.poll() is not None:
            self._kill("")
        return self.lost is None

    def close(self, loaded: Loaded, cause: BaseException | None = None) -> None:
        with suppress(ReplicaLostError):
            super().close(loaded)
        self.handles.discard(loaded.handle)

    def shut_down(self) -> None:
        self._watchdog.stop()
        if self.alive and self.pending is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                self.dismiss()
                self._launcher.wait(_LEAVE_SECONDS)
        self._kill("the pool was shut down.")
        self.disconnect()

    def disconnect(self) -> None:
        for channel in self._sockets.values():
            channel.connection.close()

    def _interrupted(self, error: BaseException) -> NoReturn:
        gone = isinstance(error, OSError)
        self._kill("" if gone else f"a command was interrupted by {type(error).__name__}.")
        if not gone:
            raise error
        raise ReplicaLostError(
            f"{self.lost}\nThe replicas are gone, with any updates not yet fetched. "
            "The host's copies remain, and entering a session starts new replicas."
        ) from None

    def _kill(self, reason: str) -> None:
        """End every process of the job. An empty `reason` means that some rank has died."""
        with self._ending:
            if self.lost is not None:
                return
            dead = [rank for rank, process in self._ranks.items() if not _is_running(process)]
            # The launcher kills the other ranks when one dies, so the first is not always known.
            some = replica_list(dead) if len(dead) == 1 else "a replica"
            self.lost = reason or f"{some} died."
            job = []
            with suppress(psutil.Error):
                if self._launcher.poll() is None:
                    job = psutil.Process(self._launcher.pid).children(recursive=True)
            # The ranks go first, so that the launcher sees it and clears up after them.
            _kill_all(self._ranks.values())
            if not self._ranks:
                self._launcher.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._launcher.wait(_CLEAR_UP_SECONDS)
            _kill_all(job)
            self._launcher.kill()
            self._launcher.wait()


def _allow_open_files(ranks: int) -> None:
    """The host and the launcher each hold a few descriptors a rank, and the usual limit is low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + 8 * ranks
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def _kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _environment(size: int, threads: int) -> dict[str, str]:
    return (
        # Set before NumPy loads, this keeps each rank from starting a thread for every core.
        {"OPENBLAS_NUM_THREADS": str(threads)}
        | launcher.child_environment()
        | limits.shared_memory_settings(size, launcher.library().is_open_mpi)
    )
