"""Measure the plan search.

python -m benchmarks.planning search       # the time to rank plans for Llama 3 70B on 512 H100s
python -m benchmarks.planning bounds 300   # the bounds against so many random compiled plans
"""

import argparse
import random
import sys
import time

import psutil

from benchmarks.sections.scale import LLAMA_70B
from replicasim import models, planning
from replicasim._cost.accelerator import built_in
from replicasim.planning._bounds import Bounds, least_for_products
from replicasim.planning._search import compiled_trial
from replicasim.planning._space import Job, families


def time_search(jobs):
    started = time.perf_counter()
    ranking = planning.search(LLAMA_70B, "h100", devices=512, global_batch=512, seq=8192, jobs=jobs)
    seconds, own = time.perf_counter() - started, psutil.Process()
    cpu = sum(sum(process.cpu_times()[:2]) for process in [own, *own.children()])
    print(f"{ranking}\n\n{seconds:.0f} s, and {cpu:.0f} CPU seconds in all processes")


def random_case(seed):
    """A job, a machine, a kind of overlap, and one of the job's plans with its family."""
    choose = random.Random(seed).choice
    family, experts = choose([("gpt", 0), ("llama", 0), ("llama", 0), ("llama", 4)])
    dropout = choose([0.0, 0.0, 0.1])
    config = models.Config(
        family=family,
        layers=choose([1, 2, 4, 5, 6]),
        hidden=choose([64, 1024, 4096, 8192]),
        heads=8,
        kv_heads=choose([2, 8]),
        vocab=choose([257, 32000, 128256]),
        positions=16384,
        experts=experts,
        tied=choose([False, True]),
        dropout=dropout,
        attention_dropout=dropout,
    )
    devices = choose([1, 2, 4, 8, 12, 16, 32])
    job = Job(config, devices, devices * choose([1, 2, 8]), choose([128, 2048, 8192]))
    pinned = {
        "dtype": choose(["bf16", "bf16", "fp16", "fp32"]),
        "reduce_dtype": choose([None, None, "bf16"]),
        "kernels": choose(["eager", "fused", "compiled"]),
        "attention": choose(["flash", "flash", "plain"]),
        "fused_loss": choose([False, True]),
        "micro_batch": [1, 2],
    }
    chosen = choose(families(job, pinned))
    machine = built_in()[choose(["h100", "a100-80gb", choose(sorted(built_in()))])]
    overlap = choose(["all", "all", "data", "model", "none"])
    return job, machine, overlap, chosen, choose(chosen.spreads)


def shares(seed):
    """Each bound of a random plan, as a share of the compiled figure. None may exceed 1."""
    job, machine, overlap, family, spread = random_case(seed)
    outlook = Bounds(job, family, machine, overlap).of(spread)
    trial = compiled_trial(job, machine, overlap, outlook.plan(job))
    found = {
        "products": least_for_products(job, family, machine) / trial.step_seconds,
        "time": outlook.least_seconds / trial.step_seconds,
        "memory": outlook.least_bytes / trial.peak_memory_bytes,
    }
    if family.base.recompute != "none":
        plain = family.without_recomputation()
        least = Bounds(job, plain, machine, overlap).of(spread).least_seconds
        found["time without recomputation"] = least / trial.step_seconds
    return found


def check_bounds(count):
    found, broken = {}, 0
    for seed in range(count):
        for name, share in shares(seed).items():
            found.setdefault(name, []).append(share)
            if share > 1:
                broken += 1
                print(f"Seed {seed}: the bound on {name} is {share:.4f} of the figure.", flush=True)
    for name, values in found.items():
        print(f"{name}: median {sorted(values)[len(values) // 2]:.3f}, greatest {max(values):.4f}")
    return broken


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["search", "bounds"])
    parser.add_argument("count", nargs="?", type=int, default=300)
    parser.add_argument("--jobs", type=int, help="the search's processes")
    args = parser.parse_args()
    sys.exit(time_search(args.jobs) if args.what == "search" else min(1, check_bounds(args.count)))
