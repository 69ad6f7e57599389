"""The time of a training step, for replicasim and for each peer."""

from collections.abc import Iterator

import click

from benchmarks.processes import (
    Launch,
    mpi_ranks,
    one_process,
    replicasim_run,
    separate_ranks,
    started,
)
from benchmarks.results import Comparison
from benchmarks.rounds import get_ready, median_seconds, warn_unless_asleep
from benchmarks.settings import Settings, is_installed
from benchmarks.turns import Request

# Long enough for the kernel to spread ranks that have just woken over the cores.
STEPS_A_TURN = {"deep": 80, "wide": 10, "transformer": 6}
STRICT_STEPS = 3
# Other ways to run replicasim, whose time is divided by ours. For a peer it is the other way up.
VARIANTS = ("self-started", "unmerged")
TARGET_REPLICAS = 4
TARGETS = {
    "deep": {"self-started": 1.2, "hand-written": 1.25, "torch": 0.25, "jax": 0.4},
    "wide": {"hand-written": 1.0, "torch": 0.5, "jax": 1.0},
    "transformer": {"torch": 1.0, "jax": 1.5},
}


def measure(job: str, settings: Settings) -> Iterator[Comparison]:
    peers = [peer for peer in settings.peers if (job, peer) != ("transformer", "hand-written")]
    present = ["ours", *filter(is_installed, peers)]
    steps = 2 if settings.quick else STEPS_A_TURN[job]
    for replicas in settings.replicas:
        case = f"{replicas} replicas"
        click.echo(f"Timing {job} on {case} ...", err=True)
        request = Request((job, replicas), steps)
        with started({name: launches(replicas)[name] for name in present}) as sides:
            get_ready(sides, Request((job, replicas), min(steps, STRICT_STEPS)))
            warn_unless_asleep(sides)
            seconds = median_seconds(sides, request, settings.rounds)
        for peer in peers:
            pair = ("ours", seconds["ours"]), (peer, seconds.get(peer))
            subject, baseline = reversed(pair) if peer in VARIANTS else pair
            target = TARGETS[job].get(peer) if replicas == TARGET_REPLICAS else None
            yield Comparison(case, *subject, *baseline, target)


def launches(replicas: int) -> dict[str, Launch]:
    return {
        "ours": replicasim_run("ours", replicas),
        "self-started": one_process("ours"),
        "unmerged": replicasim_run("ours", replicas, "--no-merge"),
        "hand-written": mpi_ranks("hand_written", replicas),
        "torch": separate_ranks("torch_ddp", replicas),
        "jax": one_process("jax_shard_map"),
    }
