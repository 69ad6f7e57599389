"""The findings of `check` that hold for a recorded step, in PyTorch's terms."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from replicasim._analysis.equality import Equality
from replicasim._analysis.findings.finding import Finding, finding, is_silenced
from replicasim._analysis.updates import Updates
from replicasim._passes.pipeline import Compiled
from replicasim._program.program import Program, walk
from replicasim._program.storage import Buffer
from replicasim._reports.check import findings_of
from replicasim._support.source import Source
from replicasim._support.words import first_few
from replicasim._torch.record.ops import TorchOp
from replicasim._torch.record.replication import Replication
from replicasim._torch.record.trace import Trace

# The other findings need to know how ops treat axes, or what Python does with a sum.
_REMEDIES = {
    "diverging-variable": (
        "Reduce its gradient before the update, with DDP or torch.distributed.all_reduce. If it "
        "is meant to differ, say so with replicasim.torch.declare_split."
    ),
    "local-statistic": "Reduce it over those ranks first, before any square root.",
    "reduced-twice": "Remove one of the two reductions, or divide by the number of ranks.",
    "python-decision": "If it decides an update or a collective, all-reduce the value first.",
}
_FOR_POPXL = re.compile(
    r"ops\.collectives|replicated_|h2d_stream|replica_grouping|Fix that first|^All-reduce what"
    r"|^Roles come (?!.*, and )"
)
_WORDS = {
    r"stream '(input|random state) \d+'": r"the \1",
    r"\bvariable '": "parameter '",
    r"\breplica(?=s? [\d(]|s?[.,]|'s)": "rank",
    "Roles come by": "Ranks come by",
}
_MOST_NAMED = 8


def recorded_findings(
    compiled: Compiled, traces: Sequence[Trace], replication: Replication
) -> list[Finding]:
    found = [item for item in findings_of(compiled) if item.code in _REMEDIES]
    if any(item.code == "reduced-twice" for item in found):
        # A sum that is only printed may be divided in Python.
        feeding = Updates(Equality(compiled.program).ssa).feeding
        lines = {value.step.source for value in feeding if value.step and value.step.grouping}
        found = [f for f in found if f.code != "reduced-twice" or (f.file, f.line) in lines]
    worded = map(_Wording(compiled.program, traces, replication).of, found)
    return [item for item in _one_for_each_line(list(worded)) if not is_silenced(item)]


class _Wording:
    def __init__(self, program: Program, traces: Sequence[Trace], replication: Replication) -> None:
        self._replication, steps = replication, list(walk(program.run))
        self._bypasses = {v.name: v.bypass for trace in traces for v in trace.variables if v.bypass}
        # What a number from Python reaches may have stayed equal by chance alone.
        reached: set[Buffer] = set()
        for step in steps:
            takes_item = isinstance(step.op, TorchOp) and step.op.takes_item
            if takes_item or any(view.buffer in reached for view in step.inputs):
                reached.update(view.buffer for view in step.outputs)
        self._by_chance = {slot.name for slot in program.variables if slot.view.buffer in reached}
        sums = (step for step in steps if step.op.reduces_by and step.grouping)
        self._reductions = list(dict.fromkeys(str(step.source) for step in sums))
        writes = {view.buffer: step.source for step in steps for view in step.outputs}
        self._updates = {
            (slot.name, slot.source): writes[slot.view.buffer]
            for slot in program.variables
            if slot.view.buffer in writes
        }

    def of(self, item: Finding) -> Finding:
        name, code, remedy = item.tensor, item.code, _REMEDIES[item.code]
        lines = [line for line in item.message.split("\n") if not _FOR_POPXL.search(line)]
        # Between roles, a difference is first seen at the variable itself.
        source = self._updates.get((name, own := Source(item.file, item.line)), own)
        if code != "diverging-variable":
            pass
        elif name in self._bypasses:
            lines[1:] = ["This forward pass bypasses the DDP wrapper, so DDP reduces nothing."]
            source, remedy = self._bypasses[name], "Call the wrapper, not the module inside it."
        elif self._replication.stayed_equal(name) and name not in self._by_chance:
            code = "possibly-diverging-variable"
            lines.append("It did stay equal in the recorded steps.")
        elif self._reductions:
            lines.append(f"The step's reductions are at {first_few(self._reductions, 4)}.")
        text = "\n".join(lines)
        for pattern, replacement in _WORDS.items():
            text = re.sub(pattern, replacement, text)
        return finding(code, name, source, text, remedy)


def _one_for_each_line(found: list[Finding]) -> Iterator[Finding]:
    """An optimiser updates all its parameters at one line, and one cause may reach them all."""
    order: dict[tuple[str, str, int], int] = {}

    def place(item: Finding) -> tuple[bool, int]:
        return not item.is_fault, order.setdefault((item.code, item.file, item.line), len(order))

    for _, (first, *others) in groupby(sorted(found, key=place), place):
        if names := [f"'{item.tensor}'" for item in others if "variable" in item.code]:
            *lines, remedy = first.message.split("\n")
            likewise = f"So may {first_few(names, _MOST_NAMED)}."
            first = replace(first, message="\n".join([lines[0], likewise, *lines[1:], remedy]))
        yield first
