"""How many mutations `compare` finds, of those that the oracle says change the results.

    python -m benchmarks.mutations.comparing [--dtype bf16] [--sample K] [--keep DIR] [PLAN ...]

The unmutated plans and the harmless mutations come first, and must agree over every step. Most
of the rest differ in their first step, so that is compared alone before all the steps are. A plan's
reference is captured once, and all runs share one pool of ranks. With --keep, a sweep can be
resumed, or judged again with nothing run. Empty that folder after a change outside the judge.
"""

import argparse
import pickle
import random
import re
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import replicasim as rs
from benchmarks.mutations import oracle, plans
from replicasim._compare.judge.graph import Graph
from replicasim._compare.judge.verdict import judge
from replicasim._compare.sessions.journal import observe
from replicasim._compare.sessions.replay import capture
from replicasim._support.garbage import collector_paused

listed = cache(plans.listed)


def train(plan, mutation, dtype):
    with plans.training(plan, mutation, dtype, rs.available_replicas()) as run:
        for batch in plans.batches():
            print("Loss {:.4f}, gradient norm {:.4f}".format(*run.step(batch)))


def captured(plan, mutation, dtype, replicas, steps, folder=None):
    file = folder and folder / f"{plan}-{mutation}-{dtype}-{replicas}-{steps}.pickle"
    if file and file.exists():
        return pickle.loads(file.read_bytes())
    (journal,), printed, _ = observe(partial(train, plan, mutation, dtype), replicas, steps, None)
    # Every plan has the same 16-bit constants, so each run can stand for the other.
    found = capture(journal, journal, steps, dropout=True)
    found.printed = printed
    if file:
        file.with_suffix(".part").write_bytes(pickle.dumps(found))
        file.with_suffix(".part").replace(file)
    return found


@cache
def unmutated(plan, dtype, replicas, steps, folder):
    return captured(plan, None, dtype, replicas, steps, folder)


def compared(plan, mutation, dtype, steps=plans.STEPS, folder=None):
    with collector_paused():
        subject = captured(plan, mutation, dtype, plans.REPLICAS, steps, folder)
        return judge(unmutated(plan, dtype, 1, steps, folder), subject, {}, every_line=False)


def recorded_as(letter, names):
    recorded = oracle.recorded()
    return [(p, number) for p in names for number, own in enumerate(recorded[p]) if own == letter]


def in_rounds(changing):
    """A seeded order in which each line's mutations are all tried before any is tried again.

    One line reduces every weight's gradient, so most mutations are much like another.
    """
    rounds, keyed = Counter(), []
    for plan, number in random.Random(0).sample(changing, len(changing)):
        mutation = listed(plan)[number]
        node = mutation.node
        sort = plan, mutation.kind, mutation.collective, str(node.source), node.op.over
        keyed.append((rounds[sort], plan, number))
        rounds[sort] += 1
    return [entry[1:] for entry in sorted(keyed, key=lambda entry: entry[0])]


def beside(plan, collective, folder):
    """The lines that make a collective's operand or read its result, in the unmutated plan."""
    graph = Graph(unmutated(plan, "fp32", plans.REPLICAS, 1, folder))
    site = str(collective.source), collective.op.label
    calls = [t for t in graph.order if (str(t.site.source), t.site.op) == site]
    return {str(t.site.source) for call in calls for t in (*call.parents, *graph.children[call])}


def naming(difference, plan, number, folder=None):
    """Whether the finding gives the mutated line.

    A program that lacks a collective has no such line. Those on each side of the gap stand for it.
    """
    mutation = listed(plan)[number]
    lines = {str(mutation.node.source)}
    if mutation.kind == "drop":
        lines |= beside(plan, mutation.node, folder)
    named, *others = re.findall(r"\w+\.py:\d+", str(replace(difference, stack=())))
    return "at its line" if named in lines else "mentions it" if lines & {*others} else "elsewhere"


def trials(names, dtype, count, folder):
    """For each: its plan, its number, the comparison, and what it is counted as."""
    for plan, number in [(p, None) for p in names] + recorded_as(oracle.HARMLESS, names):
        found = compared(plan, number, dtype, folder=folder)
        yield plan, number, found, ("unmutated" if number is None else "harmless",)
    for plan, number in in_rounds(recorded_as(oracle.CHANGES, names))[:count]:
        found = compared(plan, number, dtype, 1, folder)
        if found.verdict != "differ":
            found = compared(plan, number, dtype, folder=folder)
        is_found = found.verdict == "differ"
        where = naming(found.difference, plan, number, folder) if is_found else "missed"
        yield plan, number, found, (listed(plan)[number].kind, where)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plans", nargs="*", default=list(plans.PLANS), metavar="PLAN")
    parser.add_argument("--dtype", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="store and reuse the runs there")
    parser.add_argument("--sample", type=int, metavar="K", help="only K that change the results")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    counts = Counter()
    for plan, number, found, tags in trials(args.plans, args.dtype, args.sample, args.keep):
        counts[found.verdict, *tags] += 1
        said = " ".join(str(found.difference or "").split())
        mutation = "" if number is None else listed(plan)[number]
        print(plan, number, found.verdict, *tags, mutation, said, sep=" | ", flush=True)
    for tags, count in sorted(counts.items()):
        print(*tags, count, sep=": ")


if __name__ == "__main__":
    main()
