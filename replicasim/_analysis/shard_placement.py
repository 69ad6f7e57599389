"""How many shards a sharding group has, and which replicas hold each."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from replicasim._ir.grouping import Grouping
from replicasim._support.arrays import Shape
from replicasim._support.source import Source
from replicasim._support.words import counted
from replicasim.errors import ProgramError
from replicasim.ops.collectives._buffers import shard_size


class Use(NamedTuple):
    """What one op, variable or remote buffer says of the shards in its group."""

    what: str
    source: Source
    meta_shape: Shape
    # The elements that it has room for.
    length: int
    shards: int | None = None
    # A collective's grouping or a variable's. A remote buffer has none.
    grouping: Grouping | None = None


class GroupedUse(NamedTuple):
    """A variable or collective, and its grouping."""

    what: str
    source: Source
    grouping: Grouping


def shard_count(uses: list[Use]) -> int | None:
    """The number of shards on which a group's uses agree; None if nothing ever cuts or joins it."""
    shaped = [use for use in uses if use.meta_shape]
    for use in shaped:
        if use.meta_shape != shaped[0].meta_shape:
            raise _conflict(
                (use, f"has shards of a tensor of shape {use.meta_shape}"),
                (shaped[0], f"has shards of one of shape {shaped[0].meta_shape}"),
                "Shards that meet, in an op or a remote buffer, must come from one shape.",
            )

    stated = [use for use in uses if use.shards]
    placed = [use for use in uses if use.grouping]
    if not stated and not placed:
        return None
    elements = prod(shaped[0].meta_shape)
    decider = (stated or placed)[0]
    shards = decider.shards or _fewest_that_fit(decider, elements)
    for use in stated:
        if use.shards != shards:
            raise _conflict(
                (use, f"is over {counted(use.shards or 0, 'replica')}"),
                (decider, f"has {counted(shards, 'shard')} of the same data"),
                f"Shards that meet must be equal in number: use groups of {shards} for both.",
            )
    for use in uses:
        if use.length < (needed := shard_size(elements, shards)):
            needs = next((other for other in stated + placed if other is not use), use)
            raise _conflict(
                (use, f"is too short: it holds {counted(use.length, 'element')}"),
                (needs, f"needs {needed:,} for each of {shards} shards of {shaped[0].meta_shape}"),
                "replica_sharded_buffer makes a buffer of the right length.",
            )
    for use in placed:
        if use.grouping and use.grouping.size % shards:
            raise _conflict(
                (use, f"is kept in groups of {use.grouping.size}"),
                (decider, f"has {shards} shards of it"),
                "The number of shards must divide the variable's group size.",
            )
    return shards


def _fewest_that_fit(variable: Use, elements: int) -> int:
    assert variable.grouping is not None
    size = variable.grouping.strided_part.size
    fitting = (n for n in range(1, size) if size % n == 0 and n * variable.length >= elements)
    return next(fitting, size)


def deciding_use(
    variables: Sequence[GroupedUse],
    collectives: Sequence[GroupedUse],
    hints: Sequence[GroupedUse],
    shards: int,
) -> GroupedUse:
    """The use in whose groups member `k` holds shard `k`. Raises if another use cannot follow it.

    `collectives` cut or join the shards, and so decide. Without any, `hints` are collectives that
    may do so unseen. They count only if they suit the variables, and if none suits the default.
    """
    defaults = [v._replace(grouping=v.grouping.runs(shards)) for v in variables]
    if not collectives:
        collectives = [
            hint
            for hint in hints
            if hint.grouping.size == shards and _suits(hint.grouping, variables)
        ]
        if not collectives or any(_agree(hint, defaults[0]) for hint in collectives):
            suitable = (use for use in defaults if _suits(use.grouping, variables))
            collectives = [next(suitable, defaults[0])]

    first = collectives[0]
    for use in collectives:
        if not _agree(use, first):
            raise _misplaced(use, first)
    for variable, default in zip(variables, defaults, strict=True):
        for use in () if _agree(default, first) else collectives:
            if pair := _split_pair(use.grouping, variable.grouping):
                raise _conflict(
                    (use, f"has shards of one tensor on replicas {pair[0]} and {pair[1]}"),
                    (variable, "has different values on them"),
                    "Each group that shares out a tensor must lie inside one of the variable's.",
                )
    return first


def shard_grouping(variable: Grouping, decided: Grouping) -> Grouping:
    """The groups that each hold one whole copy of a variable with this grouping."""
    default = variable.runs(decided.size)
    return default if _first_moved(default, decided) is None else decided


def _suits(holders: Grouping, variables: Sequence[GroupedUse]) -> bool:
    return not any(_split_pair(shard_grouping(v.grouping, holders), v.grouping) for v in variables)


def _agree(a: GroupedUse, b: GroupedUse) -> bool:
    return _first_moved(a.grouping, b.grouping) is None


# Many variables share few groupings, so these two walk the replicas only a few times.
@lru_cache(maxsize=256)
def _first_moved(a: Grouping, b: Grouping) -> int | None:
    """The first replica whose position differs between two groupings."""
    replicas = range(a.replicas if a != b else 0)
    return next((r for r in replicas if a.position_of(r) != b.position_of(r)), None)


@lru_cache(maxsize=256)
def _split_pair(inner: Grouping, outer: Grouping) -> tuple[int, int] | None:
    """Two replicas that are together in `inner` but not in `outer`."""
    pairs = ((group[0], other) for group in inner.groups for other in group)
    return next(((a, b) for a, b in pairs if outer.group_of(a) != outer.group_of(b)), None)


def _misplaced(use: GroupedUse, other: GroupedUse) -> ProgramError:
    replica = _first_moved(use.grouping, other.grouping)
    assert replica is not None
    return _conflict(
        (use, f"has shard {use.grouping.position_of(replica)} on replica {replica}"),
        (other, f"has shard {other.grouping.position_of(replica)} of the same data there"),
        "Use one grouping for all collectives on these shards.",
    )


def _conflict(
    one: tuple[Use | GroupedUse, str], other: tuple[Use | GroupedUse, str], advice: str
) -> ProgramError:
    (use, claim), (other_use, other_claim) = one, other
    return ProgramError.at(
        f"{use.what} {claim}, but {other_use.what} ({other_use.source}) {other_claim}.\n  {advice}",
        use.source,
    )
