"""Why collectives did not merge."""

from collections.abc import Callable, Hashable

from replicasim._analysis.dependencies import dependencies
from replicasim._passes.merge import merge_class, whole_bytes
from replicasim._program.options import Options
from replicasim._program.program import Block, Program, Step, walk
from replicasim._support.traversal import nearest_first
from replicasim._support.words import byte_size


def explain(program: Program) -> dict[Step, str]:
    """For each collective call but the first, why it is apart from the nearest earlier one.

    That is the nearest one that matches it, if any does.
    """
    reasons: dict[Step, str] = {}
    blocks = (program.push, program.run, program.fetch)
    # The members of a fused step share its number.
    numbers = {
        each: number
        for block in blocks
        for number, step in enumerate(walk(block))
        for each in (step, *step.merged)
    }

    def place(step: Step) -> str:
        # A line alone would not do: one line in a Python loop makes many steps.
        return f"at {step.source} (step {numbers[step]})"

    def visit(block: Block, latest: list[Step], options: Options) -> None:
        before = dependencies(block)
        positions: dict[Step, int] = {}
        by_traits: dict[Hashable, Step] = {}
        for position, step in enumerate(block):
            for nested in step.blocks:
                visit(nested, latest, options)
            if not step.grouping:
                continue
            traits = tuple(_traits(step).values())
            if other := by_traits.get(traits, latest[-1] if latest else None):
                reason = _mismatch(step, other, options)
                if not reason and other not in positions:
                    reason = "they are not in the same loop body or branch"
                reason = reason or _obstacle(
                    block, before, positions[other], position, options, place
                )
                reasons[step] = (
                    f"not merged with the {_traits(other)['kind']} {place(other)}: {reason}"
                )
            positions[step], by_traits[traits] = position, step
            latest.append(step)

    for part in program.by_role():
        for block in (part.push, part.run, part.fetch):
            visit(block, [], part.options)
    return reasons


def _members(step: Step) -> tuple[Step, ...]:
    return step.merged or (step,)


def _traits(step: Step) -> dict[str, str]:
    op = step.op
    assert op.traffic
    return {
        "kind": op.traffic.kind,
        "dtype": step.inputs[0].spec.dtype.name,
        "grouping": str(op.over),
        "reduction": op.reduces_by or "none",
    }


def _mismatch(step: Step, other: Step, options: Options) -> str | None:
    own, others = _traits(step), _traits(other)
    for trait, value in own.items():
        if value != others[trait]:
            return f"their {trait}s differ ({value} here, {others[trait]} there)"
    if not options.merge:
        return "merging is off"
    if own["kind"] not in options.merge_kinds:
        return f"{own['kind']} is not among the merge kinds"
    if step.shared or other.shared:
        return "a call that another role shares is never merged"
    if any(merge_class(_members(call)[0], options) is None for call in (step, other)):
        return "merge_only leaves one of them out"
    if _members(step)[0].op.merge_key != _members(other)[0].op.merge_key:
        return "they send between different members"
    return None


def _obstacle(
    block: Block,
    before: list[list[int]],
    earlier: int,
    later: int,
    options: Options,
    place: Callable[[Step], str],
) -> str:
    """Why two matching calls of one block are apart."""
    for position in nearest_first([later], lambda at: sorted(p for p in before[at] if p > earlier)):
        if earlier in before[position]:
            step = block[position]
            through = f", through {step.op.label} {place(step)}" if position != later else ""
            if step.shared:
                return f"{step.op.label} {place(step)}, which another role shares, is between them"
            return f"it depends on that one{through}"

    size = sum(map(whole_bytes, (*_members(block[earlier]), _members(block[later])[0])))
    if size > options.merge_limit:
        limit = byte_size(options.merge_limit)
        return f"together they are {byte_size(size)}, over the merge limit of {limit}"
    could_meet = options._contiguates or later == earlier + 1
    if could_meet and block[earlier].bucket != block[later].bucket:
        allowed = byte_size(options.merge_memory or 0)
        return f"merging more would raise peak memory by over {allowed} (merge_memory)"
    if options._contiguates:
        return "it had to wait for a collective that runs between them"
    between = block[earlier + 1]
    between = between if between.grouping else _members(between)[0]
    setting = "the schedule is serial" if options.schedule == "serial" else "contiguate is off"
    return f"{between.op.label} {place(between)} is written between them, and {setting}"
