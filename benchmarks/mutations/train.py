"""Train one plan with one mutation, as a script that every command can take.

    python -m benchmarks.mutations.train tp-dp --list
    replicasim check -n 4 benchmarks/mutations/train.py tp-dp --mutation 3

On one replica it trains the same model on the same batches, with no plan and no mutation.
"""

import argparse
import sys
from pathlib import Path

import replicasim as rs

# Run by its path, a script sees only its own folder.
sys.path.insert(0, str(Path(__file__).parents[2]))
from benchmarks.mutations import plans


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plan", choices=plans.PLANS)
    parser.add_argument("--mutation", type=int, help="its number; by default there is none")
    parser.add_argument("--dtype", default="fp32", choices=("fp32", "bf16"))
    parser.add_argument("--list", action="store_true", help="print the mutations, and stop")
    args = parser.parse_args()
    if args.list:
        for number, mutation in enumerate(plans.listed(args.plan)):
            print(number, mutation)
        return
    replicas = rs.available_replicas(plans.REPLICAS)
    with plans.training(args.plan, args.mutation, args.dtype, replicas) as run:
        for batch in plans.batches():
            print("Loss {:.4f}, gradient norm {:.4f}".format(*run.step(batch)))


if __name__ == "__main__":
    main()
