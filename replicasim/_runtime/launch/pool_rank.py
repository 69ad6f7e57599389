"""The main program of a rank that a host started, given the host's socket and a thread count."""

import os
import socket
import sys
import threading
import time

from replicasim._runtime.launch.abort import abort
from replicasim._support.garbage import kept_until_exit

with kept_until_exit():
    from replicasim._runtime.control.channel import SocketChannel
    from replicasim._runtime.control.watchdog import status_of
    from replicasim._runtime.control.worker import Worker

    # MPI starts last. From then on, a rank that waits for the others takes a core from them.
    # isort: split
    from mpi4py import MPI

    from replicasim._runtime.comm.world import new_worker

_AWAKE_SECONDS = 0.002


def main(address: str, threads: int) -> None:
    worker = new_worker(MPI.COMM_WORLD, threads)
    try:
        commands, side_channel = (
            _connect(address, role, worker) for role in ("commands", "watchdog")
        )
        threading.Thread(target=_answer, args=(side_channel, worker), daemon=True).start()
        while worker.serve(commands):
            _stay_awake(commands)
    except OSError:
        abort(1)


def _stay_awake(channel: SocketChannel) -> None:
    """In a training loop the next command comes sooner than a sleeping process wakes."""
    until = time.monotonic() + _AWAKE_SECONDS
    while not channel.ready() and time.monotonic() < until:
        os.sched_yield()


def _connect(address: str, role: str, worker: Worker) -> SocketChannel:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    # What kernels print goes where the host's output does, while the launcher's goes to a log.
    for target, received in enumerate(socket.recv_fds(connection, 1, 2)[1], start=1):
        os.dup2(received, target)
        os.close(received)
    channel = SocketChannel(connection)
    channel.send_object((role, worker.rank, os.getpid()))
    return channel


def _answer(channel: SocketChannel, worker: Worker) -> None:
    try:
        while True:
            channel.receive_object()
            channel.send_object(status_of(worker))
    except OSError:
        # The host is gone. Leaving from this thread works even while a collective blocks.
        abort(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
