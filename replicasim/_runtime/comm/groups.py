"""A replica's sub-communicators, and the collective MPI calls made on them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from mpi4py import MPI

from replicasim._ir.op import bind_copy
from replicasim._ir.replica import NativeReduction, pieces
from replicasim._runtime.execute.executor import CollectiveCall
from replicasim._runtime.execute.replica import GroupKey, Members, members_of
from replicasim._support.arrays import Array, Call, same_memory

_OPS = {
    "sum": MPI.SUM,
    "product": MPI.PROD,
    "min": MPI.MIN,
    "max": MPI.MAX,
    "and": MPI.BAND,
    "or": MPI.BOR,
}


class MpiGroup:
    """Binds calls to a communicator, in pieces of at most `limit` bytes."""

    def __init__(self, comm: MPI.Intracomm, members: Members, limit: int) -> None:
        self.comm, self._members, self._limit = comm, members, limit
        self._spare: dict[int, Array] = {}

    def all_reduce(self, out: Array, x: Array, reduction: NativeReduction) -> list[Call]:
        in_place = same_memory(out, x)
        return [
            self._joint(
                self.comm.Allreduce, MPI.IN_PLACE if in_place else x[p], out[p], _OPS[reduction]
            )
            for p in pieces(out.size, out.itemsize, self._limit)
        ]

    def reduce_scatter(self, out: Array, rows: Array, reduction: NativeReduction) -> list[Call]:
        def bind(sent: Array, received: Array) -> Call:
            return self._joint(self.comm.Reduce_scatter_block, sent, received, _OPS[reduction])

        return list(self._in_pieces(bind, rows, out))

    def all_gather(self, rows: Array, x: Array) -> list[Call]:
        return list(self._in_pieces(partial(self._moving, self.comm.Allgather), x, rows))

    def all_to_all(self, received: Array, rows: Array) -> list[Call]:
        return list(self._in_pieces(partial(self._moving, self.comm.Alltoall), rows, received))

    def _joint(self, method: Callable[..., object], *arguments: object) -> Call:
        return CollectiveCall(partial(method, *arguments), self._members)

    def _moving(self, method: Callable[..., object], sent: Array, received: Array) -> Call:
        # As bytes, since MPI has no float8, and float16 only as an option.
        return self._joint(method, sent.view(np.uint8), received.view(np.uint8))

    def _in_pieces(
        self, bind: Callable[[Array, Array], Call], sent: Array, received: Array
    ) -> Iterator[Call]:
        """A call for each run of columns. MPI needs it contiguous, so part of a row is copied."""
        for piece in pieces(sent.shape[-1], len(self._members) * sent.itemsize, self._limit):
            source, target = sent[..., piece], received[..., piece]
            send, receive = self._contiguous(source, 0), self._contiguous(target, 1)
            if send is not source:
                yield bind_copy(send, source)
            yield bind(send, receive)
            if receive is not target:
                yield bind_copy(target, receive)

    def _contiguous(self, part: Array, slot: int) -> Array:
        if part.flags.c_contiguous:
            return part
        if slot not in self._spare or self._spare[slot].size < part.nbytes:
            self._spare[slot] = np.empty(part.nbytes, np.uint8)
        return np.ndarray(part.shape, part.dtype, self._spare[slot])


def open_groups(
    world: MPI.Intracomm, replicas: int, keys: Sequence[GroupKey], limit: int
) -> dict[GroupKey, MpiGroup]:
    """Split a communicator for each key. The first `replicas` ranks call this together."""
    if not keys:
        return {}
    # Unlike Split, Create_group leaves the ranks that hold no replica undisturbed.
    everyone = world.Get_group()
    first_ranks = everyone.Incl(range(replicas))
    comm = world.Create_group(first_ranks)
    groups: dict[GroupKey, MpiGroup] = {}
    try:
        for key in keys:
            members = members_of(key, world.rank)
            groups[key] = MpiGroup(
                MPI.Intracomm(comm.Split(members[0], world.rank)), members, limit
            )
    except MPI.Exception:
        close_groups(groups)
        raise
    finally:
        comm.Free()
        first_ranks.Free()
        everyone.Free()
    return groups


def close_groups(groups: dict[GroupKey, MpiGroup]) -> None:
    for group in groups.values():
        group.comm.Free()
