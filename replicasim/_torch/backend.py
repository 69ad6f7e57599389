"""The process group that stands in for NCCL's and Gloo's. Each method makes one MPI call."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from replicasim._ir.replica import Mpi
from replicasim._runtime.comm.calls import Call
from replicasim._support.source import own_line
from replicasim._support.words import replica_list
from replicasim._torch import private
from replicasim._torch.buffers import Buffer, Reducer
from replicasim._torch.rank import Rank, Work

Tensors = Sequence[Tensor]


class ProcessGroup(private.ProcessGroup):
    """PyTorch fixes the names and arguments. It passes most tensors in a list of one."""

    def __init__(self, rank: Rank, name: str, members: Sequence[int]) -> None:
        self._rank, self._members = rank, tuple(members or range(rank.peers.size))
        self._position = self._members.index(rank.peers.rank)
        super().__init__(self._position, len(self._members), name)
        self._channel = name, self._members
        kind, among = "new_group" if members else "init_process_group", self._among
        call = Call(kind, self._members, own_line(), among, kind)
        self._mpi = rank.peers.open_group(self._channel, call)

    @property
    def _among(self) -> str:
        whole = len(self._members) == self._rank.peers.size
        return "" if whole else f"among {replica_list(self._members, 'rank')}"

    def shutdown(self) -> None:
        self._rank.peers.close_group(self._mpi)

    def barrier(self, opts: Any = None) -> Work:
        return self._issue("barrier", None, ["Ibarrier"], None, [])

    def monitored_barrier(self, *_: Any, **__: Any) -> None:
        self.barrier().wait()

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        data, root = Buffer(tensors), opts.rootRank
        how = f"from rank {self._members[root]}"
        return self._issue(
            "broadcast", data, ["Ibcast", data.bytes, root], data.store, tensors, how
        )

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        reducer = self._reducer(opts, tensors)
        data = Buffer(tensors, reducer.dtype)
        mpi = ["Iallreduce", Mpi.IN_PLACE, reducer.encode(data), reducer.native]
        finish = partial(reducer.decode, data)
        return self._issue("all_reduce", data, mpi, finish, tensors, f"by {reducer.name}")

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        reducer, root = self._reducer(opts, tensors), opts.rootRank
        here = root == self._position
        data = Buffer(tensors if here else [t.clone() for t in tensors], reducer.dtype)
        values = reducer.encode(data)
        mpi = ["Ireduce", *((Mpi.IN_PLACE, values) if here else (values, None))]
        finish = partial(reducer.decode, data) if here else None
        how = f"by {reducer.name} to rank {self._members[root]}"
        return self._issue("reduce", data, [*mpi, reducer.native, root], finish, tensors, how)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        whole, part = Buffer(outputs[0]), Buffer(inputs)
        counts = self._counts("all_gather", whole, part)
        # The input is copied because it may be a part of the output, which MPI forbids.
        mpi = ["Iallgatherv", part.bytes.copy(), whole.in_parts(counts)]
        # Parts may differ in size, and then only the outputs can be compared.
        shown = part if len(set(counts)) == 1 else whole
        return self._issue("all_gather", shown, mpi, whole.store, outputs[0])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.allgather([[output]], [tensor])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, *_: Any) -> Work:
        return Work.of_all(map(self.all_gather_single, outputs, inputs))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        reducer, sent = self._reducer(opts, outputs), inputs[0]
        if reducer.changes_input or _overlap(outputs[0], sent[0]):
            sent = [tensor.clone() for tensor in sent]
        whole, part = Buffer(sent, reducer.dtype), Buffer(outputs, reducer.dtype)
        counts = self._counts("reduce_scatter", whole, part)
        buffers = reducer.encode(whole), reducer.carrier(part)
        if reducer.in_bytes:
            counts = [count * part.flat.element_size() for count in counts]
        mpi = ["Ireduce_scatter", *buffers, counts, reducer.native]
        finish = partial(reducer.decode, part)
        return self._issue("reduce_scatter", whole, mpi, finish, outputs, f"by {reducer.name}")

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter([output], [[tensor]], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return Work.of_all(map(partial(self.reduce_scatter_single, opts=opts), outputs, inputs))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        part, root = Buffer(inputs), opts.rootRank
        whole = self._on_root("gather", root, outputs, part)
        mpi = ["Igather", part.bytes.copy(), whole.bytes if whole else None, root]
        finish, how = whole.store if whole else None, f"to rank {self._members[root]}"
        return self._issue("gather", part, mpi, finish, outputs[0] if whole else [], how)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        part, root = Buffer(outputs), opts.rootRank
        whole = self._on_root("scatter", root, inputs, part)
        mpi = ["Iscatter", whole.bytes.copy() if whole else None, part.bytes, root]
        how = f"from rank {self._members[root]}"
        return self._issue("scatter", part, mpi, part.store, outputs, how)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        received, sent = Buffer(outputs), Buffer(inputs)
        return self._exchange(received, received.counts, sent, sent.counts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_rows: list[int], in_rows: list[int], *_: Any
    ) -> Work:
        sent = Buffer([tensor.clone() if _overlap(output, tensor) else tensor])
        expected, counts = self._split(output, out_rows), self._split(tensor, in_rows)
        return self._exchange(Buffer([output]), expected, sent, counts)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._transfer("recv", tensors, peer, tag)

    def recv_anysource(self, *_: Any) -> Work:
        raise ValueError("replicasim, like NCCL, cannot receive from any rank. Give `src`.")

    def _issue(
        self,
        kind: str,
        data: Buffer | None,
        mpi: Sequence[Any],
        finish: Callable[[], object] | None,
        results: Tensors,
        how: str = "",
    ) -> Work:
        """Make a collective in which all members must agree on `kind`, `data`'s form and `how`."""
        detail = " ".join(filter(None, [f"of {data}" if data else "", how, self._among]))
        agreed, nbytes = (kind, how, data and data.form), data.nbytes if data else 0
        call = Call(kind, self._members, own_line(), detail, agreed, nbytes)
        return self._rank.issue(self._channel, call, self._mpi.bind(*mpi), finish, results)

    def _exchange(
        self, received: Buffer, expected: list[int], sent: Buffer, counts: list[int]
    ) -> Work:
        dtype, size = sent.flat.dtype, len(self._members)
        if received.flat.dtype != dtype or not len(expected) == len(counts) == size:
            raise ValueError(f"all_to_all among {size} ranks cannot turn {sent} into {received}.")
        detail, agreed = f"of {sent} {self._among}".rstrip(), ("all_to_all", str(dtype))
        splits = tuple(counts), tuple(expected)
        call = Call("all_to_all", self._members, own_line(), detail, agreed, sent.nbytes, splits)
        start = self._mpi.bind("Ialltoallv", sent.in_parts(counts), received.in_parts(expected))
        return self._rank.issue(self._channel, call, start, received.store, received.tensors)

    def _transfer(self, kind: str, tensors: Tensors, peer: int, tag: int) -> Work:
        if not 0 <= peer < len(self._members):
            raise ValueError(f"A group of {len(self._members)} ranks has no rank {peer}.")
        data, sends = Buffer(tensors), kind == "send"
        own, other = self._members[self._position], self._members[peer]
        ends = (own, other) if sends else (other, own)
        # A rank that sends to itself makes both calls, and neither may queue behind the other.
        channel: Hashable = self._channel, ends, tag, own == other and kind
        detail = f"of {data} {'to' if sends else 'from'} rank {other}"
        detail += f" with tag {tag}" if tag else ""
        agreed = str(data.flat.dtype), data.flat.numel()
        call = Call(kind, tuple(sorted({*ends})), own_line(), detail, agreed, data.nbytes)
        start = self._mpi.bind("Isend" if sends else "Irecv", data.bytes, peer, tag)
        return self._rank.issue(channel, call, start, None if sends else data.store, tensors)

    def _reducer(self, opts: Any, tensors: Tensors) -> Reducer:
        return Reducer(opts, tensors[0].dtype, len(self._members))

    def _counts(self, kind: str, whole: Buffer, part: Buffer) -> list[int]:
        """How many of the whole's elements belong to each member."""
        size, own = len(self._members), sum(part.counts)
        counts = whole.counts if len(whole.counts) > 1 else [own] * size
        fits = len(counts) == size and sum(counts) == sum(whole.counts)
        if not fits or counts[self._position] != own or whole.form[0] != part.form[0]:
            raise ValueError(f"In {kind}, {whole} does not divide into {size} parts like {part}.")
        return counts

    def _on_root(
        self, kind: str, root: int, lists: Sequence[Tensors], part: Buffer
    ) -> Buffer | None:
        if root != self._position:
            return None
        whole = Buffer(lists[0])
        if len(set(self._counts(kind, whole, part))) > 1:
            raise ValueError(f"The tensors of a {kind} must be equal in size, not {whole}.")
        return whole

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size = len(self._members)
        rows = list(rows) or [len(tensor) // size] * size
        if sum(rows) != len(tensor):
            raise ValueError(f"all_to_all cannot split {len(tensor)} rows into {rows}.")
        return [count * math.prod(tensor.shape[1:]) for count in rows]


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they may share memory, which MPI forbids for the two buffers of a call."""
    first, second = (private.plain(t).untyped_storage().data_ptr() for t in (a, b))
    return bool(first == second)
