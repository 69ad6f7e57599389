"""A file that a command writes when its work is done."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click

from replicasim._cli.exits import BadInput
from replicasim._support.files import replacing
from replicasim._support.words import printable


class OutputFile:
    """Refused at once if it cannot be written, and then replaced whole or not at all."""

    def __init__(self, name: str, inputs: Iterable[str] = ()) -> None:
        # Resolved now, since the script may change directory.
        self._name, self._path = name, Path(os.path.realpath(name))
        if os.path.isdir(name):
            raise self._refusal("it is a directory")
        # Such as a pipe or /dev/stdout, which is written to and never replaced.
        self._device = (
            os.path.abspath(name) if os.path.exists(name) and not os.path.isfile(name) else None
        )
        if self._device:
            return
        with self._refusing(), tempfile.TemporaryFile(dir=self._path.parent):
            if not self._path.exists():
                return
            if any(os.path.exists(each) and self._path.samefile(each) for each in inputs):
                raise self._refusal("it is an input of this command")
            self._path.open("ab").close()

    def write(self, pieces: Iterable[bytes]) -> None:
        target = nullcontext(self._device) if self._device else replacing(self._path)
        with self._refusing(), target as path, open(path, "wb") as file:
            file.writelines(pieces)

    def write_trace(self, text: Iterable[str], shortfall: str | None) -> None:
        self.write(map(str.encode, text))
        done = f"Wrote the trace to {printable(self._name)}. Open it at https://ui.perfetto.dev"
        click.echo("\n".join(filter(None, [done, shortfall])), err=True)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._refusal(error.strerror) from None

    def _refusal(self, reason: str | None) -> BadInput:
        return BadInput(f"Cannot write {self._name!r}: {reason}.")
