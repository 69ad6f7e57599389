"""What ranks tell each other of the calls that their scripts make, and the faults that it shows."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from replicasim._support.ranks import listed
from replicasim._support.source import Source
from replicasim._support.words import counted, replica_list


class Call(NamedTuple):
    """One rank's side of a collective, or of a send and its receive."""

    kind: str
    # The ranks that take part, in their order in the group.
    members: tuple[int, ...]
    source: Source
    # Its operands in words, such as "of float32[4, 2]".
    detail: str = ""
    # What must be equal on all members.
    agreed: Hashable = None
    nbytes: int = 0
    # For an all-to-all, the elements that it sends to each member, and expects from each.
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    # Anything else that the other members are to know.
    payload: Any = None

    def __str__(self) -> str:
        return f"{self.source}: {self.kind} {self.detail}".rstrip()


class Wait(NamedTuple):
    """A call that cannot end until all its members have made `number` calls on `channel`."""

    call: Call
    channel: Hashable
    number: int


class Standstill(NamedTuple):
    """A rank that makes no more calls until one of its waits ends. With none, it has exited."""

    # How many calls it has made on each channel.
    made: Mapping[Hashable, int]
    waits: tuple[Wait, ...]
    latest: Call | None


def mismatch(calls: Mapping[int, Call]) -> str | None:
    """What is wrong, if these calls of all members, in their order, do not fit together."""
    if len({call.agreed for call in calls.values()}) > 1:
        lines = {rank: str(call) for rank, call in calls.items()}
        return listed("the ranks make calls that do not match.", lines)
    splits = {rank: call.splits for rank, call in calls.items() if call.splits}
    for i, (sender, (sent, _)) in enumerate(splits.items()):
        for count, (receiver, (_, expected)) in zip(sent, splits.items(), strict=True):
            if count != expected[i]:
                return listed(
                    f"rank {sender} sends {counted(count, 'element')} to rank {receiver}, "
                    f"which expects {expected[i]}.",
                    {rank: str(call) for rank, call in calls.items()},
                )
    return None


def deadlocked(standstills: Mapping[int, Standstill]) -> list[int]:
    """The waiting ranks that can never go on.

    A standstill may be out of date. That does no harm: of ranks that each wait for a call that
    another had yet to make, none can have been the first to go on.
    """
    stuck = dict(standstills)
    while free := [r for r, s in stuck.items() if not all(_absent(w, stuck) for w in s.waits)]:
        for rank in free:
            del stuck[rank]
    return sorted(rank for rank, standstill in stuck.items() if standstill.waits)


def deadlock_report(standstills: Mapping[int, Standstill]) -> str:
    lines = {}
    for rank, (_, waits, latest) in sorted(standstills.items()):
        if not waits:
            lines[rank] = "exited" + (f", after {latest}" if latest else " without making a call")
        elif rank in deadlocked(standstills):
            absent = replica_list(_absent(waits[0], standstills), "rank")
            lines[rank] = f"{waits[0].call}, waiting for {absent}"
    return listed("some ranks wait for a call that the others will never make.", lines)


def _absent(wait: Wait, standstills: Mapping[int, Standstill]) -> list[int]:
    return [
        rank
        for rank in wait.call.members
        if rank in standstills and standstills[rank].made.get(wait.channel, 0) < wait.number
    ]
