"""Running a script for a few steps, and noting what it asks of its replicas."""

import copy
import io
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replicasim._compare.capture import NotComparable
from replicasim._ir.ir import Ir
from replicasim._passes.pipeline import Compiled
from replicasim._program.program import Program
from replicasim._runtime.execute.replica import lasting_writes
from replicasim._support import script_context
from replicasim._support.source import Source, user_line, users_traceback
from replicasim._support.words import counted

# A session that trains nothing is let run, since training may follow it, but not for ever.
MOST_RUNS = 1000


class Command(NamedTuple):
    name: str
    # Each replica's arguments.
    rows: Any


@dataclass(eq=False)
class Journal:
    """One session's program, and the commands that led up to each of its first steps."""

    ir: Ir
    compiled: Compiled
    source: Source
    # Its place among the script's sessions, from 1.
    number: int
    steps: list[list[Command]] = field(default_factory=list)
    waiting: list[Command] = field(default_factory=list)
    runs: int = 0
    # Whether the script was stopped after these steps, with more to do.
    is_cut_short: bool = False

    @property
    def trains(self) -> bool:
        return bool(lasting_writes(self.compiled.program.run))


class ScriptRun(NamedTuple):
    journals: list[Journal]
    printed: str
    # Every Ir that it made, with the line that did.
    irs: list[tuple[Ir, Source]]


class _Stop(BaseException):
    """Ends the script. It is not an `Exception`, so the script's handlers do not catch it."""


class _Observer:
    def __init__(self, steps: int, session: int | None) -> None:
        self._steps, self._session = steps, session
        self.journals: list[Journal] = []
        self.irs: list[tuple[Ir, Source]] = []

    def on_ir(self, ir: Ir) -> None:
        self.irs.append((ir, user_line()))

    def on_session(self, ir: Ir, compiled: Compiled) -> None:
        for journal in self.journals:
            self._stop_after(journal)
        self.journals.append(Journal(ir, compiled, user_line(), len(self.journals) + 1))

    def on_command(self, program: Program, name: str, rows: Any) -> None:
        journal = next((j for j in self.journals if j.compiled.program is program), None)
        if journal is None or name not in ("write", "run", "step"):
            return
        # Only the next run stops the script, so that it first prints what the last one gave.
        if name == "step":
            self._stop_after(journal)
            journal.runs += 1
        if len(journal.steps) < self._steps and self._session in (None, journal.number):
            journal.waiting.append(Command(name, copy.deepcopy(rows)))
            if name == "step":
                journal.steps.append(journal.waiting)
                journal.waiting = []

    def _stop_after(self, journal: Journal) -> None:
        chosen = journal.number == self._session if self._session else journal.trains
        is_endless = not self._session and journal.runs >= MOST_RUNS
        if (chosen or is_endless) and len(journal.steps) == self._steps:
            journal.is_cut_short = True
            raise _Stop


def observe(
    script: Callable[[], object], replicas: int, steps: int, session: int | None
) -> ScriptRun:
    """Run it until it ends, or until the session that trains, or this one, has had its steps."""
    observer, printed, had_torch = _Observer(steps, session), io.StringIO(), "torch" in sys.modules
    hooks: dict[str, Any] = {
        "on_session": [observer.on_session],
        "on_command": [observer.on_command],
    }
    hooks["on_ir"] = [observer.on_ir]
    # The replay keeps each op's result, so it fuses nothing. The script must round as it does.
    hooks["overrides"] = {**script_context.current().overrides, "native_kernels": False}
    at = f"On {counted(replicas, 'replica')}, the script"
    try:
        with (
            script_context.entered(
                replicas=replicas, keeps_stacks=True, allows_one_shard=True, **hooks
            ),
            _seeded(),
            redirect_stdout(printed),
        ):
            # What a function returns says as much of its outputs as what a script prints.
            print(script())
    except _Stop:
        pass
    except SystemExit as leaving:
        if leaving.code:
            how = "with exit code" if isinstance(leaving.code, int) else "with the message:"
            raise NotComparable(f"{at} ended {how} {leaving.code}") from None
    except Exception as error:
        raise NotComparable(f"{at} failed.\n{users_traceback(error).rstrip()}") from error
    if "torch" in sys.modules and not had_torch:
        # Its generator could not be seeded before the script had imported it.
        return observe(script, replicas, steps, session)
    return ScriptRun(observer.journals, printed.getvalue(), observer.irs)


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's generators, and those that NumPy makes with no seed."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    torch = sys.modules.get("torch")
    if torch:
        torch_state = torch.get_rng_state()
        torch.manual_seed(0)
    # Imported here, since it brings asyncio into every rank.
    from unittest import mock

    try:
        with mock.patch("numpy.random.bit_generator.randbits", random.Random(0).getrandbits):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
