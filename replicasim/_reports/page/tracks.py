"""A predicted timeline, as the data that the page draws."""

from collections.abc import Iterator, Sequence

from replicasim._cost.timeline.devices import Doing, Span
from replicasim._cost.timeline.script import Table
from replicasim._reports.forecast import Forecast
from replicasim._reports.forecast_trace import describe
from replicasim._reports.schedule import Json
from replicasim._support.words import byte_size, counted, replica_list

# A loop's repeats are played until there are this many spans, and short ones are joined down to it.
PAGE_SPANS = 40_000
# Times are whole numbers of this many parts of the step.
_TICKS = 10**8
_BUSY = (Doing.COMPUTE, Doing.BRANCH, Doing.CALL)


def timeline(forecast: Forecast) -> Json:
    """For each role, a track for compute and one for each grouping.

    A track has five numbers for each span: its start and length, the parts of that for which it
    was busy and for which it waited on a collective, and its place in `notes`.
    """
    outcome, notes = forecast.outcome, Table[tuple[str, ...]]()
    calls = outcome.tariff.catalogue.calls.entries
    scale = _TICKS / (outcome.step_seconds or 1)
    total = sum(len(role.spans) for role in outcome.roles)
    tracks = sum(1 + len(role.communication) for role in outcome.roles)
    shortest = 0 if total <= PAGE_SPANS else outcome.step_seconds * tracks / PAGE_SPANS
    known: dict[tuple[Doing, int], int] = {}

    def note(run: Sequence[Span]) -> int:
        if run[1:]:
            return notes.number((counted(len(run), "short span"),))
        if (key := (run[0].doing, run[0].number)) not in known:
            name, facts = describe(forecast, run[0])
            shown = (byte_size(v) if fact == "bytes" else v for fact, v in facts.items())
            known[key] = notes.number((name, *shown))
        return known[key]

    def packed(spans: Sequence[Span]) -> list[int]:
        numbers = []
        for run in _runs(spans, shortest):
            busy = sum(span.end - span.start for span in run if span.doing in _BUSY)
            exposed = sum(span.end - span.start for span in run if span.doing is Doing.EXPOSED)
            times = run[0].start, run[-1].end - run[0].start, busy, exposed
            numbers += [*(round(time * scale) for time in times), note(run)]
        return numbers

    roles = []
    for role in outcome.roles:
        streams: dict[object, list[Span]] = {None: []} | {g: [] for g in role.communication}
        for span in role.spans:
            grouping = calls[span.number].grouping if span.doing is Doing.CALL else None
            streams.setdefault(grouping, []).append(span)
        repeats = (span for span in role.spans if span.doing is Doing.REPEAT)
        roles.append(
            {
                "replicas": replica_list(role.members),
                "compute": packed(streams[None]),
                "streams": [[forecast.name_of(g), packed(streams[g])] for g in role.communication],
                "repeats": [[round(s.start * scale), round(s.end * scale)] for s in repeats],
            }
        )
    return {
        "seconds": outcome.step_seconds,
        "ticks": _TICKS,
        "roles": roles,
        "busiest": outcome.roles.index(outcome.busiest),
        "notes": notes.entries,
    }


def _runs(spans: Sequence[Span], shortest: float) -> Iterator[list[Span]]:
    """Neighbours that together last no longer than `shortest`."""
    run: list[Span] = []
    for span in spans:
        if run and span.end - run[0].start > shortest:
            yield run
            run = []
        run.append(span)
    if run:
        yield run
