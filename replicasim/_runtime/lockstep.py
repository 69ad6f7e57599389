"""Every rank runs the script. Each command is first matched across them; then rank 0 is the host.

Importing this module starts MPI.
"""

import atexit
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replicasim._arrays import Array
from replicasim._compiler.fingerprint import digest, first_difference, outline
from replicasim._compiler.program import Program
from replicasim._runtime.crew import Crew, Errand, Loaded, Reports
from replicasim._runtime.ending import INTERRUPTED, abort
from replicasim._runtime.job import Job
from replicasim._source import user_line, users_traceback
from replicasim._words import replica_list
from replicasim.errors import ProgramError

T = TypeVar("T")

_ACTIONS = {
    "load": "opens a session",
    "close": "closes session {}",
    "step": "runs session {}",
    "run": "transfers the weights of session {}",
    "write": "writes variables of session {}",
    "read": "reads variables of session {}",
    "exit": "ends the script",
}


class _Intent(NamedTuple):
    """What one rank is about to do."""

    name: str
    handle: int
    where: str
    payload: Any = None


class Lockstep(Crew):
    in_lockstep = True

    def __init__(self) -> None:
        super().__init__()
        self._job = Job()
        self.size = self._job.size
        self._timeout = math.inf
        atexit.register(self._finish)

    def load(self, program: Program) -> Loaded:
        self._timeout = program.options.timeout
        lines = outline(program)
        digests = self._share(self._match("load", -1, digest(lines)))
        if len(set(digests)) > 1:
            outlines = self._share(self._match("load", -1, lines))
            raise ProgramError(_explain_graphs(digests, outlines))
        return Loaded(self._lead(lambda crew: crew.load(program).handle), program)

    def close(self, loaded: Loaded, cause: BaseException | None = None) -> None:
        why = f", because of:\n{users_traceback(cause).rstrip()}" if cause else ""
        self._match("close", loaded.handle, remark=why)
        self._lead(lambda crew: crew.close(loaded))

    def command(
        self, loaded: Loaded, name: str, arguments: Sequence[Sequence[Any]] = ()
    ) -> list[Any]:
        # Which variables are written or read must match too; their values are rank 0's.
        subject = sorted(arguments[0][0]) if name in ("write", "read") else None
        subjects = self._match(name, loaded.handle, subject)
        if subjects and subjects.count(subject) < len(subjects):
            others = [rank for rank, other in enumerate(subjects) if other != subject]
            ranks = f"rank 0 and {replica_list(others, 'rank')}"
            abort(1, f"{user_line()}: {ranks} {name} different variables.")
        return self._lead(lambda crew: crew.command(loaded, name, arguments))

    def run(
        self, loaded: Loaded, inboxes: Array, outboxes: Array, check: Callable[[Array], None]
    ) -> Reports:
        replicas = loaded.program.replicas
        # With popdist, each rank has the mailboxes of its own replica only.
        own_only = len(inboxes) < replicas
        rows = self._match("step", loaded.handle, inboxes[0] if own_only else None)

        def lead(crew: Crew) -> tuple[Array, Reports]:
            results = np.empty((replicas, outboxes.shape[1]), np.uint8)
            return results, crew.run(
                loaded, np.stack(rows) if own_only else inboxes, results, check
            )

        results, reports = self._lead(lead)
        outboxes[:] = results[self._job.rank] if own_only else results
        return reports

    def _match(self, name: str, handle: int, payload: Any = None, remark: str = "") -> list[Any]:
        """End the job unless all ranks intend the same. Rank 0 gets their payloads."""
        job = self._job
        where = "" if name == "exit" else f" at {user_line()}{remark}"
        own = _Intent(name, handle, where, payload)
        if job.rank:
            job.channels[0].send_object(own)
            return []
        with self._watched():
            intents = [own, *(channel.receive_object() for channel in job.channels)]
        if len({intent[:2] for intent in intents}) > 1:
            abort(1, _explain_intents(intents))
        return [intent.payload for intent in intents]

    def _lead(self, action: Callable[[Crew], T]) -> T:
        """Rank 0 acts as the host while the others serve. All get its result, or its exception."""
        job = self._job
        outcome: T | Exception
        if job.rank == 0:
            try:
                outcome = action(job.crew)
            except Exception as error:
                outcome = error
            job.crew.dismiss()
            self._share(outcome)
        else:
            try:
                while job.worker.serve(job.channels[0]):
                    pass
            except KeyboardInterrupt:
                abort(INTERRUPTED)
            outcome = job.channels[0].receive_object()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _share(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        if self._job.rank:
            shared: T = self._job.channels[0].receive_object()
            return shared
        with self._watched():
            for channel in self._job.channels:
                channel.send_object(value)
        return value

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """A rank that is slow to reach a command still answers the watchdog; a stopped one not."""
        self._job.crew.errand = Errand(self.size, self._timeout, time.monotonic())
        try:
            yield
        finally:
            self._job.crew.errand = None

    def _finish(self) -> None:
        self._share(self._match("exit", -1))
        self._job.close()


def _explain_intents(intents: Sequence[_Intent]) -> str:
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    for rank, intent in enumerate(intents):
        action = _ACTIONS.get(intent.name, "checks session {}").format(intent.handle + 1)
        ranks[action + intent.where].append(rank)
    lines = [f"  {replica_list(group, 'rank')}: {action}" for action, group in ranks.items()]
    return "\n".join(["the ranks' scripts are out of step. All must make the same calls.", *lines])


def _explain_graphs(digests: Sequence[bytes], outlines: Sequence[Sequence[tuple[str, str]]]) -> str:
    other = next(rank for rank, found in enumerate(digests) if found != digests[0])
    lines = []
    for rank, text in zip((0, other), first_difference(outlines[0], outlines[other]), strict=True):
        same = [r for r, found in enumerate(digests) if found == digests[rank]]
        lines.append(f"  {replica_list(same, 'rank')}: {text}")
    return "\n".join(["The ranks built different programs. The first difference:", *lines])
