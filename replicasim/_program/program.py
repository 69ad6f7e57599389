"""A compiled program: plain data that holds no weights and needs no MPI."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from replicasim._ir.cost import Cost
from replicasim._ir.grouping import Grouping
from replicasim._ir.messages import Message, MpiCall
from replicasim._ir.nesting import allow_depth
from replicasim._ir.op import Op
from replicasim._ir.spec import TensorSpec
from replicasim._ir.traffic import Pattern
from replicasim._program.options import Options
from replicasim._program.storage import Buffer, View
from replicasim._support.pickling import PickledAsCall
from replicasim._support.source import Source
from replicasim._support.words import role_name
from replicasim._tiles import Reorder

Block = tuple["Step", ...]


class Loop(Op):
    """Runs its step's one block `count` times."""

    count: int
    name = "repeat"

    @property
    def repeats(self) -> int:
        return self.count


class Branch(Op):
    """Runs the first of its step's two blocks if the step's input is true, else the second."""

    name = "conditional"


class RoleSteps(Op):
    """Runs its step's one block on the members of one of the program's roles."""

    number: int
    members: tuple[int, ...]
    name = "role"

    @property
    def label(self) -> str:
        return role_name(self.number, self.members)


# Never changed, but not frozen: a frozen dataclass takes four times as long to make.
@dataclass(eq=False, slots=True)
class Step(PickledAsCall):
    """An op that reads `inputs` and writes `outputs`. An in-place op has a view in both."""

    op: Op
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    source: Source
    blocks: tuple[Block, ...] = ()
    # The steps that a merged collective or a fused step stands for.
    merged: tuple[Step, ...] = ()
    # To save memory, collectives of different buckets do not merge.
    bucket: int = 0
    # A collective's MPI buffer, when some of its operands are placed inside it.
    staging: View | None = None
    # It keeps its form and its place among the MPI calls, because another role takes part in it.
    shared: bool = False
    # What runs in its place once it is lowered; None if its own op does.
    parts: Block | None = None

    @property
    def operands(self) -> tuple[View, ...]:
        return self.outputs + self.inputs

    @property
    def kernels(self) -> Block:
        return (self,) if self.parts is None else self.parts

    @property
    def kernel_cost(self) -> Cost:
        return self.op.cost(*(view.spec for view in self.operands))

    @property
    def mpi_calls(self) -> list[MpiCall]:
        """The MPI calls that a lowered step makes each time it runs, without its blocks' calls."""
        if isinstance(self.op, Branch) and (groupings := groupings_in([self])):
            # The replicas concerned first exchange their conditions, a byte each.
            return [
                MpiCall("Allgather", max(map(len, joined_groups(groupings))), Pattern.ALL_GATHER)
            ]
        return [
            part.op.mpi_call(*(view.spec for view in part.operands))
            for part in self.parts or ()
            if isinstance(part.op, Message)
        ]

    @property
    def grouping(self) -> Grouping | None:
        """The grouping over which the step itself calls MPI, if it does."""
        grouping = self.op.over
        return grouping if grouping and grouping.size > 1 and self.op.traffic else None

    @property
    def is_copy(self) -> bool:
        """Whether all it does is copy one whole buffer to another."""
        op = self.op
        if not (op.elementwise and op.moves_data and len(self.inputs) == len(self.outputs) == 1):
            return False
        (x,), (out,) = self.inputs, self.outputs
        return op.effect is None and x.is_whole and out.is_whole and x.spec == out.spec


Change = Callable[[Block], Iterable[Step]]


def _changed(block: Block, change: Change, inner_first: bool) -> Block:
    def inside(steps: Iterable[Step]) -> Block:
        return tuple([_changed_in(s, change, inner_first) if s.blocks else s for s in steps])

    return tuple(change(inside(block))) if inner_first else inside(change(block))


def _changed_in(step: Step, change: Change, inner_first: bool) -> Step:
    return replace(step, blocks=tuple([_changed(b, change, inner_first) for b in step.blocks]))


def walk(block: Iterable[Step]) -> Iterator[Step]:
    """Every step, each before those nested in it."""
    pending = list(block)[::-1]
    while pending:
        yield (step := pending.pop())
        if step.blocks:
            for nested in reversed(step.blocks):
                pending += reversed(nested)


def executions(block: Block, times: int = 1) -> Iterator[tuple[Step, int]]:
    """Every step, and how often it runs if both sides of each branch do."""
    for step in block:
        yield step, times
        for nested in step.blocks:
            yield from executions(
                nested, times * (1 if step.op.repeats is None else step.op.repeats)
            )


def groupings_in(block: Iterable[Step]) -> tuple[Grouping, ...]:
    """The groupings over which these steps call MPI, in order of first use."""
    return tuple(dict.fromkeys(step.grouping for step in walk(block) if step.grouping))


def kernel_scratch(block: Block) -> int:
    """The most working memory that one of these steps' kernels says it needs."""
    kernels = (kernel for step in walk(block) if not step.blocks for kernel in step.kernels)
    distinct = {(k.op, *(view.spec for view in k.operands)): k for k in kernels}
    return int(max((kernel.kernel_cost.scratch for kernel in distinct.values()), default=0))


@dataclass(frozen=True)
class StreamSlot:
    name: str
    spec: TensorSpec
    source: Source
    equal_within: Grouping | None = None


@dataclass(frozen=True)
class VariableSlot:
    """Where each replica keeps a variable, or its shard of one."""

    name: str
    # The whole value on one replica.
    spec: TensorSpec
    view: View
    grouping: Grouping
    all_replicas: bool
    source: Source
    reorder: Reorder | None = None
    # With a reorder, the groups that each hold one whole copy: member `k` has shard `k`.
    shard_grouping: Grouping | None = None

    def shard_of(self, replica: int) -> int:
        return self.shard_grouping.position_of(replica) if self.shard_grouping else 0

    def holders(self, replica: int) -> list[int]:
        """The replicas, this one among them, whose shards make up one whole value."""
        if self.shard_grouping is None:
            return [replica]
        return self.shard_grouping.groups[self.shard_grouping.group_of(replica)]


@dataclass(frozen=True)
class Memory:
    """Each buffer's offset in its replica's persistent, temporary or scratch memory."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    persistent_bytes: int = 0
    temporary_bytes: int = 0
    scratch_bytes: int = 0
    # The part of the persistent memory that remote buffers take.
    remote_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.persistent_bytes + self.temporary_bytes + self.scratch_bytes


@dataclass(frozen=True, eq=False)
class Role:
    """Replicas that run the same steps, such as a pipeline stage."""

    members: tuple[int, ...]
    # The line that sets them apart from the others.
    source: Source
    # The positions, among the program's variables, of those that they hold.
    variables: tuple[int, ...] = ()
    # The effects of their ops, which tell the streams that they use.
    effects: frozenset[Hashable] = frozenset()
    memory: Memory = field(default_factory=Memory)
    # If passes have settled an option for this role, such as the bound on merging's memory.
    options: Options | None = None

    def uses(self, stream: str) -> bool:
        return ("stream", stream) in self.effects


@dataclass(frozen=True)
class Program:
    """With `roles`, each block is a row of `RoleSteps`, and `memory` is the fullest role's."""

    replicas: int
    host_transfers: int
    options: Options
    # What runs after the weights are written, in each run, and before the weights are read.
    push: Block
    run: Block
    fetch: Block
    variables: tuple[VariableSlot, ...]
    inputs: tuple[StreamSlot, ...]
    outputs: tuple[StreamSlot, ...]
    memory: Memory = field(default_factory=Memory)
    # Empty if all replicas run the same steps.
    roles: tuple[Role, ...] = ()
    # The role whose part of a larger program this is.
    role: Role | None = None
    # Whether ops that have a formula run as generated machine code.
    native: bool = False
    # Whether products of bfloat16 matrices run in their own kernel, and not on float32 copies.
    bfloat16_products: bool = False

    def __getstate__(self) -> tuple[list[Step], dict[str, object]]:
        # Pickle recurses, but not into a step that it has met, so the innermost steps go first.
        return [step for step in walk(self.steps) if step.blocks][::-1], vars(self)

    def __setstate__(self, state: tuple[list[Step], dict[str, object]]) -> None:
        depths: dict[Step, int] = {}
        for step in state[0]:
            depths[step] = 1 + max((depths.get(s, 0) for b in step.blocks for s in b), default=0)
        allow_depth(max(depths.values(), default=0))
        vars(self).update(state[1])

    @property
    def steps(self) -> Block:
        return self.push + self.run + self.fetch

    def all_blocks(self) -> list[Block]:
        nested = (block for step in walk(self.steps) for block in step.blocks)
        return [self.push, self.run, self.fetch, *nested]

    def with_blocks(self, change: Change, inner_first: bool = False) -> Program:
        """The program with each block replaced, at any depth; if it has roles, each role's.

        A step's blocks are changed as soon as `change` yields it, or else before `change` sees it.
        """
        push, run, fetch = (
            tuple(_changed_in(step, change, inner_first) for step in block)
            if self.roles
            else _changed(block, change, inner_first)
            for block in (self.push, self.run, self.fetch)
        )
        return replace(self, push=push, run=run, fetch=fetch)

    @property
    def members(self) -> Sequence[int]:
        """The replicas that run it."""
        return self.role.members if self.role else range(self.replicas)

    def by_role(self) -> list[Program]:
        """Each role's steps, variables, streams and memory, as a program without roles."""
        if not self.roles:
            return [self]
        push, run, fetch = (
            {step.op.number: step.blocks[0] for step in block if isinstance(step.op, RoleSteps)}
            for block in (self.push, self.run, self.fetch)
        )
        return [
            replace(
                self,
                push=push.get(number, ()),
                run=run.get(number, ()),
                fetch=fetch.get(number, ()),
                variables=tuple(self.variables[position] for position in role.variables),
                inputs=tuple(s for s in self.inputs if role.uses(s.name)),
                outputs=tuple(s for s in self.outputs if role.uses(s.name)),
                memory=role.memory,
                options=role.options or self.options,
                roles=(),
                role=role,
            )
            for number, role in enumerate(self.roles)
        ]

    def with_roles(self, roles: Sequence[Role], parts: Sequence[Program]) -> Program:
        """The program in which each role has the steps and the memory of one of these parts."""
        pairs = list(zip(roles, parts, strict=True))
        push, run, fetch = (
            tuple(
                Step(RoleSteps(number, role.members), (), (), role.source, (getattr(part, name),))
                for number, (role, part) in enumerate(pairs)
                if getattr(part, name)
            )
            for name in ("push", "run", "fetch")
        )
        memories = (part.memory for part in parts)
        return replace(
            self,
            push=push,
            run=run,
            fetch=fetch,
            memory=max(memories, key=lambda m: m.nbytes),
            roles=tuple(replace(role, memory=p.memory, options=p.options) for role, p in pairs),
        )

    def in_each_role(self, change: Callable[[Program], Program]) -> Program:
        """The program after a pass that knows nothing of roles."""
        parts = [change(part) for part in self.by_role()]
        return self.with_roles(self.roles, parts) if self.roles else parts[0]

    def replicas_holding(self) -> list[Sequence[int]]:
        """For each variable, the replicas that have it, in rising order."""
        if not self.roles:
            return [range(self.replicas)] * len(self.variables)
        holders: list[list[int]] = [[] for _ in self.variables]
        for role in self.roles:
            for position in role.variables:
                holders[position] += role.members
        return [sorted(replicas) for replicas in holders]

    def with_steps(self, change: Callable[[Step], Step | None]) -> Program:
        """The program with each step, at any depth and in order, replaced, or dropped for None."""
        return self.with_blocks(lambda block: filter(None, map(change, block)))


def joined_groups(groupings: Iterable[Grouping]) -> list[list[int]]:
    """The smallest sets of replicas that hold every group of these groupings whole."""
    groupings = list(groupings)
    seen: set[int] = set()
    visited: set[tuple[int, int]] = set()
    sets = []
    for start in range(groupings[0].replicas):
        if start in seen:
            continue
        members = [start]
        seen.add(start)
        for replica in members:
            for index, grouping in enumerate(groupings):
                if (key := (index, grouping.group_of(replica))) not in visited:
                    visited.add(key)
                    new = [other for other in grouping.groups[key[1]] if other not in seen]
                    seen.update(new)
                    members += new
        sets.append(sorted(members))
    return sets
