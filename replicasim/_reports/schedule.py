"""A program's steps and their totals, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from replicasim._ir.grouping import Grouping
from replicasim._passes.lower import lower
from replicasim._program.program import Block, Branch, RoleSteps, Step
from replicasim._program.storage import View
from replicasim._reports.explain import explain

if TYPE_CHECKING:
    from replicasim._passes.pipeline import Compiled

Json = dict[str, Any]


class Totals(NamedTuple):
    """For one run on one replica. A branch counts as the costlier of its two sides.

    With roles, each figure is the largest of any role.
    """

    steps: int = 0
    mpi_calls: int = 0
    mpi_bytes: int = 0


def totals(block: Block) -> Totals:
    if block and isinstance(block[0].op, RoleSteps):
        roles = [totals(step.blocks[0]) for step in block]
        return Totals(*map(max, zip(*roles, strict=True)))
    steps = calls = nbytes = 0
    for step in block:
        own = step.mpi_calls
        nested = [totals(inner) for inner in step.blocks] or [Totals()]
        times = 1 if step.op.repeats is None else step.op.repeats
        steps += 1 + times * max(inner.steps for inner in nested)
        calls += len(own) + times * max(inner.mpi_calls for inner in nested)
        nbytes += sum(call.nbytes for call in own) + times * max(
            inner.mpi_bytes for inner in nested
        )
    return Totals(steps, calls, nbytes)


def schedule(compiled: Compiled, explained: bool = False) -> Json:
    """The JSON of `replicasim schedule`."""
    program = compiled.executable
    reasons = explain(program) if explained else {}
    stages = lower(compiled.unmerged), compiled.program, program
    before, after, fused = (totals(stage.run) for stage in stages)

    def numbered(block: Block) -> list[Json]:
        steps = describe_steps(block, reasons)
        return [step | {"index": index} for index, step in enumerate(steps)]

    return {
        "replicas": program.replicas,
        "mpi_calls": after.mpi_calls,
        "mpi_bytes": after.mpi_bytes,
        "before_merging": before._asdict(),
        "after_merging": after._asdict(),
        "after_fusing": fused._asdict(),
        "native_kernels": program.native,
        "steps": numbered(program.run),
        "push_steps": numbered(program.push),
        "fetch_steps": numbered(program.fetch),
        "roles": [
            {
                "replicas": list(part.members),
                "variables": [slot.name for slot in part.variables],
                **totals(part.run)._asdict(),
            }
            for part in program.by_role()
            if part.role
        ],
    }


def describe_steps(
    block: Block,
    reasons: dict[Step, str],
    depth: int = 0,
    times: int = 1,
    branch: str | None = None,
) -> Iterator[Json]:
    """An entry for each step. Those in a loop or branch follow it, one level deeper."""
    for step in block:
        entry = _describe(step) | {"depth": depth, "times": times, "branch": branch}
        calls = step.mpi_calls
        entry |= {"mpi_calls": len(calls), "mpi_bytes": sum(call.nbytes for call in calls)}
        entry["members"] = [_describe(member) for member in step.merged]
        entry["parts"] = [part.op.label for part in step.parts or ()]
        if step in reasons:
            entry["not_merged"] = reasons[step]
        repeats = step.op.repeats
        yield entry if repeats is None else entry | {"count": repeats}
        inside = times if repeats is None else times * repeats
        sides = ("then", "else") if isinstance(step.op, Branch) else (None,)
        for side, inner in zip(sides, step.blocks, strict=False):
            yield from describe_steps(inner, reasons, depth + 1, inside, side)


def _describe(step: Step) -> Json:
    op = step.op
    return {
        "op": op.label,
        "inputs": [_tensor(view) for view in step.inputs],
        "outputs": [_tensor(view) for view in step.outputs],
        "bytes": max(sum(view.spec.nbytes for view in side) for side in (step.inputs, step.outputs))
        if op.traffic or not step.outputs
        else sum(view.spec.nbytes for view in step.outputs),
        "grouping": describe_grouping(op.over) if op.over else None,
        "reduction": op.reduces_by,
        "pairs": None if op.rounds is None else [[*pair] for pairs in op.rounds for pair in pairs],
        "reordered": getattr(op, "reorder", None) is not None,
        "file": step.source.file,
        "line": step.source.line,
    }


def _tensor(view: View) -> Json:
    return {"name": view.name, "shape": list(view.spec.shape), "dtype": view.spec.dtype.name}


def describe_grouping(grouping: Grouping) -> Json:
    described = {"stride": grouping.stride, "size": grouping.size, "text": str(grouping)}
    return described | ({"assignment": list(grouping.table)} if grouping.table else {})
