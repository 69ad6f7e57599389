"""Going through a graph of any kind of node."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def nearest_first(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """These nodes, those that follow them, and so on, once each."""
    pending = list(dict.fromkeys(starts))
    found = set(pending)
    for node in pending:
        yield node
        for other in following(node):
            if other not in found:
                found.add(other)
                pending.append(other)


def reached(starts: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    return set(nearest_first(starts, following))


def settle(nodes: Sequence[T], update: Callable[[T], Iterable[T]]) -> None:
    """Update each node, and again those that an update returns. The earliest always goes next."""
    number = {node: index for index, node in enumerate(nodes)}
    pending, queued = list(range(len(nodes))), set(nodes)
    while pending:
        queued.remove(node := nodes[heapq.heappop(pending)])
        for other in update(node):
            if other not in queued and other in number:
                queued.add(other)
                heapq.heappush(pending, number[other])
