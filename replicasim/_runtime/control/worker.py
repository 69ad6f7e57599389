"""A rank's side of the host's commands."""

import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from threadpoolctl import ThreadpoolController

from replicasim._native.kernel import AnyKernel
from replicasim._native.processor import instruction_set
from replicasim._program.program import Program
from replicasim._runtime.control.channel import OBJECT, OUTPUTS, OUTPUTS_AND_REPORT, RUN, Channel
from replicasim._runtime.execute.replica import BoundReplica, GroupKey
from replicasim._support.garbage import collector_paused

Groups = dict[GroupKey, Any]


class Worker:
    """Holds this rank's replica of each open session, under the handle that the host gave it."""

    def __init__(
        self,
        rank: int = 0,
        open_groups: Callable[[int, Sequence[GroupKey]], Groups] = lambda *_: {},
        close_groups: Callable[[Groups], None] = lambda _: None,
        blas_threads: int | None = None,
    ) -> None:
        self.rank = rank
        self.replicas: dict[int, BoundReplica] = {}
        self._groups: dict[int, Groups] = {}
        self._open_groups, self._close_groups = open_groups, close_groups
        self._blas_threads = blas_threads
        self._modules_seen = 0

    def serve(self, channel: Channel) -> bool:
        """Wait for one command and carry it out. Returns False if it was to stop."""
        tag = channel.wait()
        if tag == OBJECT:
            command = channel.take_object()
            if command is None:
                return False
            channel.send_object(self.attempt(*command))
            return True
        replica = self.replicas[tag - RUN]
        channel.receive_into(replica.inbox)
        report = replica.run()
        channel.send(OUTPUTS_AND_REPORT if report else OUTPUTS, replica.outbox)
        if report:
            channel.send_object(report)
        channel.flush()
        return True

    def attempt(self, name: str, handle: int, arguments: Sequence[Any]) -> Any:
        """The result of a command, or the exception that it raised.

        A command is `instruction_set`, `load`, `close`, or a method of the replica.
        """
        try:
            if name == "instruction_set":
                return instruction_set()
            if name in ("load", "close"):
                return getattr(self, name)(handle, *arguments)
            return getattr(self.replicas[handle], name)(*arguments)
        except Exception as error:
            return error

    def load(
        self,
        handle: int,
        replicas: int,
        keys: Sequence[GroupKey],
        program: Program | bytes,
        mark_limit: int | None = None,
        code: Mapping[AnyKernel, bytes] | None = None,
    ) -> None:
        # Communicators come first: if this rank then fails, no other is left waiting for it.
        groups = self._groups[handle] = self._open_groups(replicas, keys)
        with collector_paused():
            loaded = pickle.loads(program) if isinstance(program, bytes) else program
            self.replicas[handle] = BoundReplica(loaded, self.rank, groups, mark_limit, code)
        self.limit_threads()

    def close(self, handle: int) -> None:
        if replica := self.replicas.pop(handle, None):
            replica.release()
        self._close_groups(self._groups.pop(handle, {}))

    def limit_threads(self) -> None:
        """Limit every loaded BLAS library to this rank's share of the cores."""
        # The search takes longer than loading a small program, and only an import adds a library.
        if self._blas_threads and self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            for library in ThreadpoolController().select(user_api="blas").lib_controllers:
                library.set_num_threads(min(library.num_threads, self._blas_threads))
