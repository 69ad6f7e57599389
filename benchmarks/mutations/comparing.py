"""How many mutations `compare` finds, of those that the oracle says change the results.

    python -m benchmarks.mutations.comparing [--dtype bf16] [--sample K] [PLAN ...]

The mutations come in a seeded random order, so the first K are a fair sample. A plan's reference
is captured once, and all runs share one pool of ranks.
"""

import argparse
import random
from collections import Counter
from functools import cache, partial

import replicasim as rs
from benchmarks.mutations import oracle, plans
from replicasim._compare.judge.verdict import judge
from replicasim._compare.sessions.journal import observe
from replicasim._compare.sessions.replay import capture


def train(plan, mutation, dtype):
    with plans.training(plan, mutation, dtype, rs.available_replicas()) as run:
        for batch in plans.batches():
            print("Loss {:.4f}, gradient norm {:.4f}".format(*run.step(batch)))


def captured(plan, mutation, dtype, replicas):
    (journal,), printed = observe(
        partial(train, plan, mutation, dtype), replicas, plans.STEPS, None
    )
    # Every plan has the same 16-bit constants, so each run can stand for the other.
    found = capture(journal, journal, plans.STEPS, dropout=True)
    found.printed = printed
    return found


@cache
def reference(plan, dtype):
    return captured(plan, None, dtype, 1)


def compared(plan, mutation, dtype):
    subject = captured(plan, mutation, dtype, plans.REPLICAS)
    return judge(reference(plan, dtype), subject, {}, every_line=False)


def shuffled(names):
    """Each mutation that compiles, with the oracle's letter for it."""
    recorded = oracle.recorded()
    every = [
        (plan, number, letter)
        for plan in names
        for number, letter in enumerate(recorded[plan])
        if letter != oracle.REFUSED
    ]
    return random.Random(0).sample(every, len(every))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plans", nargs="*", default=list(plans.PLANS), metavar="PLAN")
    parser.add_argument("--dtype", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--sample", type=int, metavar="K", help="only the first K mutations")
    args = parser.parse_args()
    kinds = {None: "unmutated", oracle.CHANGES: "changes the results", oracle.HARMLESS: "harmless"}
    cases = [(plan, None, None) for plan in args.plans] + shuffled(args.plans)[: args.sample]
    counts = Counter()
    for plan, number, letter in cases:
        found = compared(plan, number, args.dtype)
        counts[kinds[letter], found.verdict] += 1
        first = str(found.difference or "").partition("\n")[0]
        print(plan, number, kinds[letter], found.verdict, first, sep=" | ", flush=True)
    for (kind, verdict), count in sorted(counts.items()):
        print(f"{kind}: {verdict}: {count}")


if __name__ == "__main__":
    main()
