"""Exit codes for failed commands. Python and Click would use 1, which `check` keeps for faults."""

import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import click

from replicasim._runtime.launch import abort, environment

CRASHED = os.EX_SOFTWARE
PIPE_CLOSED = 128 + signal.SIGPIPE

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


class BadInput(click.ClickException):
    """The command could not do its work. Exit code 1 is left for what it finds."""

    exit_code = 2


@contextmanager
def as_bad_input(*kinds: type[Exception], worded: Callable[[str], str] = str) -> Iterator[None]:
    """Errors of these kinds are the user's, so show only their text."""
    try:
        yield
    except kinds as error:
        raise BadInput(worded(str(error))) from None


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
        # Every rank gets the same error. One reports it, and the rest must not end the job first.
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


@contextmanager
def refusing_hard_exits() -> Iterator[None]:
    """A script's `os._exit` would pass its own code off as the verdict, so it gets ours."""
    hard_exit, process = os._exit, os.getpid()

    def refuse(status: int) -> NoReturn:
        # Forked children end this way as a matter of course.
        if os.getpid() == process:
            error = BadInput(f"The script called os._exit({status}), so nothing was inspected.")
            status = error.exit_code
            with suppress(OSError, ValueError):
                error.show()
        hard_exit(status)

    os._exit = refuse
    try:
        yield
    finally:
        os._exit = hard_exit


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
    # If Python's own flush of these fails at exit, it replaces our exit code with 120.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            with suppress(ValueError):
                stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
