"""How a command that fails ends. Python and Click would exit with 1, which is `check`'s verdict."""

import errno
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import click

from replicasim._cli.script import BadInput
from replicasim._runtime.launch import abort, environment

CRASHED = os.EX_SOFTWARE
PIPE_CLOSED = 128 + signal.SIGPIPE

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


@contextmanager
def reporting_failures() -> Iterator[None]:
    """Report whatever goes wrong, and exit with its code. This must run inside Click's handlers."""
    try:
        yield
    except click.exceptions.Exit:
        raise
    except (click.Abort, KeyboardInterrupt):
        _exit(abort.INTERRUPTED)
    except click.ClickException as error:
        # Every rank meets these alike. One reports, and the others must not end the job first.
        if not environment.first_on_machine():
            _exit(0)
        _refuse(error)
    except BrokenPipeError:
        _exit(PIPE_CLOSED)
    except Exception as error:
        # Files are written through `OutputFile`, so this is one of the standard streams.
        if isinstance(error, OSError) and error.errno in _WRITE_ERRORS and not error.filename:
            _refuse(BadInput(f"Cannot write the output: {error.strerror}."))
        if isinstance(error, MemoryError):
            _refuse(BadInput("There is not enough memory."))
        _crash()


def _refuse(error: click.ClickException) -> NoReturn:
    with suppress(OSError, ValueError):
        error.show()
    _exit(error.exit_code)


def _crash() -> NoReturn:
    with suppress(OSError, ValueError):
        traceback.print_exc()
        click.echo("Error: replicasim itself failed. This is no verdict on the program.", err=True)
    if environment.launched():
        # The other ranks may be waiting for this one.
        abort.abort(CRASHED)
    _exit(CRASHED)


def _exit(code: int) -> NoReturn:
    # Python flushes these as it ends, and if that fails it puts its own code in place of ours.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            with suppress(ValueError):
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
