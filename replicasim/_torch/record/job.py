"""Starting ranks that record a script, and collecting what they recorded."""

import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replicasim._runtime.launch import launcher, limits
from replicasim._support.files import replacing
from replicasim._support.source import Source
from replicasim._support.words import byte_size, counted, replica_list
from replicasim._torch.environment import torchrun_variables

# The private memory of a rank that has imported PyTorch.
RANK_BYTES = 250 * 2**20
RANK_MAIN = (sys.executable, "-P", "-m", "replicasim._torch.record.rank_main")
_FAKE_MAIN = (sys.executable, "-P", "-m", "replicasim._torch.record.fake_group")
REQUEST, WANTED = "request", "wanted-"
_GPUS_ON_A_MACHINE = 8


class NotRecorded(Exception):
    """Why there is no recording."""


class CallFault(Exception):
    """The ranks' calls do not match, or some would wait for ever."""

    def __init__(self, message: str, source: Source) -> None:
        super().__init__(message)
        self.source = source


@dataclass(frozen=True)
class Request:
    path: str
    args: Sequence[str]
    ranks: int
    # The script is stopped after so many steps.
    steps: int
    # Each rank's `Listener`, as "module:class", and the arguments that it is made with.
    listener: str
    arguments: tuple[Any, ...] = ()


def record(request: Request) -> list[Any]:
    """Run the script on real ranks, and return each one's result."""
    if (needed := request.ranks * RANK_BYTES) > (free := limits.free_memory()):
        raise NotRecorded(
            f"This runs the script on {counted(request.ranks, 'rank')}, which need at least "
            f"{byte_size(needed)}, but this machine has {byte_size(free)} free. Give a smaller -n."
        )
    library = launcher.library()
    settings = limits.shared_memory_settings(request.ranks, library.is_open_mpi)
    with folder_for(request) as folder:
        command = [*library.local_command(request.ranks), *RANK_MAIN, str(folder)]
        with started(command, settings) as process:
            code = process.wait()
        if faults := [load(file) for file in sorted(folder.glob("fault-*"))]:
            sources = [source for _, source in faults]
            # The call that the fewest ranks make is the likeliest to be the mistake.
            raise CallFault(faults[0][0], min(sources, key=sources.count))
        return results(folder, range(request.ranks), code)


def record_roles(request: Request) -> list[Any]:
    """Run rank 0 and the ranks that it needs, each alone, and return their results."""
    machines = machines_of(request.ranks)
    processes: dict[int, subprocess.Popen[bytes]] = {}
    with folder_for(request) as folder, ExitStack() as stack:
        while True:
            codes = [process.poll() for process in processes.values()]
            wanted = {0, *(int(f.name.removeprefix(WANTED)) for f in folder.glob(f"{WANTED}*"))}
            if any(codes) or (None not in codes and wanted == processes.keys()):
                return results(folder, sorted(processes), next(filter(None, codes), 0))
            for rank in wanted - processes.keys():
                if limits.free_memory() < 2 * RANK_BYTES:
                    raise NotRecorded(
                        f"Sends and receives join more than {counted(len(processes), 'rank')}, "
                        "and this machine has no memory to record another."
                    )
                settings = torchrun_variables(rank, machines) | {"MPI4PY_RC_INITIALIZE": "0"}
                command = [*_FAKE_MAIN, str(folder), str(rank)]
                processes[rank] = stack.enter_context(started(command, settings))
            time.sleep(0.05)


def machines_of(ranks: int) -> list[tuple[int, ...]]:
    """The ranks of each machine of an imagined cluster."""
    firsts = range(0, ranks, _GPUS_ON_A_MACHINE)
    return [tuple(range(first, min(ranks, first + _GPUS_ON_A_MACHINE))) for first in firsts]


@contextmanager
def folder_for(request: Request) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="replicasim-") as name:
        save(Path(name, REQUEST), request)
        yield Path(name)


@contextmanager
def started(command: Sequence[str], settings: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    sys.stdout.flush()
    environment = launcher.child_environment() | settings
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def results(folder: Path, ranks: Sequence[int], code: int) -> list[Any]:
    files = {rank: folder / f"result-{rank}" for rank in ranks}
    if code or not all(file.exists() for file in files.values()):
        raise NotRecorded(f"The script ended with exit code {code} before its steps were recorded.")
    found = {rank: load(file) for rank, file in files.items()}
    if idle := [rank for rank, (steps, _) in found.items() if not steps]:
        raise NotRecorded(
            f"The script ended without a training step on {replica_list(idle, 'rank')}. A step "
            "ends at the `step` of a torch.optim.Optimizer. If the script has none, call "
            "replicasim.torch.end_step() after each update."
        )
    return [result for _, result in found.values()]


def save(file: Path, value: object) -> None:
    with replacing(file) as draft:
        draft.write_bytes(pickle.dumps(value))


def load(file: Path) -> Any:
    return pickle.loads(file.read_bytes())
