"""Where in the user's program something was written."""

import contextlib
import os
import site
import sys
import sysconfig
import traceback
from functools import cache
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HOMES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_INSTALLED = (_PACKAGE, *(os.path.join(home, "") for home in _HOMES))
_MODELS = os.path.join(_PACKAGE, "models", "")
# Scripts that are installed with the package, and run as a user's own would.
EXAMPLES = os.path.join(_PACKAGE, "examples", "")
# It calls the script, so what called it is no part of the program.
_COMPARE = os.path.join(_PACKAGE, "_compare", "")


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


# The ops of one line share one object, so it is stored, and sent to the ranks, once.
_source = cache(Source)


class TracedSource(Source):
    """A line with the calls that led to it. It is equal to the plain line."""

    # Innermost first, from the line itself. The offset of the bytecode tells a line's ops apart.
    stack: tuple[tuple[Source, int], ...] = ()
    # Whether the op is part of the gradient of what the line computes.
    backward: bool = False


def of_gradient(source: Source) -> Source:
    """The line to credit the gradient of this line's op to."""
    if not isinstance(source, TracedSource):
        return source
    traced = TracedSource(*source)
    traced.stack, traced.backward = source.stack, True
    return traced


@cache
def is_internal(file: str) -> bool:
    """Whether a frame of this file is ours, or one that our decorators put on the stack."""
    is_ours = file.startswith(_PACKAGE) and not file.startswith(EXAMPLES)
    return is_ours or file == contextlib.__file__


def is_installed(file: str) -> bool:
    """Whether a file is Python's, an installed library's or ours, and so not the user's."""
    return file.startswith(_INSTALLED)


@cache
def is_own(file: str) -> bool:
    """Whether the user wrote it. Generated and frozen code has a name such as "<string>"."""
    return not (is_installed(file) or file.startswith("<"))


def user_line(or_models: bool = False) -> Source:
    """The innermost line on the call stack that is the user's, or the built-in transformer's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and is_internal(frame.f_code.co_filename):
        if or_models and frame.f_code.co_filename.startswith(_MODELS):
            break
        frame = frame.f_back
    return _source(frame.f_code.co_filename, frame.f_lineno)


def own_line() -> Source:
    """The innermost line on the call stack that is in no installed library, such as PyTorch."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_own(file := frame.f_code.co_filename):
            return Source(file, frame.f_lineno)
        frame = frame.f_back
    return user_line()


def user_stack() -> Source:
    """An op's line, with the calls in the script and the built-in transformer that led to it."""
    stack: list[tuple[Source, int]] = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if stack and file.startswith(_COMPARE):
            break
        if not is_internal(file) or file.startswith(_MODELS):
            stack.append((Source(file, line), frame.f_lasti))
    traced = TracedSource(*stack[0][0])
    traced.stack = tuple(stack)
    return traced


def users_traceback(error: BaseException) -> str:
    """A traceback without our own frames, unless they hold a fault of ours."""
    report = traceback.TracebackException.from_exception(error)
    part: traceback.TracebackException | None = report
    while part:
        last = part.stack[-1] if part.stack else None
        ours = last and is_internal(last.filename) and not (last.line or "").startswith("raise")
        if not ours or isinstance(error, KeyboardInterrupt | SyntaxError):
            part.stack[:] = [frame for frame in part.stack if not is_internal(frame.filename)]
        part = part.__cause__ or part.__context__
    return "".join(report.format())
