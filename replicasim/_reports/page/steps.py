"""Both schedules in a compact form: what repeats is stored once, and named by its number."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from replicasim._cost.timeline.script import Table
from replicasim._passes.lower import lower
from replicasim._passes.pipeline import Compiled
from replicasim._program.program import Program, Step
from replicasim._reports.explain import explain
from replicasim._reports.schedule import Json, describe_steps
from replicasim._support.source import Source


def packed_schedules(compiled: Compiled) -> Json:
    """Each schedule as three blocks of step numbers. A step that is in both has one number."""
    packer = _Packer()
    before = packer.blocks(lower(compiled.unmerged), {})
    after = packer.blocks(compiled.program, explain(compiled.program))
    return {
        "before": before,
        "after": after,
        "steps": packer.steps,
        "reasons": packer.reasons,
        "traits": [dict(traits) for traits in packer.traits.entries],
        "tensors": packer.tensors.entries,
        "texts": packer.texts.entries,
    }


class _Packer:
    def __init__(self) -> None:
        self.texts, self.tensors, self.traits = Table[Any](), Table[Any](), Table[Any]()
        # Traits, source, bytes, inputs and outputs; then, for an MPI step, calls and members.
        self.steps: list[list[Any]] = []
        self.reasons: dict[int, int] = {}
        self._numbers = Table[Any]()
        self._seen: Counter[Hashable] = Counter()

    def blocks(self, program: Program, reasons: dict[Step, str]) -> list[list[int]]:
        self._seen.clear()
        return [
            [self._number(entry) for entry in describe_steps(block, reasons)]
            for block in (program.push, program.run, program.fetch)
        ]

    def _number(self, entry: Json) -> int:
        nesting = {key: entry[key] for key in ("depth", "times", "branch")}
        members = [self._number(member | nesting) for member in entry.get("members", ())]
        traits = nesting | {
            key: entry.get(key) for key in ("op", "reduction", "reordered", "count")
        }
        traits["grouping"] = entry["grouping"] and self.texts.number(entry["grouping"]["text"])
        step = (
            self.traits.number(tuple(traits.items())),
            self.texts.number(str(Source(entry["file"], entry["line"]))),
            entry["bytes"],
            tuple(map(self._tensor, entry["inputs"])),
            tuple(map(self._tensor, entry["outputs"])),
        )
        # Calls of one graph make identical steps. The nth in one schedule is the nth in the other.
        self._seen[step] += 1
        number = self._numbers.number((step, self._seen[step]))
        if number == len(self.steps):
            calls = entry.get("mpi_calls", 0)
            self.steps.append([*step, calls, members] if calls or members else [*step])
        if "not_merged" in entry:
            self.reasons[number] = self.texts.number(entry["not_merged"])
        return number

    def _tensor(self, tensor: Json) -> int:
        spec = self.texts.number(f"{tensor['dtype']}{tensor['shape']}")
        return self.tensors.number((tensor["name"], spec))
