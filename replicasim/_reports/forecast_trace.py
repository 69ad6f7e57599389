"""A predicted timeline in Chrome's trace event format, which Perfetto opens.

Each role is a process, with a track for its compute and one for each grouping's collectives.
"""

from collections.abc import Iterator

from replicasim._cost.prices import message_bytes
from replicasim._cost.simulation import RoleTime
from replicasim._cost.timeline.devices import Doing, Span
from replicasim._reports.forecast import Forecast
from replicasim._reports.schedule import Json
from replicasim._reports.trace import clipped, json_lines, microseconds
from replicasim._support.words import counted, replica_list, role_name

# A loop's repeats are written out until the trace has this many slices, and so are the kernels.
TRACE_SPANS = 150_000


class ForecastTrace:
    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._tariff = forecast, forecast.outcome.tariff
        self._catalogue = self._tariff.catalogue
        spans = [span for role in forecast.outcome.roles for span in role.spans]
        segments = self._catalogue.segments.entries
        kernels = sum(len(segments[s.number]) for s in spans if s.doing is Doing.COMPUTE)
        self._shows_kernels = kernels <= TRACE_SPANS
        self._has_repeats = any(span.doing is Doing.REPEAT for span in spans)

    @property
    def shortfall(self) -> str | None:
        """What the trace leaves out, if anything."""
        joined = [
            *["the kernels between two collectives"] * (not self._shows_kernels),
            *["the later trips of long loops"] * self._has_repeats,
        ]
        return (
            f"To keep it small, one slice stands for {', and for '.join(joined)}."
            if joined
            else None
        )

    def text(self) -> Iterator[str]:
        roles = self._forecast.outcome.roles
        events = (event for number in range(len(roles)) for event in self._events(number))
        return json_lines(events, self.shortfall)

    def _events(self, number: int) -> Iterator[Json]:
        roles, streams = self._forecast.outcome.roles, self._catalogue.streams
        role: RoleTime = roles[number]
        name = role_name(number, role.members) if roles[1:] else replica_list(role.members)
        pid = number + 1
        # Viewers want thread ids that differ between processes.
        first = pid * (len(streams.entries) + 1)
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": clipped(name)}}
        tracks = {first: "compute"} | {
            first + 1 + streams.number(g): self._forecast.name_of(g) for g in role.communication
        }
        for tid, track in tracks.items():
            yield {
                "ph": "M",
                "name": "thread_name",
                "pid": pid,
                "tid": tid,
                "args": {"name": track},
            }
        for span in role.spans:
            tid = first
            if span.doing is Doing.CALL and (
                g := self._catalogue.calls.entries[span.number].grouping
            ):
                tid += 1 + streams.number(g)
            for label, start, end, arguments in self._slices(span):
                ts, until = microseconds(round(start * 1e9)), microseconds(round(end * 1e9))
                yield {
                    "ph": "X",
                    "name": clipped(label),
                    "cat": span.doing.value,
                    "ts": ts,
                    "dur": until - ts,
                    "pid": pid,
                    "tid": tid,
                    "args": arguments,
                }

    def _slices(self, span: Span) -> Iterator[tuple[str, float, float, Json]]:
        doing, start, end, number = span
        if doing is not Doing.COMPUTE or not self._shows_kernels:
            label, arguments = describe(self._forecast, span)
            yield label, start, end, arguments
            return
        # Collectives that run beside a segment slow all its kernels alike.
        stretch = (end - start) / self._tariff.segments[number][0]
        for each in self._catalogue.segments.entries[number]:
            if seconds := self._tariff.kernels[each] * stretch:
                kernel = self._catalogue.kernels.entries[each]
                charge = self._catalogue.charges.entries[kernel.charge]
                work = {"flops": round(charge.work.flops), "memory_bytes": round(charge.nbytes)}
                until = min(start + seconds, end)
                yield kernel.label, start, until, {"source": str(kernel.source), **work}
                start = until


def describe(forecast: Forecast, span: Span) -> tuple[str, Json]:
    """A span's name, and what else there is to say of it."""
    doing, tariff = span.doing, forecast.outcome.tariff
    catalogue = tariff.catalogue
    if doing in (Doing.CALL, Doing.EXPOSED):
        call = catalogue.calls.entries[span.number]
        assert call.grouping
        label = call.op.label if doing is Doing.CALL else f"wait for {call.op.label}"
        grouping = forecast.name_of(call.grouping)
        return label, {
            "source": str(call.source),
            "grouping": grouping,
            "bytes": message_bytes(call),
        }
    if doing is Doing.COMPUTE:
        segment = catalogue.segments.entries[span.number]
        longest = catalogue.kernels.entries[max(segment, key=tariff.kernels.__getitem__)]
        others = f" and {counted(len(segment) - 1, 'other op')}" if segment[1:] else ""
        return longest.label + others, {"source": str(longest.source)}
    if doing is Doing.BRANCH:
        return "conditional", {"source": str(catalogue.branches[span.number][0])}
    if doing is Doing.REPEAT:
        return f"{counted(span.number, 'more repeat')} of the same", {}
    return "bubble", {}
