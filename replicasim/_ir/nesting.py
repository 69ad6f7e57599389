"""How deeply graphs and views may nest."""

import sys

from replicasim.errors import ProgramError

DEEPEST = 1000
# The most Python frames that the compiler, autodiff or a run spends on one level.
_FRAMES_PER_LEVEL = 16
_FRAMES_OF_CALLERS = 1000


def allow_depth(depth: int, what: str = "calls, loops and branches") -> None:
    """Refuse this depth of nesting, or make sure that Python can recurse through it."""
    if depth > DEEPEST:
        raise ProgramError(f"{what} nest more than {DEEPEST:,} deep, which is the limit.")
    needed = _FRAMES_OF_CALLERS + depth * _FRAMES_PER_LEVEL
    if depth > _FRAMES_PER_LEVEL and needed > sys.getrecursionlimit():
        sys.setrecursionlimit(needed)
