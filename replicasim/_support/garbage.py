"""Control of Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many lasting objects, which Python would scan again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def kept_until_exit() -> Iterator[None]:
    """For the imports of a process of our own. Python then never scans them, not even at exit."""
    with collector_paused():
        yield
        gc.freeze()
