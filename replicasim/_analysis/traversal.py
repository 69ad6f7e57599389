"""Going through a graph of any kind of node."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reached(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """These nodes, those that follow them, and so on. The nearest are visited first."""
    pending = list(starts)
    found = set(pending)
    for node in pending:
        for other in following(node):
            if other not in found:
                found.add(other)
                pending.append(other)
    return found
