"""Run every mutation, and record which of them change the results.

python -m benchmarks.mutations.oracle [PLAN ...]
"""

import json
import sys
from pathlib import Path

from benchmarks.mutations import plans
from replicasim.errors import ProgramError

_FILE = Path(__file__).with_name("verdicts.json")
CHANGES, HARMLESS, REFUSED = "C", "h", "r"


def verdict(plan, mutation, expected):
    """Whether the mutation changes the results, is harmless, or does not compile."""
    try:
        found = plans.results(plan, mutation)
    except ProgramError:
        return REFUSED
    return CHANGES if plans.differ(found, expected) else HARMLESS


def recorded():
    """For each plan, a letter for each mutation."""
    return json.loads(_FILE.read_text())["plans"]


def main():
    for plan in sys.argv[1:] or plans.PLANS:
        expected, count = plans.results(plan), len(plans.listed(plan))
        letters = "".join(verdict(plan, number, expected) for number in range(count))
        content = {"version": 1, "plans": recorded() | {plan: letters}}
        _FILE.write_text(json.dumps(content, indent=2) + "\n")
        print(plan, letters)


if __name__ == "__main__":
    main()
