"""Count the mutations that `check` finds.

python -m benchmarks.mutations.checking [--dtype bf16] [--missed] [PLAN ...]
"""

import argparse
from collections import Counter

import replicasim as rs
from benchmarks.mutations import oracle, plans


def faults(plan, mutation=None, dtype="fp32"):
    run = plans.training(plan, mutation, dtype)
    return [finding for finding in rs.check(run.ir, options=run.options) if finding.is_fault]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plans", nargs="*", default=list(plans.PLANS))
    parser.add_argument("--dtype", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--missed", action="store_true", help="list the mutations not found")
    args = parser.parse_args()
    verdicts, harmful, found, others = oracle.recorded(), Counter(), Counter(), Counter()
    for plan in args.plans:
        others["unmutated plans with a fault"] += bool(faults(plan, dtype=args.dtype))
        for number, mutation in enumerate(plans.listed(plan)):
            if verdicts[plan][number] == oracle.REFUSED:
                others["mutations that do not compile"] += 1
                continue
            is_found = bool(faults(plan, number, args.dtype))
            if verdicts[plan][number] == oracle.HARMLESS:
                others["harmless mutations"] += 1
                others["harmless mutations with a fault"] += is_found
                continue
            harmful[kind := (mutation.kind, mutation.collective)] += 1
            found[kind] += is_found
            if args.missed and not is_found:
                print("Missed:", plan, number, mutation)
    for kind in sorted(harmful):
        print(f"{' '.join(kind)}: {found[kind]} of {harmful[kind]}")
    print(f"Found {found.total()} of the {harmful.total()} mutations that change the results.")
    for what, count in others.items():
        print(f"{what.capitalize()}: {count}")


if __name__ == "__main__":
    main()
