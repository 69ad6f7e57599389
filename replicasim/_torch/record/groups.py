"""A process group that tells the watch of each call. The dispatcher never sees them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from replicasim._torch import private
from replicasim._torch.backend import ProcessGroup, Tensors
from replicasim._torch.buffers import reduction_name
from replicasim._torch.rank import Rank, Work
from replicasim._torch.record.events import Exchange
from replicasim._torch.record.watch import Watch


class WatchedGroup(ProcessGroup):
    """The group's other methods come down to these."""

    def __init__(self, watch: Watch, rank: Rank, name: str, members: Sequence[int]) -> None:
        super().__init__(rank, name, members)
        self._watch = watch

    def carry_out(self, exchange: Exchange, call: Callable[[], Work]) -> Work:
        return call()

    def barrier(self, opts: Any = None) -> Work:
        return self._told("barrier", partial(super().barrier, opts), [], [])

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        call = partial(super().broadcast, tensors, opts)
        return self._told("broadcast", call, tensors, tensors, peer=opts.rootRank)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        call = partial(super().allreduce, tensors, opts)
        return self._told("all_reduce", call, tensors, tensors, reduction_name(opts))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call, root = partial(super().reduce, tensors, opts), opts.rootRank
        received = tensors if root == self._position else []
        return self._told("reduce", call, tensors, received, reduction_name(opts), root)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        call = partial(super().allgather, outputs, inputs, opts)
        return self._told("all_gather", call, inputs, outputs[0])

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        call = partial(super().reduce_scatter, outputs, inputs, opts)
        return self._told("reduce_scatter", call, inputs[0], outputs, reduction_name(opts))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        call, root = partial(super().gather, outputs, inputs, opts), opts.rootRank
        received = outputs[0] if root == self._position else []
        return self._told("gather", call, inputs, received, peer=root)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        call, root = partial(super().scatter, outputs, inputs, opts), opts.rootRank
        sent = inputs[0] if root == self._position else []
        return self._told("scatter", call, sent, outputs, peer=root)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        call = partial(super().alltoall, outputs, inputs, opts)
        return self._told("all_to_all", call, inputs, outputs)

    def all_to_all_single(
        self, output: Any, tensor: Any, out_rows: list[int], in_rows: list[int], *_: Any
    ) -> Work:
        call = partial(super().all_to_all_single, output, tensor, out_rows, in_rows)
        return self._told("all_to_all", call, [tensor], [output])

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        call = partial(super().send, tensors, peer, tag)
        return self._told("send", call, tensors, [], peer=peer, tag=tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        call = partial(super().recv, tensors, peer, tag)
        return self._told("recv", call, [], tensors, peer=peer, tag=tag)

    def _told(
        self,
        kind: str,
        call: "partial[Work]",
        sent: Tensors,
        received: Tensors,
        reduction: str | None = None,
        peer: int | None = None,
        tag: int = 0,
    ) -> Work:
        watch, members = self._watch, self._members
        # The backend has the words for a rank that does not exist.
        if not watch.listens or not 0 <= (peer or 0) < len(members):
            return call()
        operands = ([private.plain(x) for x in tensors] for tensors in (sent, received))
        other = None if peer is None else members[peer]
        sent, received = operands
        exchange = Exchange(
            kind, members, watch.lines.here(), sent, received, reduction, other, tag
        )
        watch.issued(exchange)
        with watch.muted():
            work = self.carry_out(exchange, call)
            watch.listener.started(exchange, call)
        return _WatchedWork(self._rank, watch, exchange, work)


class _WatchedWork(Work):
    def __init__(self, rank: Rank, watch: Watch, exchange: Exchange, work: Work) -> None:
        super().__init__(rank, work._pending, work._results)
        self._watch = watch
        # A coalesced call is the first one's work, with the calls of the others added to it.
        for pending in self._pending:
            vars(pending)["exchange"] = exchange

    def wait(self, timeout: object = None) -> bool:
        while self._pending:
            with self._watch.muted():
                self._rank.wait(pending := self._pending.pop(0))
            self._watch.arrived(vars(pending).pop("exchange"))
        return True

    def is_completed(self) -> bool:
        with self._watch.muted():
            is_done = super().is_completed()
        return is_done and self.wait()
