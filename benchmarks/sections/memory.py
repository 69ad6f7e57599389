"""What a rank holds for the wide job's weights and Adam state, sharded against unsharded."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.jobs import adam
from benchmarks.processes import Side, replicasim_run, started
from benchmarks.results import Comparison
from benchmarks.rounds import FIRST_TOLERANCE, check_agreement
from benchmarks.settings import Settings
from benchmarks.turns import Request
from replicasim import Options
from replicasim._passes.pipeline import compile_ir

REPLICAS, TARGET = 8, 0.2


def measure(settings: Settings) -> Iterator[Comparison]:
    kept, peak, losses = {}, {}, {}
    for name, sharded in (("sharded", True), ("unsharded", False)):
        program = compile_ir(adam.build(REPLICAS, sharded).ir, Options()).program
        kept[name] = program.memory.persistent_bytes
        with started({name: replicasim_run("ours_adam", REPLICAS)}) as sides:
            losses[name] = sides[name].turn(Request((REPLICAS, sharded), steps=2)).result
            peak[name] = _peak_bytes(sides[name]) if psutil.LINUX else None
    check_agreement(losses, FIRST_TOLERANCE)

    for what, sizes, target in (("kept between runs", kept, TARGET), ("peak resident", peak, None)):
        case = f"{what}, {REPLICAS} replicas"
        yield Comparison(
            case, "sharded", sizes["sharded"], "unsharded", sizes["unsharded"], target, "bytes"
        )


def _peak_bytes(side: Side) -> int:
    """The most that any rank but the host has had in memory, Python and its libraries included."""
    peaks = []
    for process in side.processes():
        variables = process.environ()
        if int(variables.get("PMI_RANK", variables.get("OMPI_COMM_WORLD_RANK", 0))):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks.append(int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024)
    return max(peaks)
