"""Generated programs, written to be awkward for a compiler.

Hypothesis draws a `Recipe`, which is plain data, and `recipe.build()` writes its program. Every one
is valid and has one defined result. A failure shrinks to a few statements, and is printed as a
recipe that can be pasted into a test.
"""

from dataclasses import dataclass
from itertools import chain

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.random_shards import DETOURS
from tests.random_statements import Writer

# How often each method of the writer is chosen. Shrinking moves towards the first.
STATEMENTS = {
    "load": 2,
    "store": 2,
    "constant": 1,
    "arithmetic": 4,
    "update": 6,
    "scaled_add": 3,
    "view": 7,
    "join": 3,
    "remote": 2,
    "collective": 7,
}
# These hold this many bodies of further statements.
NESTING = {"call": 1, "loop": 1, "branch": 2}
# Hypothesis also tries numbers of 100 or more that it finds in the imported modules. With these,
# its examples would differ between ranks, and depend on which tests ran before.
seeds = st.sampled_from(range(100))


@dataclass
class Shards:
    """The sharded part: a count of weights, and the detours that their gradients take."""

    seed: int
    weights: int
    detours: list[str]


@dataclass
class Recipe:
    replicas: int
    seed: int
    # Each statement is (kind, seed, *bodies). Its seed decides its operands and other details.
    body: list[tuple]
    shards: Shards | None = None

    def build(self):
        return Writer(self.replicas, self.seed).write(self.body, self.shards)


def recipes(replicas, *, branches=True, shards=False):
    """Programs of some 25 statements in the main graph, nested at most two deep."""
    nesting = [kind for kind in NESTING if branches or kind != "branch"]
    weights = st.lists(st.tuples(st.just("weight"), seeds), max_size=4)
    # A list has five items on average, and one with a minimum length could not shrink below it.
    runs = st.lists(st.lists(_statements(nesting, depth=2), max_size=12), max_size=12)
    body = st.builds(lambda first, rest: list(chain(first, *rest)), weights, runs)
    detours = st.lists(st.sampled_from(list(DETOURS)), min_size=1, max_size=3)
    sharded = st.builds(Shards, seeds, st.integers(0, 3), detours) if shards else st.none()
    return st.builds(Recipe, st.just(replicas), seeds, body, sharded)


def _statements(nesting, depth):
    kinds = [kind for kind, weight in STATEMENTS.items() for _ in range(weight)]
    if not depth:
        return st.tuples(st.sampled_from(kinds), seeds)
    body = st.lists(_statements(nesting, depth - 1), max_size=5)
    return st.sampled_from(kinds + nesting * 2).flatmap(
        lambda kind: st.tuples(st.just(kind), seeds, *[body] * NESTING.get(kind, 0))
    )


def for_all(strategy, check, count, series=0):
    """Call `check` on `count` examples, and shrink one that fails. A series is always the same."""
    # After ten examples Hypothesis spends most of its tries on near copies of earlier ones. A new
    # program finds more than a copy does, so the search starts afresh after every ten.
    for batch in range(0, count, 10):

        @seed(f"{series} {batch}")
        @settings(max_examples=min(10, count - batch), suppress_health_check=[HealthCheck.too_slow])
        @given(strategy)
        def test(example):
            check(example)

        test()


def examples(strategy, count, series=0):
    """Those that `for_all` would try."""
    found = []
    for_all(strategy, found.append, count, series)
    return found
