"""Where the time of all runs went, as text."""

import os
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from replicasim._ir.op import Activity
from replicasim._program.program import joined_groups
from replicasim._reports.recording import Place, Totals
from replicasim._reports.tables import table
from replicasim._support.arrays import Array
from replicasim._support.source import Source
from replicasim._support.words import counted, printable, replica_list

_ROWS, _FUSED_ROWS = 15, 5
_TIMES = ("total", *(kind.name.lower() for kind in Activity))


def profile_lines(totals: Totals) -> Iterator[str]:
    replicas = len(totals.nanoseconds)
    mean = ", as the mean of the replicas" if replicas > 1 else ""
    yield f"Profile of {counted(totals.runs, 'run')} on {counted(replicas, 'replica')}{mean}:"
    files = {place.source.file for place in totals.places}
    files.update(source.file for place in totals.places for _, source in place.members)
    unambiguous = len(set(map(os.path.basename, files))) == len(files)

    def line_of(source: Source) -> str:
        return str(source) if unambiguous else f"{source.file}:{source.line}"

    yield from ("", *_breakdown(totals, "op", lambda place: place.op))
    yield from ("", *_breakdown(totals, "source line", lambda place: line_of(place.source)))
    yield from _fused(totals, line_of)
    if totals.roles:
        yield from ("", *_by_role(totals))
    if replicas > 1:
        yield from ("", *_slowest(totals, line_of))


def _breakdown(totals: Totals, title: str, name_of: Callable[[Place], str]) -> list[str]:
    # For each name: its calls, then its time of each kind.
    sums: dict[str, Array] = {}
    rows = np.column_stack([totals.calls, totals.nanoseconds.sum(0)]) / len(totals.nanoseconds)
    for place, row in zip(totals.places, rows, strict=True):
        if row[0]:
            sums[name_of(place)] = sums.get(name_of(place), 0) + row
    ranked = sorted(sums.items(), key=lambda item: -item[1][1:].sum())
    if rest := ranked[_ROWS:]:
        ranked[_ROWS:] = [(f"({len(rest):,} more)", np.sum([row for _, row in rest], 0))]
    whole = rows[:, 1:].sum() or 1
    cells = [(title, "calls", "share", *_TIMES)]
    for name, row in [*ranked, ("all", rows.sum(0))]:
        calls, share = f"{row[0]:,.2f}".rstrip("0").rstrip("."), f"{row[1:].sum() / whole:.1%}"
        cells.append((name, calls, share, *map(_duration, (row[1:].sum(), *row[1:]))))
    return table(cells, "<" + ">" * (len(cells[0]) - 1))


def _fused(totals: Totals, line_of: Callable[[Source], str]) -> Iterator[str]:
    """The tables count a fused step at its first member's line. This shows the other members."""
    spent = totals.nanoseconds.sum(2).mean(0)
    fused = [(own, p) for p, own in zip(totals.places, spent, strict=True) if p.members and own]
    if not fused:
        return
    fused.sort(key=lambda pair: -pair[0])
    rows = [("share", "total", "members of the fused steps that took longest")]
    for own, place in fused[:_FUSED_ROWS]:
        lines: dict[Source, Counter[str]] = {}
        for op, source in place.members:
            lines.setdefault(source, Counter())[op] += 1
        times = [f"{own / spent.sum():.1%}", _duration(own)]
        for source, counts in lines.items():
            names = ", ".join(op if n == 1 else f"{op} x {n}" for op, n in counts.items())
            rows.append((times[0], times[1], f"{line_of(source)}: {names}"))
            times = ["", ""]
    yield from ("", *map(str.rstrip, table(rows, ">><")))


def _by_role(totals: Totals) -> list[str]:
    rows = [("role, as the mean of its replicas", *_TIMES)]
    for name, members in totals.roles.items():
        times = totals.nanoseconds[list(members)].sum(1).mean(0)
        rows.append((name, *map(_duration, (times.sum(), *times))))
    return table(rows, "<" + ">" * len(_TIMES))


def _slowest(totals: Totals, line_of: Callable[[Source], str]) -> Iterator[str]:
    """Find the slowest replica by its work. Total times are equal, since the others wait."""
    communication = totals.nanoseconds[..., Activity.COMMUNICATION].sum(1)
    work = totals.nanoseconds[..., [Activity.COMPUTE, Activity.REORDER]].sum(2)
    if not work.any():
        return
    slowest = int(work.sum(1).argmax())
    others = np.delete(work, slowest, 0).mean(0)
    yield (
        f"Slowest: replica {slowest}, with {_duration(work[slowest].sum())} of compute and "
        f"reorder against a mean of {_duration(others.sum())} on the others."
    )
    excess = work[slowest] - others
    if excess.max() > 0:
        place = list(totals.places)[excess.argmax()]
        where = printable(f"{place.op} ({line_of(place.source)})")
        yield f"  It loses most, {_duration(excess.max())}, in {where}."

    groups = joined_groups(totals.groupings) if totals.groupings else [[slowest]]
    partners = next(group for group in groups if slowest in group)
    waits = communication - communication[slowest]
    if waiting := [replica for replica in partners if waits[replica] > 0]:
        yield (
            f"  Waiting for it: {replica_list(waiting)}, with up to "
            f"{_duration(waits[waiting].max())} more in communication."
        )
    else:
        yield "  No replica that shares a collective with it spends longer in communication."


def _duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:,.2f} {unit}"
    return f"{nanoseconds / 1e3:.1f} us" if nanoseconds else "-"
