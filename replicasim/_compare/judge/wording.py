"""How one tensor differs from another, in words."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from replicasim._compare.capture import Capture, Captured, Kind, Values
from replicasim._compare.comparison import Difference
from replicasim._compare.judge.numbers import (
    close,
    factor_between,
    is_ordinary,
    joined,
    rms,
    size_of,
)
from replicasim._support.arrays import Array
from replicasim._support.source import is_own
from replicasim._support.words import replica_list

# Disjoint sets of replicas.
Groups = Sequence[Sequence[int]]


class How(NamedTuple):
    code: str
    # It follows "is".
    text: str


REORDERED = How("reordered", "the same values in another order")


def groups_among(capture: Capture, replicas: Sequence[int]) -> list[Groups]:
    """The ways in which a sum may be spread over these replicas, the largest groups first."""
    present = set(replicas)
    groupings = [g for own in capture.groupings if own.size > 1 for g in (own, own.transpose())]
    ways: set[tuple[tuple[int, ...], ...]] = {(tuple(sorted(present)),)}
    for grouping in groupings:
        groups = (tuple(r for r in group if r in present) for group in grouping.groups)
        ways.add(tuple(filter(None, groups)))
    even = (way for way in ways if len(set(map(len, way))) == 1 and len(way[0]) > 1)
    return sorted(even, key=lambda way: (len(way), way))


def sums(values: Values, ways: Sequence[Groups]) -> Iterator[tuple[Groups, list[Array]]]:
    """Each group's sum, for each way whose members are more than copies of one another."""
    for groups in ways if len({array.shape for array in values.values()}) == 1 else ():
        if not all((values[r] == values[group[0]]).all() for group in groups for r in group[1:]):
            yield groups, [sum((values[r] for r in g[1:]), values[g[0]]) for g in groups]


def group_name(groups: Groups) -> str:
    first = replica_list(groups[0])
    return first if len(groups) == 1 else f"each group of {len(groups[0])} (such as {first})"


def scaled(factor: float, ways: Sequence[Groups], own: int = 0) -> How:
    """`own` is the size of the group that the op itself works over."""
    digits = 3 if abs(factor - 1) > 0.005 else 2 - math.floor(math.log10(abs(factor - 1) or 1))
    text = f"{factor:#.{digits}g} times the reference"
    others = ((len(groups[0]), f"the group of {replica_list(groups[0])}") for groups in ways)
    for size, name in [(own, "this group"), *others]:
        if size > 1 and math.isclose(factor, size, rel_tol=1e-4):
            return How("scaled", f"{text}, which is the size of {name}")
        if size > 1 and math.isclose(factor * size, 1, rel_tol=1e-4):
            return How("scaled", f"{text}, which is one over the size of {name}")
    return How("scaled", text)


def percent(part: float) -> str:
    return f"{part:,.0%}" if part >= 0.1 else f"{100 * part:.2g}%"


def how_differs(found: Values, expected: Values, noise: float, ways: Sequence[Groups]) -> How:
    """Given what each replica has, and what it should have."""
    have, want = joined(found.values()), joined(expected.values())
    if is_ordinary(want).all() and not is_ordinary(have).all():
        return How("not-finite", "not finite, where the reference is")
    if not have.any():
        return How("different", "zero, where the reference is not")
    for groups, totals in sums(found, ways):
        wanted, first = [expected[group[0]] for group in groups], groups[0][0]
        for name, divisor in (("sum", 1), ("mean", len(groups[0]))):
            if close(joined(totals) / divisor, joined(wanted), noise):
                whole = f"the reference is the {name} over {group_name(groups)}"
                return How("partial", f"only replica {first}'s part: {whole}")
    if factor := factor_between(have, want, noise):
        how = scaled(factor, ways)
        # Any one number is some multiple of another.
        if len(set(want.tolist())) > 1 or "size" in how.text:
            return how
    if close(np.sort(have), np.sort(want), noise):
        return REORDERED
    if right := [r for r in found if close(found[r], expected[r], noise)]:
        wrong = replica_list(found.keys() - right)
        return How("different", f"right on {replica_list(right)}, but not on {wrong}")
    if all(array.size == 1 for array in found.values()):
        return How("different", f"{have[0]:.6g}, where the reference is {want[0]:.6g}")
    if not size_of(want):
        return How("different", "not zero, where the reference is")
    return How("different", f"{percent(rms(have - want) / size_of(want))} away from the reference")


def named(tensor: Captured) -> str:
    if tensor.kind is not Kind.INTERMEDIATE:
        return f"{tensor.kind.value} '{tensor.name}'"
    return f"the result of {tensor.site.op}" + " in the backward pass" * tensor.site.backward


def difference_at(tensor: Captured, code: str, message: str, *details: str) -> Difference:
    source = tensor.site.source
    callers = [line for line, _ in tensor.site.stack[1:] if line != source and is_own(line.file)]
    stack = tuple(map(str, dict.fromkeys(callers)))
    return Difference(code, message, details, source.file, source.line, tensor.step or None, stack)
