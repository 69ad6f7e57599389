"""Merge each role's collectives, and those between roles only if all roles make the same calls.

That is so when roles differ only in what they compute, as when one replica prints.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from replicasim._program.program import Block, Program, Step, walk
from replicasim._program.storage import View


def merge_in_roles(program: Program, merge: Callable[[Program], Program]) -> Program:
    parts = program.by_role()
    if len(parts) > 1 and len({_calls(part, _signature) for part in parts}) == 1:
        merged = [
            merge(part.with_steps(lambda step: replace(step, shared=False))) for part in parts
        ]
        if len(set(map(_order, parts, merged))) == 1:
            return program.with_roles(program.roles, merged)
    return program.in_each_role(merge)


def _signature(step: Step) -> Hashable:
    return step.op, step.inputs[0].spec


def _order(written: Program, merged: Program) -> Hashable:
    """The merged calls, each as the places that its members had among the written ones."""
    before, after = _names(written), _names(merged)
    places = {name: place for place, name in enumerate(before.values())}
    return _calls(merged, lambda step: tuple(places[after[s]] for s in step.merged or [step]))


def _names(program: Program) -> dict[Step, tuple[View, int]]:
    """Each collective as its result, and which of its writers it is. No pass changes either."""
    writes: Counter[View] = Counter()
    names = {}
    for step in walk(program.steps):
        for member in (step.merged or [step]) if step.grouping else ():
            writes[result := member.outputs[0]] += 1
            names[member] = result, writes[result]
    return names


def _calls(program: Program, describe: Callable[[Step], Hashable]) -> Hashable:
    """The collectives, in the loops and branches that hold them."""

    def calls(block: Block) -> Iterator[Hashable]:
        for step in block:
            if step.grouping:
                yield describe(step)
            elif any(nested := tuple(tuple(calls(inner)) for inner in step.blocks)):
                yield step.op, nested

    return tuple(tuple(calls(block)) for block in (program.push, program.run, program.fetch))
