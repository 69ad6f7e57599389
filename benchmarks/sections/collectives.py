"""The time of one collective against mpi4py's, and of many small ones merged against unmerged."""

from collections.abc import Iterator

import click

from benchmarks.jobs.bare import KINDS, Bare
from benchmarks.processes import Side, mpi_ranks, replicasim_run, started
from benchmarks.results import Comparison
from benchmarks.rounds import get_ready, median_seconds
from benchmarks.settings import Settings
from benchmarks.turns import Request
from replicasim._support.words import byte_size

KIB, MIB = 2**10, 2**20
SIZES, QUICK_SIZES = (64, 4 * KIB, 64 * KIB, MIB, 8 * MIB, 64 * MIB), (64, MIB)
# For an all-reduce of 1 MiB or more.
TARGET = 1.1
SMALL_TENSORS, SMALL_BYTES = 64, 256


def measure(settings: Settings) -> Iterator[Comparison]:
    most_repeats = 50 if settings.quick else 500
    for replicas in settings.replicas:
        click.echo(f"Timing collectives on {replicas} replicas ...", err=True)
        launches = {
            "ours": replicasim_run("ours_collectives", replicas),
            "unmerged": replicasim_run("ours_collectives", replicas, "--no-merge"),
            "mpi4py": mpi_ranks("mpi_collectives", replicas),
        }
        with started(launches) as sides:
            get_ready(sides, Request(Bare(KINDS[0], replicas, SIZES[0], repeats=2), steps=1))
            for kind in KINDS:
                for nbytes in QUICK_SIZES if settings.quick else SIZES:
                    repeats = min(max(2, 32 * MIB // nbytes), most_repeats)
                    bare = Bare(kind, replicas, nbytes, repeats)
                    yield _compare(bare, sides, "mpi4py", settings.rounds)
                many = Bare(kind, replicas, SMALL_BYTES, most_repeats // 25, SMALL_TENSORS)
                yield _compare(many, sides, "unmerged", settings.rounds)


def _compare(bare: Bare, sides: dict[str, Side], baseline: str, rounds: int) -> Comparison:
    pair = {name: sides[name] for name in ("ours", baseline)}
    seconds = median_seconds(pair, Request(bare, steps=1), rounds)
    size = byte_size(bare.nbytes)
    return Comparison(
        f"{bare.kind}, {bare.replicas} replicas",
        size if bare.tensors == 1 else f"{bare.tensors} of {size}, merged",
        seconds["ours"] / bare.repeats,
        baseline,
        seconds[baseline] / bare.repeats,
        TARGET if bare.kind == "all-reduce" and bare.nbytes >= MIB else None,
    )
