"""The call that each SPMD rank is about to make, and the errors for calls that differ."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from replicasim._support.ranks import listed

_ACTIONS = {
    "load": "opens a session",
    "close": "closes session {}",
    "step": "runs session {}",
    "run": "transfers the weights of session {}",
    "write": "writes variables of session {}",
    "read": "reads variables of session {}",
    "clear": "restores session {}",
    "checksums": "checks session {}",
    "once": "waits for instance 0",
    "collected": "has collected the tests",
    "tested": "has finished the test",
    "exit": "ends the script",
}


class Caller(NamedTuple):
    """A thread other than the main one."""

    name: str
    # Whether other threads are running that could have made this call instead.
    has_peers: bool
    # A digest of the data that it passes.
    data: str


class Intent(NamedTuple):
    name: str
    handle: int
    where: str
    # Which variables or block it concerns.
    subject: Any = None
    payload: Any = None
    caller: Caller | None = None
    # What has gone wrong in this rank's current test.
    test_failures: str = ""

    @property
    def action(self) -> str:
        return _ACTIONS[self.name].format(self.handle + 1)


def has_peers(thread: threading.Thread) -> bool:
    """Daemon threads count only beside a daemon thread, since libraries run their own."""
    return any(
        other not in (thread, threading.main_thread())
        and other.daemon == thread.daemon
        and not other.name.startswith("replicasim")
        and not (isinstance(other, threading.Timer) and other.finished.is_set())
        for other in threading.enumerate()
    )


def different_calls(intents: Sequence[Intent]) -> str | None:
    same_call = len({(intent.name, intent.handle) for intent in intents}) == 1
    if same_call and all(intent.subject == intents[0].subject for intent in intents):
        return None
    actions = {
        rank: intent.action + (f" ({intent.subject})" if same_call else "") + intent.where
        for rank, intent in enumerate(intents)
    }
    title = "the ranks' scripts are out of step. All must make the same calls."
    failed = [f"On rank {r}:\n{i.test_failures}" for r, i in enumerate(intents) if i.test_failures]
    return "\n".join([listed(title, actions), *failed])


def different_threads(intents: Sequence[Intent]) -> str | None:
    """Threads run in a different order on each rank, so equal calls may be for different work."""
    callers = [intent.caller for intent in intents]
    if not any(callers):
        return None
    if all(callers):
        others = [caller for caller in callers if caller]
        alike = len({(caller.name, caller.data) for caller in others}) == 1
        if alike or not any(caller.has_peers for caller in others):
            return None
    lines = [
        f"  rank {rank}: {repr(i.caller.name) if i.caller else 'the main thread'} "
        f"{i.action}{i.where}"
        for rank, i in enumerate(intents)
    ]
    return "\n".join(
        [
            "the ranks' threads are out of step: the calls come from different threads, or with "
            "different data.",
            *lines,
            "When every rank runs the script, use sessions from one thread. Or start it with a "
            "single host:\n  mpirun -n N python -m replicasim run MODEL.py",
        ]
    )
