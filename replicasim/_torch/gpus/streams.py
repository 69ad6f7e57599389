"""Streams and events for GPUs that are really CPUs."""

import time
from typing import Any

import torch


class Stream(torch.cpu.Stream):
    """Work on a CPU is done when its call returns, so there is never anything to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record()
        return event


class Event(torch.cpu.Event):
    def __init__(self, *_: Any, **__: Any) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end._seconds - self._seconds) * 1e3
