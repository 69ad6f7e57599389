"""Every rank runs the script. Each command is first matched across them; then rank 0 is the host.

Importing this module starts MPI.
"""

import atexit
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any, TypeVar

from replicasim._program.digests import Digests
from replicasim._program.fingerprint import Line, digest, first_difference, outline
from replicasim._program.program import Program
from replicasim._runtime.control.controller import (
    Controller,
    Errand,
    Loaded,
    OutOfStepError,
    Reports,
)
from replicasim._runtime.control.locks import lock_of
from replicasim._runtime.control.pending_commands import (
    Caller,
    Intent,
    different_calls,
    different_threads,
    has_rivals,
)
from replicasim._runtime.execute.report import warn_user
from replicasim._runtime.host.streams import HostStaging
from replicasim._runtime.launch.abort import INTERRUPTED, abort
from replicasim._runtime.launch.job import Job
from replicasim._support.arrays import Array
from replicasim._support.source import user_line, users_traceback
from replicasim._support.words import replica_list
from replicasim.errors import ProgramError

T = TypeVar("T")

# The calls that are not the script's own, and so have no line of it.
_MEETINGS = ("collected", "tested", "exit")


class SpmdController(Controller):
    """Calls that differ end the job, or under pytest only the test, after which all meet again."""

    in_lockstep = True

    def __init__(self) -> None:
        super().__init__()
        self._job = Job()
        self.size = self._job.size
        self._timeout = math.inf
        # What has gone wrong in this rank's current test, for the other ranks to show.
        self.trouble = ""
        self._meets_after_tests = False
        # Why no call can be matched until the ranks next meet.
        self._out_of_step: str | None = None
        # The programs whose sessions this rank has closed meanwhile.
        self._unclosed: dict[int, Loaded] = {}
        atexit.register(self._finish)

    def load(self, program: Program) -> Loaded:
        self._timeout = program.options.timeout
        structure, data = outline(program)
        with lock_of(self):
            if difference := self._compare(structure):
                raise ProgramError(
                    f"The ranks built different programs. The first difference:\n{difference}"
                )
            difference = self._compare(data)
            handle = self._together("load", -1, lambda _: self._job.controller.load(program).handle)
        if difference and self._job.rank == 0:
            warn_user(
                "The ranks' programs hold different data, and every replica uses rank 0's. Give "
                f"each replica its own with a stream or a grouped variable.\n{difference}"
            )
        return Loaded(handle, program)

    def close(self, loaded: Loaded, cause: BaseException | None = None) -> None:
        why = f", because of:\n{users_traceback(cause).rstrip()}" if cause else ""
        try:
            self._together(
                "close", loaded.handle, lambda _: self._job.controller.close(loaded), why=why
            )
        except OutOfStepError:
            self._unclosed[loaded.handle] = loaded
            if cause is None:
                raise

    def command(
        self, loaded: Loaded, name: str, arguments: Sequence[Sequence[Any]] = ()
    ) -> list[Any]:
        # Which variables are written or read must match too; their values are rank 0's.
        subject = arguments[0][0] if arguments else None
        if name in ("write", "read"):
            positions = sorted({position for row in arguments for position in row[0]})
            subject = [loaded.program.variables[position].name for position in positions]
        return self._together(
            name,
            loaded.handle,
            lambda _: self._job.controller.command(loaded, name, arguments),
            subject=subject,
            data=arguments,
        )

    def run(self, loaded: Loaded, staging: HostStaging) -> Reports:
        if len(staging.inboxes) < loaded.program.replicas:
            return self._run_with_popdist(loaded, staging)

        def lead(_: object) -> tuple[Array, Reports]:
            return staging.outboxes, self._job.controller.run(loaded, staging)

        outboxes, reports = self._together(
            "step", loaded.handle, lead, subject="without popdist", data=staging.inboxes
        )
        staging.outboxes[:] = outboxes
        return reports

    def _run_with_popdist(self, loaded: Loaded, staging: HostStaging) -> Reports:
        """Each rank feeds and reads its own replica. Rank 0 only tells them when to start."""

        def lead(ranks: list[dict[str, bytes]]) -> Reports:
            staging.check_equal({name: [rank[name] for rank in ranks] for name in ranks[0]})
            return self._job.controller.command(loaded, "run", [["run"]] * len(ranks))

        digests = {name: sha256(own).digest() for name, (own,) in staging.equal_inputs().items()}
        replica = self._job.worker.replicas[loaded.handle]
        replica.inbox[:] = staging.inboxes[0]
        reports = self._together(
            "step", loaded.handle, lead, subject="with popdist", payload=digests
        )
        staging.outboxes[0] = replica.outbox
        return reports

    def begin_tests(self, count: int) -> bool:
        """Whether the ranks will meet after each test, which they can if all have as many."""
        self._meets_after_tests = (
            len(set(self._together("collected", -1, list, payload=count))) == 1
        )
        return self._meets_after_tests

    def end_test(self, news: T) -> list[T]:
        """Wait for all ranks to finish the test, and return the `news` of each."""
        with lock_of(self):
            while True:
                self._out_of_step = None
                try:
                    said = self._together("tested", -1, list, payload=(news, set(self._unclosed)))
                    break
                except OutOfStepError:
                    # Another rank was still making calls. It has been told, and will make no more.
                    continue
            self.trouble = ""
            for handle in sorted(set.intersection(*(unclosed for _, unclosed in said))):
                self.close(self._unclosed.pop(handle))
        return [news for news, _ in said]

    def end_tests(self) -> None:
        self._meets_after_tests = False

    def _compare(self, lines: Sequence[Line]) -> str | None:
        """The first difference between the ranks' lines, if there is one."""
        digests = self._together("load", -1, list, payload=digest(lines))
        if len(set(digests)) == 1:
            return None
        return self._together("load", -1, lambda each: _difference(digests, each), payload=lines)

    def _together(
        self,
        name: str,
        handle: int,
        action: Callable[[list[Any]], T],
        *,
        subject: object = None,
        payload: object = None,
        data: object = None,
        why: str = "",
    ) -> T:
        """If all ranks intend the same, rank 0 acts on their payloads while the others serve it.

        All get its result, or its exception. `data` is what each thread must agree on with its
        namesakes on the other ranks.
        """
        self.check_reachable()
        thread, caller = threading.current_thread(), None
        if thread is not threading.main_thread():
            caller = Caller(thread.name, has_rivals(thread), Digests().of(data))
        where = "" if name in _MEETINGS else f" at {user_line()}{why}"
        intent = Intent(name, handle, where, subject, payload, caller, self.trouble)
        with lock_of(self):
            if self._out_of_step:
                raise OutOfStepError(self._out_of_step)
            outcome = self._follow(intent) if self._job.rank else self._lead(intent, action)
            if isinstance(outcome, OutOfStepError):
                self._out_of_step = str(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _lead(self, own: Intent, action: Callable[[list[Any]], T]) -> T | Exception:
        job = self._job
        with self._watched():
            intents = [own, *(channel.receive_object() for channel in job.channels)]
        outcome: T | Exception
        threads = different_threads(intents)
        if calls := different_calls(intents):
            # pytest would not fail a test for an exception in another thread.
            if not self._meets_after_tests or any(i.name == "exit" or i.caller for i in intents):
                abort(1, threads or calls)
            outcome = OutOfStepError(calls)
        elif threads:
            abort(1, threads)
        else:
            try:
                outcome = action([intent.payload for intent in intents])
            except Exception as error:
                outcome = error
        with self._watched():
            job.controller.dismiss()
            for channel in job.channels:
                channel.send_object(outcome)
        return outcome

    def _follow(self, own: Intent) -> Any:
        (channel,) = self._job.channels
        try:
            channel.send_object(own)
            while self._job.worker.serve(channel):
                pass
        except KeyboardInterrupt:
            abort(INTERRUPTED)
        return channel.receive_object()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """A rank that is slow to reach a command still answers the watchdog; a stopped one not."""
        self._job.controller.errand = Errand(self.size, self._timeout, time.monotonic())
        try:
            yield
        finally:
            self._job.controller.errand = None

    def _finish(self) -> None:
        if self.is_reachable:
            # The job is aborted if another rank is not ending too.
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            self._out_of_step = None
            self._together("exit", -1, lambda _: None)
            self._job.close()


def _difference(digests: Sequence[bytes], outlines: Sequence[Sequence[Line]]) -> str:
    other = next(rank for rank, found in enumerate(digests) if found != digests[0])
    lines = []
    for rank, text in zip((0, other), first_difference(outlines[0], outlines[other]), strict=True):
        same = [r for r, found in enumerate(digests) if found == digests[rank]]
        lines.append(f"  {replica_list(same, 'rank')}: {text}")
    return "\n".join(lines)
