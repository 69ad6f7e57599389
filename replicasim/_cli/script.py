"""Running the user's script as Python itself would."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import click

from replicasim import compat
from replicasim._cli.exits import BadInput
from replicasim._cli.flags import stacked
from replicasim._ir.ir import Ir
from replicasim._runtime.launch import environment
from replicasim._runtime.launch.abort import INTERRUPTED
from replicasim._support import script_context
from replicasim._support.scripts import run_as_main
from replicasim._support.source import users_traceback
from replicasim._support.torch_scripts import is_torch_script
from replicasim._support.words import counted
from replicasim.errors import LaunchError, ReplicaLostError

script_arguments = stacked(
    click.argument("model", metavar="MODEL.py"),
    click.argument("args", nargs=-1, type=click.UNPROCESSED),
)


def script_command(function: Callable[..., Any]) -> click.Command:
    """A command whose options end at the script's name."""
    return click.command(context_settings={"allow_interspersed_args": False})(function)


@dataclass
class Script:
    # The subcommand that runs it.
    command: str
    path: str
    args: Sequence[str]
    # What `-n` and the flags that stand for `Options` ask for.
    replicas: int | None
    overrides: Mapping[str, Any]
    _said: set[str] = field(default_factory=set)
    warns_if_replicas_ignored: bool = True

    def settings(self) -> dict[str, Any]:
        """The fields of the script context that its flags set."""
        return {
            "replicas": self.replicas or script_context.current().replicas,
            "overrides": self.overrides,
            "on_available_replicas": [lambda: setattr(self, "warns_if_replicas_ignored", False)],
        }

    def read(self) -> bytes:
        try:
            with open(self.path, "rb") as file:
                return file.read()
        except OSError as error:
            raise BadInput(f"Cannot open the script {self.path!r}: {error.strerror}.") from None

    def is_for_torch(self) -> bool:
        # Reading a pipe here would leave nothing to run.
        return os.path.isfile(self.path) and is_torch_script(self.path, self.read())

    def hint_at_misplaced_flags(self) -> None:
        context = click.get_current_context()
        ours = {flag for p in context.command.params for flag in p.opts + p.secondary_opts}
        misplaced = [a for a in self.args if a.startswith("-") and a.partition("=")[0] in ours]
        # A script may have an option of the same name, which its text then quotes.
        misplaced = [a for a in misplaced if not self._quotes(a.partition("=")[0])]
        if misplaced:
            self._hint_at_order(misplaced[0])

    def _quotes(self, flag: str) -> bool:
        names = "|".join(map(re.escape, (flag, flag.removeprefix("--"))))
        return bool(re.search(f"[\"']({names})[\"']".encode(), self.read()))

    def hint_at_ignored_flags(self, ir: Ir) -> None:
        """Warn if the script built `ir` but ignored `--help` or the count that `-n` gave."""
        if "--help" in self.args:
            self._hint_at_order("--help")
        if self.warns_if_replicas_ignored and self.replicas not in (None, ir.replication_factor):
            self.say_once(f"warning: {ignored_counts([self.replicas], ir.replication_factor)}")

    def say_once(self, text: str, err: bool = True) -> None:
        """Print the text only once, across all sessions, builds and copies of the script."""
        if text not in self._said and environment.speaks():
            self._said.add(text)
            click.echo(text, err=err)

    def _hint_at_order(self, flag: str) -> None:
        self.say_once(
            f"hint: {flag} comes after the script, so the script gets it. "
            f"Options of `replicasim {self.command}` go before {self.path}."
        )

    def run(self) -> int:
        """Run it as `__main__`, with `popxl` importable, and return its exit code."""
        source = self.read()
        compat.install()
        try:
            run_as_main(self.path, source, self.args)
        except SystemExit as leaving:
            if leaving.code is None or isinstance(leaving.code, int):
                return leaving.code or 0
            print(leaving.code, file=sys.stderr)
            return 1
        except (Exception, KeyboardInterrupt) as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


def ignored_counts(asked: Sequence[int | None], replicas: int) -> str:
    return (
        f"The Ir ignores available_replicas(): with -n {','.join(map(str, asked))} it has "
        f"{counted(replicas, 'replica')}. Use Ir(replication=replicasim.available_replicas())."
    )


def show_users_traceback(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    """An exception hook that shows what the user can act on."""
    sys.stdout.flush()
    if isinstance(error, LaunchError | ReplicaLostError):
        click.echo(f"Error: {error}", err=True)
        return
    sys.stderr.write(users_traceback(error))
