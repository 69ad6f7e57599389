"""The one place where a command, or a launcher, gives settings to a script and observes it.

A script makes its own Irs and Sessions, so its caller cannot pass them arguments. The context
holds for the whole process, because a new thread would not inherit a `ContextVar`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from replicasim._ir.ir import Ir
    from replicasim._passes.pipeline import Compiled
    from replicasim._program.program import Program
    from replicasim._runtime.execute.recorder import Listener
    from replicasim._runtime.host.streams import Arrays
    from replicasim.session import Session


class Launched(NamedTuple):
    rank: int
    size: int


@dataclass(frozen=True)
class ScriptContext:
    # What `available_replicas` returns: the count of `-n`, or else the launcher's.
    replicas: int | None = None
    # This process's place among the script's copies, if a launcher runs one on each rank.
    instance: Launched | None = None
    # Fields of `Options` that win over a session's own.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # If there is one, replicas time their steps and it receives the timings.
    listener: "Listener | None" = None
    # Whether each op's line comes with its call stack.
    keeps_stacks: bool = False
    # PopXL refuses to shard a remote variable over one replica, which a reference run must do.
    allows_one_shard: bool = False

    on_available_replicas: Sequence[Callable[[], object]] = ()
    on_ir: Sequence[Callable[["Ir"], object]] = ()
    # Called when a new session has compiled, before any rank starts. It may raise to stop there.
    on_session: Sequence[Callable[["Ir", "Compiled"], object]] = ()
    # Called before a session's replicas get a command: its name, and each replica's arguments.
    # A run with its inputs is the command "step". The hook may raise to stop there.
    on_command: Sequence[Callable[["Program", str, Any], object]] = ()
    # Called after each run with its inputs and outputs, before another thread can use the session.
    on_run: Sequence[Callable[["Session", "Arrays", "Arrays"], object]] = ()
    # Called before the job is aborted, to save what would be lost, such as a trace.
    on_abort: Sequence[Callable[[], object]] = ()
    # Called with a fault that several ranks may find, before one of them reports it and aborts.
    on_fault: Sequence[Callable[[str], object]] = ()
    # Called by `replicasim.torch`: at the end of a step, and with a tensor or module and its ranks.
    on_step_mark: Sequence[Callable[[], object]] = ()
    on_declaration: Sequence[Callable[[Any, Sequence[int]], object]] = ()


_current = ScriptContext()


def current() -> ScriptContext:
    return _current


def enter(**changes: Any) -> None:
    """Change the context for the rest of the process. Hooks are added to those already there."""
    global _current
    changes |= {k: (*getattr(_current, k), *v) for k, v in changes.items() if k.startswith("on_")}
    _current = replace(_current, **changes)


@contextmanager
def entered(**changes: Any) -> Iterator[None]:
    """As `enter`, until the end of the block."""
    global _current
    outer = _current
    enter(**changes)
    try:
        yield
    finally:
        _current = outer


def available_replicas(default: int = 1) -> int:
    """The replica count that `-n` or the launcher gave, or else `default`."""
    for hook in _current.on_available_replicas:
        hook()
    return _current.replicas or default
