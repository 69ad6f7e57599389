"""Sets of ranks that have something in common."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from replicasim._support.words import replica_list

Sets = list[list[int]]


def sets_by(keys: Mapping[int, Hashable]) -> Sets:
    """The ranks with equal keys, in order of their first."""
    sets: defaultdict[Hashable, list[int]] = defaultdict(list)
    for rank, key in sorted(keys.items()):
        sets[key].append(rank)
    return list(sets.values())


def joined(sets: Sets, more: Iterable[Iterable[int]]) -> Sets:
    """The sets, with those united that one of `more` meets."""
    labels = {rank: members[0] for members in sets for rank in members}
    for members in more:
        met = {labels[rank] for rank in members if rank in labels}
        labels = {rank: min(met) if label in met else label for rank, label in labels.items()}
    return sets_by(labels)


def listed(title: str, lines: Mapping[int, str]) -> str:
    """The title, and below it each distinct line with the ranks that have it."""
    distinct = (f"{replica_list(ranks, 'rank')}: {lines[ranks[0]]}" for ranks in sets_by(lines))
    return "\n  ".join([title, *distinct])
