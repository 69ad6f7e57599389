"""Taking a call on a flat buffer apart, into a call for each tensor that was packed into it.

One of FSDP's or DDP's buffers may hold tensors that tensor parallelism splits beside others that it
replicates. Whole, the buffer would differ between those ranks, and so would all that is in it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise

from replicasim._torch.record.ops import Pointwise
from replicasim._torch.record.trace import Call, Event, Ref, Trace

_SPLIT = ("all_reduce", "broadcast", "reduce_scatter", "all_gather")


def unpack(traces: Sequence[Trace]) -> None:
    calls = (e.what for trace in traces for e in trace.events if isinstance(e.what, Call))
    if len({call.members for call in calls}) < 2:
        return
    # The members of a call must cut it alike, so each first says where it would.
    agreed: dict[Hashable, set[int]] = {}
    for trace in traces:
        list(_Unpacker(agreed, is_final=False).events(trace))
    for trace in traces:
        trace.events = list(_Unpacker(agreed, is_final=True).events(trace))


class _Unpacker:
    def __init__(self, agreed: dict[Hashable, set[int]], is_final: bool) -> None:
        self._agreed, self._is_final = agreed, is_final
        # For each storage, the parts that were written since all of it was.
        self._parts: defaultdict[int, set[Ref]] = defaultdict(set)

    def events(self, trace: Trace) -> Iterator[Event]:
        for whole in trace.events:
            for event in self._split(whole):
                for ref in event.writes:
                    if ref.elements * ref.itemsize < trace.sizes[ref.storage]:
                        self._parts[ref.storage].add(ref)
                    else:
                        self._parts.pop(ref.storage, None)
                yield event

    def _split(self, event: Event) -> list[Event]:
        if isinstance(event.what, Call):
            return self._of_call(event, event.what)
        if not isinstance(event.what, Pointwise) or len(event.writes) != 1:
            return [event]
        (out,), large = event.writes, [ref for ref in event.reads if ref.elements > 1]
        alike = all(ref.window.is_dense and ref.elements == out.elements for ref in [out, *large])
        if not (alike and large and (parts := self._inside(large[0]))):
            return [event]
        rows = max(1 if part.is_gapless else part.window.shape[0] for part in parts)
        width, cuts = out.elements // rows, self._cuts(large[0], rows)
        return [
            event._replace(
                reads=tuple(
                    r.columns(rows, width, a, b - a) if r in large else r for r in event.reads
                ),
                writes=(out.columns(rows, width, a, b - a),),
            )
            for a, b in pairwise(sorted(cuts))
            if cuts
        ] or [event]

    def _of_call(self, event: Event, call: Call) -> list[Event]:
        refs, size = event.reads + event.writes, len(call.members)
        rows_in, rows_out = (
            size if call.kind == k else 1 for k in ("reduce_scatter", "all_gather")
        )
        is_flat = len(event.writes) == 1 and len(refs) <= 2 and all(r.window.is_dense for r in refs)
        if call.kind not in _SPLIT or not is_flat:
            self._agreed[call.key] = set()
            return [event]
        width = event.writes[0].elements // rows_out
        if self._is_final:
            cuts = self._agreed[call.key]
        else:
            cuts = self._cuts(refs[0], rows_in)
            self._agreed[call.key] = self._agreed.get(call.key, cuts) & cuts
        if len(cuts) < 3 or max(cuts) != width:
            return [event]
        return [
            Event(
                call._replace(key=(call.key, a)),
                tuple(ref.columns(rows_in, width, a, b - a) for ref in event.reads),
                (event.writes[0].columns(rows_out, width, a, b - a),),
                event.source,
            )
            for a, b in pairwise(sorted(cuts))
        ]

    def _inside(self, ref: Ref) -> list[Ref]:
        parts = (part for part in self._parts.get(ref.storage, ()) if part.dtype is ref.dtype)
        inside = (p for p in parts if ref.window.offset <= p.window.offset and p.end <= ref.end)
        return [part for part in inside if part.elements < ref.elements]

    def _cuts(self, ref: Ref, rows: int) -> set[int]:
        """The columns at which parts start and end, if it has so many rows. Any would be right."""
        width, rest = divmod(ref.elements, rows)
        cuts = {0, width}
        for part in self._inside(ref):
            start = part.window.offset - ref.window.offset
            is_block = part.window.shape[:1] == (rows,) and part.window.strides[0] == width
            if (part.is_gapless if rows == 1 else is_block) and start < width:
                cuts |= {start, min(width, start + part.elements // rows)}
        return set() if rest or len(cuts) < 3 else cuts
