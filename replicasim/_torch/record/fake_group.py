"""A process group whose other ranks need not exist: `python -m ... FOLDER RANK` records one rank.

A collective acts as if all members gave what this one does. But a pipeline's stages tell each
other their shapes, so integers that are sent or broadcast do travel, through files, and the
command starts each rank that is sent to or waited for.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zlib import crc32

import torch

from replicasim._torch.buffers import fill
from replicasim._torch.rank import Work
from replicasim._torch.record import job
from replicasim._torch.record.events import Exchange
from replicasim._torch.record.fake_tensors import FakeKernel, is_fake, is_large
from replicasim._torch.record.groups import WatchedGroup
from replicasim._torch.record.rank_main import run_script


class _Peers:
    """As much of `Peers` as the backend needs."""

    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self.folder, self.rank, self.size = folder, rank, size
        self.machines = job.machines_of(size)
        self.made = Counter[Hashable]()

    def open_group(self, *_: Any) -> None:
        pass

    close_group = progress = open_group

    def issue(self, channel: object, call: Any, start: Any = None, finish: Any = None) -> Any:
        return SimpleNamespace(wait=SimpleNamespace(call=call), finish=finish, done=True)

    def wait(self, pending: Any) -> None:
        if pending.finish:
            pending.finish()


class FakeGroup(WatchedGroup):
    def carry_out(self, exchange: Exchange, call: Callable[[], Work]) -> Work:
        peers: Any = self._rank.peers
        tensors = [*exchange.sent, *exchange.received]
        is_real = not any(is_fake(x) or is_large(x.shape, x.dtype) for x in tensors)
        finish = None
        if exchange.kind in ("send", "recv", "broadcast"):
            finish = self._post(peers, exchange)
        elif is_real and exchange.sent and exchange.received:
            self._imitate(exchange)
        return Work(self._rank, [peers.issue(None, None, None, finish)], list(exchange.received))

    def _imitate(self, exchange: Exchange) -> None:
        own = torch.cat([x.detach().reshape(-1) for x in exchange.sent])
        size, counts = len(exchange.members), [x.numel() for x in exchange.received]
        if exchange.reduction == "sum" and own.dtype != torch.bool:
            own *= size
        if own.numel():
            start = self._position * sum(counts) if exchange.kind.endswith("scatter") else 0
            values = own[torch.arange(start, start + sum(counts)) % len(own)]
            fill(exchange.received, values.split(counts))

    def _post(self, peers: _Peers, exchange: Exchange) -> Callable[[], None] | None:
        kind, other = exchange.kind, exchange.peer
        sends = kind == "send" or (kind == "broadcast" and other == peers.rank)
        ends = (peers.rank, other) if sends else (other, peers.rank)
        channel = exchange.members, other if kind == "broadcast" else ends, exchange.tag
        peers.made[channel, sends] += 1
        file = (
            peers.folder / f"message-{crc32(repr(channel).encode())}-{peers.made[channel, sends]}"
        )
        tensors = exchange.sent or exchange.received
        travels = not any(x.is_floating_point() or is_large(x.shape, x.dtype) for x in tensors)
        if travels or kind != "broadcast":
            (peers.folder / f"{job.WANTED}{other}").touch()
        if travels and sends:
            job.save(file, [x.tolist() for x in tensors])
        return partial(_receive, file, exchange) if travels and not sends else None


def _receive(file: Path, exchange: Exchange) -> None:
    ended = file.with_name(f"result-{exchange.peer}")
    while not (ended.exists() or file.exists()):
        if not file.parent.exists():
            os._exit(1)
        time.sleep(0.02)
    if file.exists():
        pairs = zip(job.load(file), exchange.received, strict=True)
        fill(exchange.received, [torch.tensor(values, dtype=x.dtype) for values, x in pairs])


if __name__ == "__main__":
    _folder, _rank = Path(sys.argv[1]), int(sys.argv[2])
    _peers = _Peers(_folder, _rank, int(os.environ["WORLD_SIZE"]))
    run_script(_folder, _peers, FakeGroup, FakeKernel(), lambda: None)
