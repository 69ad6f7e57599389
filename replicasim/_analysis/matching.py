"""Which calls of different roles meet, and the faults that would keep them from it.

MPI matches a group's collectives in order, and the transfers from one member to another in order.
Each cohort is played as one process.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from replicasim._analysis.cohorts import Cohort, Cohorts, Link, Pairs
from replicasim._analysis.rendezvous import Channel, Post, Process, Repeated, meetings
from replicasim._ir.replica import MESSAGE_LIMIT, pieces
from replicasim._program.digests import Digests
from replicasim._program.program import (
    Block,
    Program,
    Role,
    Step,
    walk,
)
from replicasim._support.words import counted, replica_list
from replicasim.errors import ProgramError

# For each loop around a call, its count and the calls on each channel in one iteration.
_Loops = tuple[tuple[int, Counter[Channel]], ...]
# A call's first place on a channel, then the count and the stride of each loop around it.
Turns = tuple[int, tuple[tuple[int, int], ...]]
# The vote on a branch that is decided in the run, and two marks that keep its sides apart.
_STAGES = ("", "the end of the then branch of ", "the end of ")
_MOST_WAITS_SHOWN = 6


@dataclass(eq=False, kw_only=True)
class Call(Post):
    """A step of a cohort's that waits for others."""

    step: Step
    cohort: Cohort
    stage: str
    firsts: dict[Channel, int]
    loops: _Loops

    def turns(self, channel: Channel) -> Turns:
        return self.firsts[channel], tuple((count, each[channel]) for count, each in self.loops)

    def __str__(self) -> str:
        step = self.step
        if step.blocks:
            return f"{self.stage}a conditional that is decided in the run and holds collectives"
        x = step.inputs[0]
        return f"{step.op.label} of '{x.name}' ({x.spec}; {step.grouping})"


@dataclass(frozen=True)
class Delivery:
    """The input of `step` on some replicas reaches a call. Equal turns mean equal iterations."""

    step: Step
    cohort: Cohort
    sent_in: Turns
    received_in: Turns


@dataclass
class _Script:
    """A cohort's calls in one block of the program."""

    cohort: Cohort
    made: Counter[Channel] = field(default_factory=Counter)
    latest: dict[Channel, Call] = field(default_factory=dict)


class Matching:
    """Raises `ProgramError` if calls that meet differ, or if one would wait for ever."""

    def __init__(self, program: Program) -> None:
        # The steps at which one role waits for another.
        self.shared: set[Step] = set()
        self.deliveries: defaultdict[Step, dict[Delivery, None]] = defaultdict(dict)
        # Which of the program's blocks, push, run or fetch, each step that waits is in.
        self.block_of: dict[Step, str] = {}
        self._digests, self._traits = Digests(), cache(self._traits_of)
        parts = program.by_role()
        self._cohorts = Cohorts(program)
        for name in ("push", "run", "fetch"):
            blocks = [getattr(part, name) for part in parts]
            calls = filter(self._cohorts.communicates, (s for b in blocks for s in walk(b)))
            self.block_of.update(dict.fromkeys(calls, name))
            self._play(dict(zip(program.roles, blocks, strict=True)))

    def _play(self, blocks: dict[Role, Block]) -> None:
        # The calls that stay within one cohort, and so never wait.
        self._alone: list[tuple[Link, Call]] = []
        scripts = {cohort: _Script(cohort) for cohort in self._cohorts}
        processes = {
            cohort: Process(list(self._calls(blocks[cohort.role], script, ())))
            for cohort, script in scripts.items()
        }
        seen = set()
        for link in meetings(list(processes.values())):
            if (meeting := (link, frozenset(link.waiting.values()))) not in seen:
                seen.add(meeting)
                assert isinstance(link, Link)
                self._meet(link, [_call_of(processes[cohort]) for cohort in link.cohorts])
        if any(process.post for process in processes.values()):
            raise _stuck(processes, scripts)
        for link, call in self._alone:
            if call.step in self.shared:
                self._meet(link, [call])

    def _calls(self, block: Block, script: _Script, loops: _Loops) -> Iterator[Post | Repeated]:
        for step in block:
            if not self._cohorts.communicates(step):
                continue
            if step.op.repeats is not None:
                count, before, each = step.op.repeats, script.made.copy(), Counter[Channel]()
                inside = (*loops, (count, each))
                if count and (body := list(self._calls(step.blocks[0], script, inside))):
                    yield Repeated(count, body)
                    each += script.made - before
                    script.made.update({link: (count - 1) * n for link, n in each.items()})
                continue
            if step.blocks:
                for stage, nested in zip(_STAGES, (*step.blocks, ()), strict=True):
                    yield from self._call(step, stage, None, script, loops)
                    yield from self._calls(nested, script, loops)
                continue
            for pairs in [None] if step.op.rounds is None else step.op.rounds:
                yield from self._call(step, "", pairs, script, loops)

    def _call(
        self, step: Step, stage: str, pairs: Pairs | None, script: _Script, loops: _Loops
    ) -> Iterator[Post | Repeated]:
        links = list(self._cohorts.links(step, pairs, script.cohort))
        firsts: dict[Channel, int] = {link: script.made[link] for link in links}
        waits = [link for link in links if link.parties > 1]
        call = Call(waits, step=step, cohort=script.cohort, stage=stage, firsts=firsts, loops=loops)
        script.made.update(links)
        if not stage:
            script.latest.update(dict.fromkeys(links, call))
        self._alone += [(link, call) for link in links if link.parties == 1]
        if waits:
            # A large transfer goes in pieces, and each waits for both its send and its receive.
            messages = len(pieces(step.inputs[0].spec.nbytes, 1, MESSAGE_LIMIT)) if pairs else 1
            yield Repeated(messages, [call]) if messages > 1 else call

    def _meet(self, link: Link, calls: Sequence[Call]) -> None:
        first = calls[0]
        for other in calls[1:]:
            if difference := self._difference(first, other):
                raise ProgramError.at(
                    f"{first} on {_who(first.cohort)} meets {other} on {_who(other.cohort)} "
                    f"({other.step.source}), but {difference}.\n  {_rule(link)}",
                    first.step.source,
                )
        if any(call.cohort.role is not first.cohort.role for call in calls):
            self.shared.update(call.step for call in calls)
        if not first.stage:
            senders, receivers = (calls[:1], calls[-1:]) if link.pair else (calls, calls)
            sent = [(call.step, call.cohort, call.turns(link)) for call in senders]
            for step, turns in {call.step: call.turns(link) for call in receivers}.items():
                self.deliveries[step].update((Delivery(*each, turns), None) for each in sent)

    def _difference(self, a: Call, b: Call) -> str | None:
        if (a.step.op.traffic, a.stage) != (b.step.op.traffic, b.stage):
            return "they are of different kinds"
        ours, theirs = self._traits(a.step), self._traits(b.step)
        for name, value in ours.items():
            if value != (other := theirs.get(name)) and name == "reorder":
                return "their shards hold the elements in different orders"
            if value != other:
                return f"they differ in {name.replace('_', ' ')} ({value} and {other})"
        return None

    def _traits_of(self, step: Step) -> dict[str, object]:
        """What the calls that meet must agree on."""
        if step.blocks:
            return {}
        spec = step.inputs[0].spec
        traits: dict[str, object] = {"shape": spec.shape, "dtype": spec.dtype.name}
        for name, value in step.op.group_settings.items():
            if name == "reorder" and value:
                value = type(value), self._digests.of(value.mapping)
            traits[name] = getattr(value, "value", value)
        return traits


def _call_of(process: Process) -> Call:
    assert isinstance(process.post, Call)
    return process.post


def _who(cohort: Cohort) -> str:
    return replica_list(cohort.members)


def _rule(link: Link) -> str:
    if link.pair:
        return (
            f"The transfers from member {link.pair[0]} to member {link.pair[1]} of a group are "
            "matched in order, and both members must make each one."
        )
    return "A group's collectives are matched in order, and every member must make each one."


def _stuck(processes: dict[Cohort, Process], scripts: dict[Cohort, _Script]) -> ProgramError:
    """Follow who waits for whom, to a cohort that has ended or to a cycle."""
    waits: dict[Cohort, tuple[Link, Cohort]] = {}
    cohort = next(cohort for cohort, process in processes.items() if process.post)
    while cohort not in waits and processes[cohort].post:
        link = processes[cohort].pending[0]
        assert isinstance(link, Link)
        absent = next(other for other in link.cohorts if processes[other] not in link.waiting)
        waits[cohort] = link, absent
        cohort = absent
    chain = list(waits)
    chain = chain[chain.index(cohort) :] if cohort in waits else chain[-1:]
    for cohort in chain:
        link, absent = waits[cohort]
        if scripts[absent].made[link] < scripts[cohort].made[link]:
            own, other = scripts[cohort], scripts[absent]
            return _unanswered(_call_of(processes[cohort]), link, own, other, processes[absent])

    lines = []
    for cohort in chain[:_MOST_WAITS_SHOWN]:
        call, (link, absent) = _call_of(processes[cohort]), waits[cohort]
        doing = "send to" if link.cohorts[0] is cohort else "receive from"
        lines.append(
            f"{call.step.source}: {call} on {_who(cohort)} waits "
            f"{f'to {doing}' if link.pair else 'for'} {_who(absent)}."
        )
    if len(chain) > _MOST_WAITS_SHOWN:
        lines.append(f"The cycle has {counted(len(chain) - _MOST_WAITS_SHOWN, 'more call')}.")
    advice = (
        "A call ends only once the others in it have reached theirs. Make the calls in the same "
        "order, or send and receive in one replicated_permute."
    )
    message = "\n  ".join(["these calls would deadlock.", *lines, advice])
    return ProgramError.at(message, _call_of(processes[chain[0]]).step.source)


def _unanswered(call: Call, link: Link, own: _Script, other: _Script, at: Process) -> ProgramError:
    who = _who(other.cohort)
    lines = [f"{call} on {_who(own.cohort)} has no matching call on {who}."]
    if latest := other.latest.get(link):
        lines.append(
            f"In all there are {own.made[link]:,} such calls on {_who(own.cohort)}, and "
            f"{other.made[link]:,} on {who}, the last at {latest.step.source}."
        )
    if at.post:
        lines.append(f"The next call on {who} is {at.post} at {_call_of(at).step.source}.")
    elif not latest:
        lines.append(f"The conditional at {other.cohort.role.source} chooses the steps of {who}.")
    return ProgramError.at("\n  ".join([*lines, _rule(link)]), call.step.source)
