"""Where to put calls that the script starts at one point and waits for at another.

A program's calls block. Made where they were started, the sends of two pipeline stages would wait
for each other. So the ranks are played together, and each call goes where its last rank starts it.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence

from replicasim._support.ranks import joined
from replicasim._torch.record.job import NotRecorded
from replicasim._torch.record.ops import TorchOp
from replicasim._torch.record.trace import Call, Event, Trace, Wait


def place_calls(traces: Sequence[Trace]) -> None:
    """Put each trace's events in an order that cannot deadlock, without the waits."""
    if not any(linked(trace) for trace in traces):
        for trace in traces:
            trace.events = [event for event in trace.events if not isinstance(event.what, Wait)]
        return
    left = {trace.rank: trace.events[::-1] for trace in traces}
    placed: dict[int, list[Event]] = {rank: [] for rank in left}
    started: defaultdict[Hashable, list[tuple[int, Event]]] = defaultdict(list)
    waiting: defaultdict[Hashable, list[int]] = defaultdict(list)
    # Flops are the clock, so that a call lands about where it would in time.
    ready = [(0.0, rank) for rank in sorted(left)]
    while ready:
        now, rank = heapq.heappop(ready)
        if not left[rank]:
            continue
        what = (event := left[rank].pop()).what
        if isinstance(what, Wait):
            if what.key in started:
                waiting[what.key].append(rank)
                continue
        elif isinstance(what, Call):
            started[what.key].append((rank, event))
            parties = 2 if what.is_transfer else len(left.keys() & what.members)
            if len(started[what.key]) == parties:
                for member, call in started.pop(what.key):
                    placed[member].append(call)
                for member in waiting.pop(what.key, ()):
                    heapq.heappush(ready, (now, member))
        else:
            placed[rank].append(event)
            now += what.logical.flops if isinstance(what, TorchOp) else 0
        heapq.heappush(ready, (now, rank))
    for (rank, event), *_ in started.values():
        raise NotRecorded(
            f"{event.source}: this call of rank {rank} is not answered within the same step. "
            "Mark where steps end with replicasim.torch.end_step()."
        )
    for trace in traces:
        trace.events = placed[trace.rank]


def linked(trace: Trace) -> set[int]:
    """The ranks that it sends to or receives from."""
    calls = (event.what for event in trace.events if isinstance(event.what, Call))
    return {call.peer for call in calls if call.is_transfer and call.peer is not None}


def pipelines(traces: Sequence[Trace]) -> dict[int, tuple[int, ...]]:
    """For each rank, those that transfers join it with, itself included."""
    links = ({trace.rank, *others} for trace in traces if (others := linked(trace)))
    chains = map(tuple, joined([[trace.rank] for trace in traces], links))
    return {rank: chain for chain in chains for rank in chain}
