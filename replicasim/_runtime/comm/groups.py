"""A replica's sub-communicators, and the collective MPI calls made on them."""

from collections.abc import Sequence
from functools import partial

from mpi4py import MPI

from replicasim._ir.replica import Mpi
from replicasim._runtime.execute.executor import CollectiveCall
from replicasim._runtime.execute.replica import GroupKey, Members, members_of
from replicasim._support.arrays import Call


class MpiGroup:
    def __init__(self, comm: MPI.Intracomm, members: Members) -> None:
        self.comm, self._members = comm, members

    def bind(self, function: str, *arguments: object) -> Call:
        given = (getattr(MPI, a.name) if isinstance(a, Mpi) else a for a in arguments)
        return CollectiveCall(partial(getattr(self.comm, function), *given), self._members)


def open_group(world: MPI.Intracomm, members: Members) -> MpiGroup:
    """A communicator of these ranks, in this order. Only they call this, together."""
    everyone = world.Get_group()
    chosen = everyone.Incl(members)
    try:
        return MpiGroup(world.Create_group(chosen), members)
    finally:
        chosen.Free()
        everyone.Free()


def open_groups(
    world: MPI.Intracomm, replicas: int, keys: Sequence[GroupKey]
) -> dict[GroupKey, MpiGroup]:
    """Split a communicator for each key. The first `replicas` ranks call this together."""
    if not keys:
        return {}
    # Unlike Split, Create_group leaves the ranks that hold no replica undisturbed.
    comm = open_group(world, tuple(range(replicas))).comm
    groups: dict[GroupKey, MpiGroup] = {}
    try:
        for key in keys:
            members = members_of(key, world.rank)
            groups[key] = MpiGroup(MPI.Intracomm(comm.Split(members[0], world.rank)), members)
    except MPI.Exception:
        close_groups(groups)
        raise
    finally:
        comm.Free()
    return groups


def close_groups(groups: dict[GroupKey, MpiGroup]) -> None:
    for group in groups.values():
        group.comm.Free()
