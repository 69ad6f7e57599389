"""The time of a training step, for replicasim and for each peer."""

from collections.abc import Iterator
from typing import NamedTuple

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
from benchmarks.rounds import FIRST_TOLERANCE, get_ready, median_seconds, warn_unless_asleep
from benchmarks.settings import Settings, is_installed
from benchmarks.turns import Request

STRICT_STEPS = 3
# Other ways to run replicasim, whose time is divided by ours. For a peer it is the other way up.
VARIANTS = ("self-started", "unmerged")


class Contest(NamedTuple):
    # Long enough for the kernel to spread ranks that have just woken over the cores.
    steps_a_turn: int
    # The peers that have this job, besides the variants.
    peers: tuple[str, ...]
    # The largest ratio that meets the target, by replica count and peer.
    targets: dict[int, dict[str, float]]
    # Of the losses in the first steps.
    tolerance: float = FIRST_TOLERANCE


CONTESTS = {
    "deep": Contest(
        80,
        ("hand-written", "torch", "jax"),
        {
            2: {"hand-written": 0.9},
            4: {"self-started": 1.2, "hand-written": 0.9, "torch": 0.25, "jax": 0.4},
        },
    ),
    "wide": Contest(
        10,
        ("hand-written", "torch", "jax"),
        {2: {"hand-written": 1.0}, 4: {"hand-written": 1.0, "torch": 0.5, "jax": 1.0}},
    ),
    "transformer": Contest(6, ("torch", "jax"), {4: {"torch": 1.0, "jax": 1.5}}),
    "llama-float32": Contest(6, ("torch",), {4: {"torch": 0.7}}),
    "llama-bfloat16": Contest(6, ("torch",), {4: {"torch": 0.7}}, tolerance=1e-3),
}


def measure(job: str, settings: Settings) -> Iterator[Comparison]:
    contest = CONTESTS[job]
    peers = [peer for peer in settings.peers if peer in VARIANTS + contest.peers]
    present = ["ours", *filter(is_installed, peers)]
    steps = 2 if settings.quick else contest.steps_a_turn
    for replicas in settings.replicas:
        case = f"{replicas} replicas"
        click.echo(f"Timing {job} on {case} ...", err=True)
        request = Request((job, replicas), steps)
        with started({name: launches(replicas)[name] for name in present}) as sides:
            get_ready(sides, Request((job, replicas), min(steps, STRICT_STEPS)), contest.tolerance)
            warn_unless_asleep(sides)
            seconds = median_seconds(sides, request, settings.rounds)
        for peer in peers:
            pair = ("ours", seconds["ours"]), (peer, seconds.get(peer))
            subject, baseline = reversed(pair) if peer in VARIANTS else pair
            target = contest.targets.get(replicas, {}).get(peer)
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
