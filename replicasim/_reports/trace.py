"""A recording in Chrome's trace event format, which Perfetto opens."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from replicasim._ir.op import Activity
from replicasim._reports.recording import Recording, Run, SessionRecord
from replicasim._reports.schedule import Json
from replicasim._support.words import counted, number_list

_BLOCKS = {"run": "run", "push": "write weights", "fetch": "read weights"}
_KINDS = [kind.name.lower() for kind in Activity]
# Every slice repeats its step's text, so a bound on the file needs a bound on that.
_LONGEST_TEXT = 300


def shortfall(recording: Recording) -> str | None:
    """What the trace leaves out, if anything."""
    if recording.events_kept == recording.events_seen:
        return None
    return (
        f"It holds the first and the latest {recording.events_kept:,} of "
        f"{recording.events_seen:,} events: the limit is {recording.limit:,} in all, and "
        f"{recording.limit // 4:,} for one run."
    )


def trace_text(recording: Recording) -> Iterator[str]:
    return json_lines(_events(recording), shortfall(recording))


def json_lines(events: Iterable[Json], note: str | None) -> Iterator[str]:
    """A trace file, in pieces, with a line for each event. `note` says what it leaves out."""
    yield f'{{"otherData":{json.dumps({"left_out": note} if note else {})},"traceEvents":['
    encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    for index, event in enumerate(events):
        yield (",\n" if index else "\n") + encode(event)
    yield "\n]}\n"


def _events(recording: Recording) -> Iterator[Json]:
    runs = [*recording.first, *recording.latest]
    origin = min(
        timing.start - offset
        for run in runs
        for timing, offset in zip(run.timings, run.clock_offsets, strict=True)
    )
    tracks: dict[tuple[SessionRecord, int], _Track] = {}
    previous: dict[SessionRecord, dict[str, int]] = {}
    for run in runs:
        session = run.session
        if session not in previous:
            previous[session] = {}
            name = f"session {session.number} ({counted(len(run.timings), 'replica')})"
            yield {"ph": "M", "name": "process_name", "pid": session.number, "args": {"name": name}}
        skipped = run.number - previous[session].get(run.block, 0) - 1
        previous[session][run.block] = run.number
        for replica in range(len(run.timings)):
            if (session, replica) not in tracks:
                tracks[session, replica] = _Track(session, replica, origin)
                yield tracks[session, replica].title()
            yield from tracks[session, replica].events(run, skipped)


class _Track:
    """One replica of one session."""

    def __init__(self, session: SessionRecord, replica: int, origin: int) -> None:
        self._session, self._replica, self._origin = session, replica, origin
        # Viewers want thread ids that differ between processes, and show them beside the names.
        self._ids = {"pid": session.number, "tid": session.number * 100_000 + replica}
        self._described = cache(self._describe)

    def title(self) -> Json:
        role = self._session.roles.get(self._replica)
        name = {"name": f"replica {self._replica}" + ("" if role is None else f" (role {role})")}
        return {"ph": "M", "name": "thread_name", **self._ids, "args": name}

    def events(self, run: Run, skipped: int) -> Iterator[Json]:
        timing, zero = run.timings[self._replica], self._origin + run.clock_offsets[self._replica]
        start, end = microseconds(timing.start - zero), microseconds(timing.end - zero)
        if skipped:
            note = f"{counted(skipped, 'run')} left out"
            yield {"ph": "i", "name": note, "cat": "left out", "ts": start, "s": "t", **self._ids}
        name = f"{_BLOCKS[run.block]} {run.number}"
        if timing.failure:
            failure = {"failure": clipped(timing.failure)}
            yield self._slice(f"{name} (failed)", "run", start, end) | {"args": failure}
        else:
            yield self._slice(name, "run", start, end)

        marks = [(*part, microseconds(time - zero)) for *part, time in timing.marks.tolist()]
        if timing.dropped and marks:
            # When the last of the first marks ended is not known, so the gap begins with it.
            gap = len(marks) // 2 - 1
            since, until = marks[gap][-1], marks[gap + 1][-1]
            yield from self._steps(marks[:gap], since)
            note = f"{counted(timing.dropped + 1, 'event')} left out"
            yield self._slice(note, "left out", since, until)
            marks = marks[gap + 1 :]
        yield from self._steps(marks, end)

    def _steps(self, marks: Sequence[tuple[Any, ...]], end: float) -> list[Json]:
        """A slice for each step, and one for each part if it has several. Outer ones come first."""
        slices: list[Json] = []
        # The open slices, outermost first, each with its step.
        stack: list[tuple[int, Json]] = []
        for index, (step, kind, begins, time) in enumerate(marks):
            following = marks[index + 1] if index + 1 < len(marks) else (step, kind, True, end)
            if begins or not stack:
                depth = self._session.steps[step]["depth"]
                for _, ended in stack[depth:]:
                    ended["dur"] = time - ended["ts"]
                del stack[depth:]
                # After a gap, the loops and branches around the step have yet to be opened.
                for opened in self._nesting(step, len(stack)):
                    name, category, arguments = self._described(opened)
                    slices.append(self._slice(name, category, time, end) | {"args": arguments})
                    stack.append((opened, slices[-1]))
            if not (begins and following[2]):
                slices.append(self._slice(_KINDS[kind], "part", time, following[3]))
        return slices

    def _nesting(self, step: int, outermost: int) -> list[int]:
        """The loops and branches around a step, from depth `outermost` inwards, then the step."""
        steps, found = self._session.steps, [step]
        while steps[found[-1]]["depth"] > outermost:
            step -= 1
            if steps[step]["depth"] < steps[found[-1]]["depth"]:
                found.append(step)
        return found[::-1]

    def _slice(self, name: str, category: str, start: float, end: float) -> Json:
        times = {"ts": start, "dur": end - start}
        return {"ph": "X", "name": name, "cat": category, **times, **self._ids}

    def _describe(self, position: int) -> tuple[str, str, Json]:
        step, grouping = self._session.steps[position], self._session.groupings[position]
        arguments: Json = {"source": f"{os.path.basename(step['file'])}:{step['line']}"}
        arguments |= {key: step[key] for key in ("count", "branch", "reduction") if step.get(key)}
        arguments |= step.get("own", {})
        if grouping and step["grouping"]:
            # `replica_index` has a grouping but no input.
            members = [(m["inputs"] or m["outputs"])[0]["name"] for m in step["members"] or [step]]
            arguments |= {
                "grouping": step["grouping"]["text"],
                "replicas": number_list(grouping.groups[grouping.group_of(self._replica)]),
                "bytes": step["bytes"],
                "mpi_calls": step["mpi_calls"],
                "mpi_bytes": step["mpi_bytes"],
                "member_count": len(members),
                "members": ", ".join(members),
            }
        elif step["outputs"]:
            arguments["outputs"] = ", ".join(tensor["name"] for tensor in step["outputs"])
            if step["members"]:
                arguments["member_count"] = len(step["members"])
                arguments["members"] = ", ".join(member["op"] for member in step["members"])
        shown = {key: clipped(v) if isinstance(v, str) else v for key, v in arguments.items()}
        return clipped(step["op"]), "collective" if step["grouping"] else "step", shown


def microseconds(nanoseconds: int) -> float:
    """In eighths, which floats add exactly: rounding could push a slice out of its parent."""
    return nanoseconds // 125 / 8


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."
