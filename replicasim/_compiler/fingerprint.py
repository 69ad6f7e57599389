"""A program's structure as text, for telling whether two processes built the same one."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import zip_longest

from replicasim._compiler.program import Block, Program, Step
from replicasim._compiler.storage import Buffer, View

# What is compared, and what is said of it. Values of constants and variables are left out: those
# of rank 0 count.
Line = tuple[str, str]

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def outline(program: Program) -> list[Line]:
    numbers: dict[Buffer, int] = {}

    def identity(view: View) -> str:
        return f"{numbers.setdefault(view.buffer, len(numbers))} {view.window}"

    def steps(block: Block) -> Iterator[Line]:
        for step in block:
            for member in step.merged or (step,):
                operands = " ".join(map(identity, member.inputs + member.outputs))
                text = _text(member) + (
                    f", merged with {len(step.merged) - 1} more" if step.merged else ""
                )
                yield f"{text} {operands}", f"{member.source}: {text}"
            for nested in step.blocks:
                yield from steps(nested)
        yield "the end of a block", "the end of a block"

    facts = [f"{program.replicas} replicas, {program.host_transfers} host transfers"]
    facts += [f"stream '{slot.name}': {slot.spec}" for slot in program.inputs + program.outputs]
    facts += [
        f"variable '{slot.name}': {slot.spec} over {slot.grouping}"
        + (", read from all replicas" if slot.all_replicas else "")
        for slot in program.variables
    ]
    facts.append(f"verify={program.options.verify}, reproducible={program.options.reproducible}")
    blocks = (program.push, program.run, program.fetch)
    return [(fact, fact) for fact in facts] + [line for block in blocks for line in steps(block)]


def _text(step: Step) -> str:
    attributes = (f"{f.name}={getattr(step.op, f.name)}" for f in fields(step.op))  # type: ignore[arg-type]
    operands = [*(str(view.spec) for view in step.inputs), *attributes]
    return _ADDRESS.sub("", f"{step.op.label}({', '.join(operands)})")


def digest(lines: Sequence[Line]) -> bytes:
    return hashlib.sha256("\n".join(compared for compared, _ in lines).encode()).digest()


def first_difference(a: Sequence[Line], b: Sequence[Line]) -> tuple[str, str]:
    ours, theirs = next(
        (x, y) for x, y in zip_longest(a, b, fillvalue=("", "nothing")) if x[0] != y[0]
    )
    return ours[1], theirs[1] + (", on other tensors" if ours[1] == theirs[1] else "")
