"""Decide the branches that are fixed for each replica, and give each role only its own steps."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from replicasim._analysis.fixed_values import Sides, decided_branches
from replicasim._analysis.matching import Matching
from replicasim._passes.prune import prune
from replicasim._program.program import Block, Branch, Program, Role, Step, walk
from replicasim._program.storage import Buffer, Lifetime
from replicasim._support.ranks import sets_by
from replicasim._support.source import Source
from replicasim.ops._transfers.utility import Init


class _Decided(Branch):
    sides: Sides


def assign_roles(program: Program) -> Program:
    """Raises `ProgramError` if the roles' calls do not match."""
    if not (decided := decided_branches(program)):
        return program

    def marked(step: Step) -> Step:
        if (sides := decided.get(step)) is None:
            return step
        return replace(step, op=_Decided(sides), inputs=step.inputs if None in sides else ())

    # Pruning first keeps the conditions of all the other stages out of each role.
    program = prune(program.with_steps(marked))
    roles = _roles(program)
    push, run, fetch = (
        _split(block, roles) for block in (program.push, program.run, program.fetch)
    )
    parts = [
        replace(program, push=tuple(push[role]), run=tuple(run[role]), fetch=tuple(fetch[role]))
        for role in roles
    ]
    if len(roles) == 1:
        return parts[0]
    parts = [prune(part.with_blocks(_without_self_copies)) for part in parts]
    roles = [
        replace(role, variables=held, effects=frozenset(s.op.effect for s in walk(part.steps)))
        for role, part, held in zip(roles, parts, _held(program, roles, parts), strict=True)
    ]
    return with_shared_calls_marked(program.with_roles(roles, parts))


def with_shared_calls_marked(program: Program) -> Program:
    """Check that the roles' calls match, and mark those that no pass may move or merge."""
    shared = Matching(program).shared
    return program.with_steps(lambda step: replace(step, shared=True) if step in shared else step)


def _roles(program: Program) -> list[Role]:
    """The sets of replicas that take the same sides, in order of their first members."""
    paths = [0] * program.replicas
    numbers: dict[Hashable, int] = {}
    sources: dict[int, Source] = {}

    def visit(block: Block, replicas: Sequence[int]) -> None:
        for step in block if replicas else ():
            if not isinstance(step.op, _Decided):
                for nested in step.blocks:
                    visit(nested, replicas)
                continue
            sides = step.op.sides
            for r in replicas:
                paths[r] = numbers.setdefault((paths[r], sides[r]), len(numbers) + 1)
                if sides[r] or r not in sources:
                    sources[r] = step.source
            for nested, other_side in zip(step.blocks, (False, True), strict=True):
                visit(nested, [r for r in replicas if sides[r] is not other_side])

    visit(program.steps, range(program.replicas))
    return [Role(tuple(own), sources[own[0]]) for own in sets_by(dict(enumerate(paths)))]


def _split(block: Block, roles: Sequence[Role]) -> defaultdict[Role, list[Step]]:
    """What each role runs of a block. No two roles have a `Step` in common."""
    steps: defaultdict[Role, list[Step]] = defaultdict(list)
    for step in block if roles else ():
        op, undecided = step.op, roles
        if isinstance(op, _Decided):
            takers: defaultdict[bool | None, list[Role]] = defaultdict(list)
            for role in roles:
                takers[op.sides[role.members[0]]].append(role)
            for nested, side in zip(step.blocks, (True, False), strict=True):
                for role, own in _split(nested, takers[side]).items():
                    steps[role] += own
            op, undecided = Branch(), takers[None]
        inner = [_split(nested, undecided) for nested in step.blocks]
        for role in undecided:
            if inner:
                blocks = tuple(tuple(nested[role]) for nested in inner)
                steps[role].append(replace(step, op=op, blocks=blocks))
            elif _passes_by(step, role):
                steps[role].append(Step(Init(step.outputs[0].spec), (), step.outputs, step.source))
            else:
                steps[role].append(replace(step) if len(roles) > 1 else step)
    return steps


def _passes_by(step: Step, role: Role) -> bool:
    """Whether it is a transfer that names no member of the role, which then only gets zeros."""
    if not step.grouping or (rounds := step.op.rounds) is None:
        return False
    named = {position for pairs in rounds for pair in pairs for position in pair}
    return named.isdisjoint(map(step.grouping.position_of, role.members))


def _without_self_copies(block: Block) -> Iterator[Step]:
    """Drop each write of a variable's own value, such as one that an else branch handed back."""
    writes: defaultdict[Buffer, int] = defaultdict(int)
    # For a buffer after so many writes, the one that it is a copy of, after so many.
    originals: dict[tuple[Buffer, int], tuple[Buffer, int]] = {}
    for step in block:
        if step.is_copy:
            source, target = step.inputs[0].buffer, step.outputs[0].buffer
            original = originals.get(now := (source, writes[source]), now)
            if original == (target, writes[target]):
                continue
            originals[target, writes[target] + 1] = original
        for inner in walk([step]) if step.blocks else [step]:
            for view in inner.outputs:
                writes[view.buffer] += 1
        yield step


def _held(
    program: Program, roles: Sequence[Role], parts: Sequence[Program]
) -> list[tuple[int, ...]]:
    """For each role, the positions of the variables that it uses, or keeps a shard of."""
    slots = program.variables
    # A remote buffer has a variable in each entry, and a step uses one entry or any of them.
    positions: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position, slot in enumerate(slots):
        positions[slot.view].append(position)
        positions[slot.view.buffer].append(position)
    role_of = {replica: number for number, role in enumerate(roles) for replica in role.members}
    held: list[set[int]] = [set() for _ in roles]
    for own, part in zip(held, parts, strict=True):
        views = (view for step in walk(part.steps) for view in step.inputs + step.outputs)
        places = {
            view if view.buffer.lifetime is Lifetime.REMOTE and view in positions else view.buffer
            for view in views
        }
        own.update(position for place in places for position in positions.get(place, ()))
    pending = [(n, position) for n, own in enumerate(held) for position in own]
    for number, position in pending:
        if slots[position].reorder:
            unseen = set(roles[number].members)
            while unseen:
                holders = slots[position].holders(unseen.pop())
                unseen.difference_update(holders)
                for other in {role_of[replica] for replica in holders}:
                    if position not in held[other]:
                        held[other].add(position)
                        pending.append((other, position))
    return [tuple(sorted(own)) for own in held]
