"""Differences that start at a random op."""

from itertools import combinations

import numpy as np

from replicasim._compare.capture import Captured
from replicasim._compare.judge.counterparts import OFF, Match
from replicasim._compare.judge.relations import Relations
from replicasim._support.words import replica_list


def random_cause(first: Captured, relations: Relations) -> Captured | None:
    """The random op that the difference starts at, if it does."""
    graph, near = relations.ours, relations.behind([first])
    draws = (t for t in graph.ancestors([first]) if t.seeds is not None)
    for tensor in graph.in_order(draws):
        match = relations[tensor].match
        is_first_off = tensor is first or match is Match.DIFFERENT
        # What it is given may be wrong already, and then its numbers are not the cause.
        given = {relations[p].match for p in tensor.parents if p.roundoff}
        is_cause = is_first_off and given.isdisjoint([*OFF, Match.PARTIAL])
        if is_cause or (match is Match.UNMATCHED and tensor in near):
            return tensor
    return None


def shares_masks(tensor: Captured, relations: Relations) -> str | None:
    """What is wrong with a random op's seeds, whatever the reference's are."""
    seeds = tensor.seeds or {}
    operands = [p for p in tensor.parents if p.roundoff and p.values.keys() >= seeds.keys()]
    for a, b in combinations(tensor.values.keys() & seeds.keys(), 2):
        same_result = np.array_equal(tensor.values[a], tensor.values[b])
        if tensor.is_dropout and seeds[a] == seeds[b] and not same_result:
            alike = replica_list(r for r in seeds if seeds[r] == seeds[a])
            return f"{alike} have different data but one seed, so they all draw the same mask"
        same_operands = operands and all(np.array_equal(p.values[a], p.values[b]) for p in operands)
        if (
            same_operands
            and not same_result
            and all(relations[p].match is Match.EQUAL for p in operands)
        ):
            return f"{replica_list([a, b])} have the same data but different seeds, so they part"
    return None
