"""The one way from a process group to the other ranks, where every call can be observed."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from replicasim._runtime.comm.calls import Call
from replicasim._runtime.comm.peers import Peers, Pending


class Observer(Protocol):
    """Calls on a process group bypass PyTorch's dispatcher, so only an observer sees them."""

    def issued(self, call: Call, results: Sequence[Tensor]) -> None: ...

    def waiting(self, call: Call) -> None: ...

    def resumed(self, call: Call) -> None: ...


@dataclass
class Rank:
    peers: Peers
    observers: list[Observer] = field(default_factory=list)

    def issue(
        self,
        channel: Hashable,
        call: Call,
        start: Callable[[], Any],
        finish: Callable[[], object] | None,
        results: Sequence[Tensor],
    ) -> "Work":
        for observer in self.observers:
            observer.issued(call, results)
        return Work(self, [self.peers.issue(channel, call, start, finish)], list(results))

    def wait(self, pending: Pending) -> None:
        for observer in self.observers:
            observer.waiting(pending.wait.call)
        self.peers.wait(pending)
        for observer in self.observers:
            observer.resumed(pending.wait.call)


class Work(dist.Work):
    """Calls that are under way. They advance whenever this rank waits for any call."""

    def __init__(self, rank: Rank, pending: list[Pending], results: list[Tensor]) -> None:
        super().__init__()
        self._rank, self._pending, self._results = rank, pending, results

    @staticmethod
    def of_all(works: Iterable["Work"]) -> "Work":
        first, *rest = works
        for work in rest:
            first._pending += work._pending
            first._results += work._results
        return first

    def wait(self, timeout: object = None) -> bool:
        while self._pending:
            self._rank.wait(self._pending.pop(0))
        return True

    def is_completed(self) -> bool:
        self._rank.peers.progress()
        return all(pending.done for pending in self._pending)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> Any:
        # No thread of ours could complete it later.
        future = torch.futures.Future()
        future.set_result(self.result())
        return future
