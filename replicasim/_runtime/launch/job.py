"""The ranks of a job that an outside launcher started. Importing this module starts MPI."""

import signal
import threading
import traceback
from typing import NoReturn

from mpi4py import MPI

from replicasim._runtime.comm.world import MpiChannel, new_worker
from replicasim._runtime.control.controller import Controller
from replicasim._runtime.control.watchdog import TICK_SECONDS, Watchdog, status_of
from replicasim._runtime.launch.abort import INTERRUPTED, abort


class MpiController(Controller):
    """Commands the other ranks from rank 0. They cannot restart, so an interruption aborts."""

    def _interrupted(self, error: BaseException) -> NoReturn:
        if isinstance(error, KeyboardInterrupt):
            abort(INTERRUPTED, "interrupted.")
        traceback.print_exception(error)
        abort(1)


class Job:
    """One rank's view of the job. All ranks must create it together, and later close it."""

    def __init__(self) -> None:
        # Communicators of our own keep our messages apart from any that the script sends.
        self._world, self._side = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        self.worker = new_worker(self._world)
        self.worker.limit_threads()
        self._closing = threading.Event()
        peers = [0] if self.rank else range(1, self.size)
        self.channels = [MpiChannel(self._world, peer) for peer in peers]
        side_channels = {peer: MpiChannel(self._side, peer) for peer in peers}

        self.controller = MpiController(self.channels, self.worker)
        # The watchdog's threads need this level. So does MPICH, to yield when cores are short.
        self._watched = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        if self._watched and self.rank:
            self._answering = threading.Thread(
                target=self._answer, name="replicasim-answers", args=[side_channels[0]], daemon=True
            )
            self._answering.start()
        elif self._watched:
            self._watchdog = Watchdog(
                lambda: self.controller.pending,
                side_channels,
                self.worker,
                lambda fault: abort(1, fault),
            )

    def serve(self) -> None:
        """Carry out rank 0's commands until it dismisses this rank."""
        # Python would hold Ctrl-C back for as long as a collective blocks.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        while self.worker.serve(self.channels[0]):
            pass

    def close(self) -> None:
        """Stop the threads, which must not call MPI once it is finalised."""
        self._closing.set()
        if self._watched and self.rank:
            self._answering.join()
        elif self._watched:
            self._watchdog.stop()

    def _answer(self, channel: MpiChannel) -> None:
        """Answer rank 0's watchdog, and abort the job if rank 0 falls silent during a run."""
        last, unheard = status_of(self.worker), 0.0
        while not self._closing.wait(TICK_SECONDS / 2):
            status = status_of(self.worker)
            unheard = unheard + TICK_SECONDS / 2 if status.step and status == last else 0.0
            last = status
            if channel.ready():
                channel.receive_object()
                channel.send_object(status)
                unheard = 0.0
            # Rank 1 times out first, so that the message appears once.
            if unheard > status.timeout + (1 if self.rank == 1 else 2):
                abort(
                    1,
                    f"timed out after {status.timeout:g} s: no answer from replica 0, which may be "
                    f"stopped.\n  {status.step} is waiting on replica {self.rank}.",
                )
