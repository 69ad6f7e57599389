"""A program as lines of text, for telling whether two processes built the same one."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import zip_longest
from typing import NamedTuple

from replicasim._program.digests import ADDRESS, Digests
from replicasim._program.program import Block, Program, Step
from replicasim._program.storage import Buffer, View


class Line(NamedTuple):
    # Where the user wrote it, which may differ between equal programs.
    where: str
    text: str
    # What the text leaves out: which storage is used, and exact values.
    tensors: str = ""
    exact: str = ""
    # A fuller text, if there is one. It is not compared, since equal values may print differently.
    shown: str = ""

    @property
    def compared(self) -> tuple[str, str, str]:
        return self.text, self.tensors, self.exact


class Outline(NamedTuple):
    structure: list[Line]
    # The values of constants, and of the data that kernels refer to. Variables' are left out.
    data: list[Line]


def outline(program: Program) -> Outline:
    numbers: dict[Buffer, int] = {}
    digests = Digests()
    data: list[Line] = []

    def identity(view: View, where: str) -> str:
        buffer = view.buffer
        if buffer in numbers:
            return f"{numbers[buffer]} {view.window} {view.spec}"
        numbers[buffer] = len(numbers)
        if buffer.data is not None:
            data.append(Line(where, "a constant", exact=digests.of(buffer.data)))
        return f"{identity(view, where)} in {buffer.lifetime.name} {buffer.spec}"

    def steps(block: Block) -> Iterator[Line]:
        for step in block:
            for member in step.merged or (step,):
                where = f"{member.source}: "
                others = len(step.merged) - 1 if step.op.over else 0
                merged = f", merged with {others} more" if others > 0 else ""
                operands = " ".join(identity(v, where) for v in member.inputs + member.outputs)
                exact, shown = digests.of(member.op), _text(member) + merged
                yield Line(where, member.op.label + merged, operands, exact, shown)
                while digests.captured:
                    what, value = digests.captured.pop()
                    data.append(Line(where, what, exact=digests.of(value)))
            for nested in step.blocks:
                yield from steps(nested)
        yield Line("", "the end of a block")

    options = program.options
    lines = [Line("", f"{program.replicas} replicas, {program.host_transfers} host transfers")]
    for stream in program.inputs + program.outputs:
        promise = f", equal within {stream.equal_within}" if stream.equal_within else ""
        lines.append(Line("", f"stream '{stream.name}': {stream.spec}{promise}"))
    # Variables are numbered before any step, which ties each step to the ones that it uses.
    for slot in program.variables:
        read = ", read from all replicas" if slot.all_replicas else ""
        text = f"variable '{slot.name}': {slot.spec} over {slot.grouping}{read}"
        lines.append(Line("", text, identity(slot.view, ""), digests.of(slot.reorder)))
    lines.append(Line("", f"verify={options.verify}, reproducible={options.reproducible}"))
    for block in (program.push, program.run, program.fetch):
        lines += steps(block)
    # It comes last, since any difference in the steps may also change this choice.
    lines.append(Line("", f"native_kernels={program.native}"))
    return Outline(lines, data)


def _text(step: Step) -> str:
    attributes = (f"{f.name}={getattr(step.op, f.name)}" for f in fields(step.op))  # type: ignore[arg-type]
    operands = [*(str(view.spec) for view in step.inputs), *attributes]
    return ADDRESS.sub("", f"{step.op.label}({', '.join(operands)})")


def digest(lines: Sequence[Line]) -> bytes:
    return hashlib.sha256(repr([line.compared for line in lines]).encode()).digest()


def first_difference(a: Sequence[Line], b: Sequence[Line]) -> tuple[str, str]:
    pairs = zip_longest(a, b, fillvalue=Line("", "nothing"))
    x, y = next((x, y) for x, y in pairs if x.compared != y.compared)
    ours, theirs = (line.where + (line.shown or line.text) for line in (x, y))
    if (x.shown or x.text) == (y.shown or y.text):
        theirs += ", on other tensors" if x.tensors != y.tensors else ", with other code or values"
    return ours, theirs
