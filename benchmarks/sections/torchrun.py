"""Unchanged PyTorch scripts under `replicasim run`, against `torchrun` on Gloo."""

import socket
import sys
from collections.abc import Iterator
from importlib.util import find_spec

import click

from benchmarks.processes import ROOT, Launch, started
from benchmarks.results import Comparison
from benchmarks.rounds import median_seconds
from benchmarks.settings import Settings
from benchmarks.turns import Request

# Their models are tiny, so that the calls take as large a share of a step as they ever do.
SCRIPTS = {
    "ddp": "DDP with no_sync",
    "fsdp_bfloat16": "FSDP2 in bfloat16",
    "sequence_parallel": "tensor and sequence parallel",
    "fsdp_with_tensor_parallel": "FSDP2 with tensor parallel",
    "pipeline": "1F1B pipeline",
    "megatron": "hand-written collectives",
    "llama": "transformers Llama",
}
# The counts that all the scripts can run on.
RANKS = (2, 4)
STEPS_A_TURN = 3


def measure(settings: Settings) -> Iterator[Comparison]:
    missing = [name for name in ("torch", "transformers") if not find_spec(name)]
    if missing:
        click.echo(f"Skipping PyTorch scripts. Run: pip install {' '.join(missing)}", err=True)
    for ranks in filter(RANKS.__contains__, settings.replicas):
        click.echo(f"Timing PyTorch scripts on {ranks} ranks ...", err=True)
        with started({} if missing else _launches(ranks)) as sides:
            for name, title in SCRIPTS.items():
                seconds = {}
                if sides:
                    # The first round, in which they start, is not timed.
                    median_seconds(sides, Request(name, steps=1), 1)
                    seconds = median_seconds(sides, Request(name, STEPS_A_TURN), settings.rounds)
                ours, theirs = seconds.get("ours"), seconds.get("torchrun")
                yield Comparison(f"{ranks} ranks", title, ours, "torchrun", theirs, target=1.0)


def _launches(ranks: int) -> dict[str, Launch]:
    script = str(ROOT / "benchmarks" / "sides" / "torch_scripts.py")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    ours = ["replicasim", "run", "--torch", "-n", str(ranks), script, "cuda"]
    theirs = ["torch.distributed.run", f"--nproc-per-node={ranks}", *address, script, "cpu"]
    return {
        name: Launch([[sys.executable, "-m", *command]], ranks)
        for name, command in {"ours": ours, "torchrun": theirs}.items()
    }
