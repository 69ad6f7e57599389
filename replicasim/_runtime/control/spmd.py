"""SPMD: every rank runs the script. The ranks check that their calls match, then rank 0 commands.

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
    Loaded,
    OutOfStepError,
    PendingCommand,
    Reports,
)
from replicasim._runtime.control.intents import (
    Caller,
    Intent,
    different_calls,
    different_threads,
    has_peers,
)
from replicasim._runtime.control.locks import lock_of
from replicasim._runtime.execute.report import warn_user
from replicasim._runtime.host.streams import HostStaging
from replicasim._runtime.launch.abort import INTERRUPTED, abort
from replicasim._runtime.launch.job import Job
from replicasim._support.arrays import Array
from replicasim._support.source import user_line, users_traceback
from replicasim._support.words import replica_list
from replicasim.errors import ProgramError

T = TypeVar("T")

# The script does not make these calls itself, so they have no source line.
_BARRIERS = ("collected", "tested", "exit")


class SpmdController(Controller):
    """Calls that differ between ranks end the job. Under pytest they fail only the test."""

    is_spmd = True

    def __init__(self) -> None:
        super().__init__()
        self._job = Job()
        self.size = self._job.size
        self._timeout = math.inf
        # What has gone wrong in this rank's current test, for the other ranks to show.
        self.test_failures = ""
        self._syncs_after_tests = False
        # After a mismatch, the error that every call raises until the end of the test.
        self._out_of_step: str | None = None
        # Programs whose sessions ended during a mismatch, to be freed after the test.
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

    def once(self, what: str, action: Callable[[], None]) -> None:
        """Call `action` on rank 0 while the others wait. If it raises, so do all."""
        self._together("once", -1, lambda _: action(), subject=what)

    def begin_tests(self, count: int) -> bool:
        """Whether the ranks will synchronise after each test. All need the same number of tests."""
        self._syncs_after_tests = (
            len(set(self._together("collected", -1, list, payload=count))) == 1
        )
        return self._syncs_after_tests

    def end_test(self, outcome: T) -> list[T]:
        """Wait for all ranks to finish the test, and return the `outcome` of each."""
        with lock_of(self):
            own = outcome, set(self._unclosed)
            while True:
                self._out_of_step = None
                try:
                    ranks = self._together("tested", -1, list, payload=own)
                    break
                except OutOfStepError:
                    # Another rank was still making calls. It has been told, and will make no more.
                    continue
            self.test_failures = ""
            for handle in sorted(set.intersection(*(unclosed for _, unclosed in ranks))):
                self.close(self._unclosed.pop(handle))
        return [outcome for outcome, _ in ranks]

    def end_tests(self) -> None:
        self._syncs_after_tests = False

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
        """Check that all ranks make this call, then run `action` on rank 0 with their payloads.

        The other ranks serve its commands meanwhile, and all get its result or its exception.
        If the caller is not the main thread, `data` must be equal on all ranks.
        """
        self.check_reachable()
        thread, caller = threading.current_thread(), None
        if thread is not threading.main_thread():
            caller = Caller(thread.name, has_peers(thread), Digests().of(data))
        where = "" if name in _BARRIERS else f" at {user_line()}{why}"
        intent = Intent(name, handle, where, subject, payload, caller, self.test_failures)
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
            if not self._syncs_after_tests or any(i.name == "exit" or i.caller for i in intents):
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
        """Time out on a stopped rank. One that is merely slow still answers the watchdog."""
        self._job.controller.pending = PendingCommand(self.size, self._timeout, time.monotonic())
        try:
            yield
        finally:
            self._job.controller.pending = None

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
