"""Building, compiling and checking the built-in transformer at the size of real runs."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator

import click
import psutil

import replicasim as rs
from benchmarks.processes import ROOT, BenchmarkError
from benchmarks.results import Comparison
from benchmarks.settings import Settings
from replicasim import models

BUDGET_SECONDS, BUDGET_BYTES = 30.0, 2**30

LLAMA_70B = models.Config(
    family="llama",
    layers=80,
    hidden=8192,
    heads=64,
    kv_heads=8,
    ffn=28672,
    vocab=128256,
    positions=8192,
)
GPT_1T = models.Config(family="gpt", layers=128, hidden=25600, heads=160, vocab=51200)
_SHARED = {"global_batch": 512, "tp": 8, "sequence_parallel": True, "dtype": "bf16"}
CASES = {
    "Llama 70B, 512 replicas, ZeRO 3": (
        LLAMA_70B,
        models.Plan(dp=64, zero=3, recompute="full", **_SHARED),
    ),
    "Llama 70B, 512 replicas, 4 stages": (
        LLAMA_70B,
        models.Plan(pp=4, dp=16, zero=1, kernels="fused", **_SHARED),
    ),
    "128 layers, 64 stages, 512 micro-batches": (
        GPT_1T,
        models.Plan(pp=64, recompute="selective", attention="plain", kernels="fused", **_SHARED),
    ),
}


def measure(settings: Settings) -> Iterator[Comparison]:
    for case in CASES:
        click.echo(f"Compiling {case} ...", err=True)
        # A process for each, so that the peak of memory is its own.
        command, start = [sys.executable, "-m", __name__, case], time.perf_counter()
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
        seconds = time.perf_counter() - start
        if result.returncode:
            raise BenchmarkError(f"{case} failed:\n{result.stderr}")
        yield Comparison(case, "compile and check", seconds, "budget", BUDGET_SECONDS, 1.0)
        peak = json.loads(result.stdout)
        yield Comparison(case, "peak resident", peak, "budget", BUDGET_BYTES, 1.0, "bytes")


def compile_and_check(config: models.Config, plan: models.Plan) -> None:
    training = models.Training(models.Model.random(config), plan, config.positions)
    if findings := rs.compile(training.ir, training.options).findings():
        sys.exit(str(findings[0]))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024))


if __name__ == "__main__":
    compile_and_check(*CASES[sys.argv[1]])
