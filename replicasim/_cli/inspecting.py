"""What the commands that inspect a script share: running it up to a session, and no further."""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import click

import replicasim
from replicasim._cli.exits import BadInput, as_bad_input, refusing_hard_exits
from replicasim._cli.flags import compile_flags, stacked, take_overrides
from replicasim._cli.numbers import Count
from replicasim._cli.script import Script, script_arguments, script_command, show_users_traceback
from replicasim._ir.ir import Ir
from replicasim._passes.pipeline import Compiled
from replicasim._reports.compilation import Compilation
from replicasim._runtime.launch import start
from replicasim._runtime.launch.abort import INTERRUPTED
from replicasim._support import script_context
from replicasim._support.scripts import afresh, flush_each_line
from replicasim._support.source import user_line
from replicasim._support.words import counted
from replicasim.errors import ProgramError

json_flag = click.option(
    "--json", "as_json", is_flag=True, help="Print only JSON on standard output."
)


class _Stop(BaseException):
    """Ends the script. It is not an `Exception`, so the script's handlers do not catch it."""


@dataclass(frozen=True)
class Subject:
    """A script, and which of its sessions to inspect."""

    script: Script
    session_number: int | None
    # Standard output is kept for JSON, so all else goes to standard error.
    as_json: bool
    is_for_torch: bool = False
    # For a caller that will also run the program.
    keeps_weights: bool = False

    def inspect(self, merges_recording: bool = False) -> Compilation:
        """Run the script up to that session. The command fails if there is no program."""
        if self.is_for_torch:
            from replicasim._cli import recording

            with self.printing():
                return recording.at_scale(self.script, merges_recording, self.as_json)
        with script_context.entered(**self.script.settings()):
            compilation, which = self._reach()
        self.script.say_once(which, err=self.as_json)
        self.script.hint_at_ignored_flags(compilation._ir)
        return compilation

    def printing(self) -> AbstractContextManager[None]:
        """A context in which the script may print."""
        return stdout_to_stderr() if self.as_json else nullcontext()

    def inspect_with(self, **changes: Any) -> Compilation:
        """Inspect a fresh run of the script, with other `replicas`, `args` or `overrides`."""
        with afresh():
            # The caller has several results, and so reports ignored counts itself.
            script = replace(self.script, **changes, warns_if_replicas_ignored=False)
            return replace(self, script=script).inspect()

    def _reach(self) -> tuple[Compilation, str]:
        """The program, and a sentence that says which it is."""
        irs: list[Ir] = []
        reached: list[tuple[Compilation, str]] = []
        sessions = 0

        def at_session(ir: Ir, compiled: Compiled) -> None:
            nonlocal sessions
            sessions += 1
            if sessions == (self.session_number or 1):
                which = f"Session {sessions}" if sessions > 1 else "its first Session"
                stopped = f"Stopped the script at {which} ({user_line()})."
                reached.append((Compilation(ir, compiled), stopped))
            if reached:
                raise _Stop

        def at_ir(ir: Ir) -> None:
            irs.append(ir)
            ir._keeps_weights = self.keeps_weights or sessions + 1 < (self.session_number or 1)

        with (
            self.printing(),
            script_context.entered(on_session=[at_session], on_ir=[at_ir]),
            refusing_hard_exits(),
        ):
            try:
                code = self.script.run()
            except _Stop:
                code = 0
            except (Exception, KeyboardInterrupt):
                raise
            except BaseException as error:
                # Such as `asyncio.CancelledError`, which would end Python with exit code 1.
                show_users_traceback(type(error), error, error.__traceback__)
                code = 1
        if reached:
            return reached[0]
        if code == INTERRUPTED:
            raise click.Abort
        if code:
            raise BadInput(
                f"The script ended with exit code {code} before there was a program to inspect."
            )
        if self.session_number and (sessions or self.session_number > 1):
            raise BadInput(
                f"There is no Session {self.session_number}: "
                f"the script ended after {counted(sessions, 'Session')}."
            )
        if not irs:
            raise BadInput("The script ended without making an Ir.")
        with as_bad_input(ProgramError, RuntimeError, ValueError):
            last = replicasim.compile(irs[-1])
        return last, "The script ended without a Session, so this is its last Ir."


def inspecting_command(function: Callable[..., int | None]) -> click.Command:
    """A command that takes the compile flags and a script, and is called with a `Subject`."""

    @functools.wraps(function)
    def command(model: str, args: tuple[str, ...], session_number: int | None, **flags: Any) -> int:
        replicas, overrides = flags.pop("replicas", None), take_overrides(flags)
        sys.excepthook = show_users_traceback
        script = Script(function.__name__, model, args, replicas, overrides)
        for_torch = flags.pop("for_torch")

        def inspect() -> int:
            is_for_torch = script.is_for_torch() if for_torch is None else for_torch
            if is_for_torch and (session_number or flags.get("equal_streams")):
                raise BadInput("A PyTorch script has no sessions or streams for flags to name.")
            subject = Subject(script, session_number, flags.get("as_json", False), is_for_torch)
            script.hint_at_misplaced_flags()
            return function(subject, **flags) or 0

        return start.host_job(inspect)

    session_flag = click.option(
        "--session",
        "session_number",
        type=Count(),
        metavar="K",
        help="Run the earlier sessions for real, and stop at the Kth.  [default: 1]",
    )
    torch_flag = click.option(
        "--torch/--no-torch",
        "for_torch",
        default=None,
        help="Record it as a script for torchrun.  [default: if it looks like one]",
    )
    own = vars(command).pop("__click_params__", [])
    stacked(session_flag, torch_flag, compile_flags, script_arguments)(command)
    # Click lists these last to first, and help should open with the command's own flags.
    vars(command)["__click_params__"] += own
    return script_command(command)


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=1))


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    if sys.stdout is None:
        raise BadInput("Cannot write the output: standard output is closed.")
    # By descriptor, to catch what the script's child processes and C libraries print too.
    sys.stdout.flush()
    saved = os.dup(1)
    # Standard error is not buffered in blocks, so the two would come out of order.
    flush_each_line()
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
