"""Starting the sides, giving each a turn, and ending them."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.turns import Request, Turn
from replicasim._runtime.launch.launcher import library, outside_job

ROOT = Path(__file__).parents[1]
# The longest that a side may take to start or to finish a turn, and a command to run.
TIMEOUT_SECONDS = 300
_EXIT_SECONDS = 5


class BenchmarkError(Exception):
    """A side failed, or its results are not the others'."""


class Launch(NamedTuple):
    """Commands that lack only the harness's address, and how many processes will call it."""

    commands: list[list[str]]
    callers: int = 1


def one_process(side: str) -> Launch:
    return Launch([[sys.executable, "-m", f"benchmarks.sides.{side}"]])


def separate_ranks(side: str, ranks: int) -> Launch:
    """For a side that needs no launcher. It finds its place in RANK and WORLD_SIZE."""
    (command,) = one_process(side).commands
    places = (["env", f"RANK={rank}", f"WORLD_SIZE={ranks}"] for rank in range(ranks))
    return Launch([place + command for place in places], ranks)


def mpi_ranks(side: str, ranks: int) -> Launch:
    # Under `-m mpi4py`, an exception on one rank ends them all.
    python = [sys.executable, "-m", "mpi4py", "-m", f"benchmarks.sides.{side}"]
    return Launch([library().local_command(ranks) + python], ranks)


def replicasim_run(side: str, ranks: int, *flags: str) -> Launch:
    script = str(ROOT / "benchmarks" / "sides" / f"{side}.py")
    python = [sys.executable, "-m", "replicasim", "run", *flags, script]
    return Launch([library().local_command(ranks) + python])


class Side:
    """Running processes that sleep between turns."""

    def __init__(self, name: str, launch: Launch, resources: ExitStack) -> None:
        self.name, self._callers = name, launch.callers
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        address, self._log = str(folder / "line"), folder / "log"
        self._listener = resources.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(address)
        self._listener.listen(launch.callers)
        self._lines: list[Connection] = []
        self._children = [
            resources.enter_context(_child([*command, address], self._log))
            for command in launch.commands
        ]
        resources.callback(self._dismiss)

    def turn(self, request: Request) -> Turn:
        """The slowest process's time, and the mean of their results."""
        while len(self._lines) < self._callers:
            self._wait_for(self._listener)
            self._lines.append(Connection(self._listener.accept()[0].detach()))
        try:
            for line in self._lines:
                line.send(request)
            turns = [self._wait_for(line).recv() for line in self._lines]
        except (EOFError, OSError):
            self._dismiss()
            raise _failure(self.name, "hung up", self._log) from None
        seconds, results = zip(*turns, strict=True)
        return Turn(max(seconds), statistics.fmean(results))

    def processes(self) -> list[psutil.Process]:
        return [process for child in self._children for process in _family(child)]

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def _wait_for(self, source):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not wait([source], timeout=1):
            if any(child.poll() is not None for child in self._children):
                raise _failure(self.name, "ended early", self._log)
            if time.monotonic() > deadline:
                raise _failure(self.name, f"gave no answer in {TIMEOUT_SECONDS} s", self._log)
        return source

    def _dismiss(self) -> None:
        """Hang up and allow a moment to leave in good order. Whatever stays is killed."""
        processes = self.processes()
        for line in (self._listener, *self._lines):
            line.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            for child in self._children:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(max(0, deadline - time.monotonic()))
        finally:
            _kill(processes)


@contextmanager
def started(launches: dict[str, Launch]) -> Iterator[dict[str, Side]]:
    """Start these sides, and end all their processes afterwards, whatever happens."""
    with ExitStack() as resources:
        yield {name: Side(name, launch, resources) for name, launch in launches.items()}


def seconds_to_run(command: Sequence[str]) -> float:
    with tempfile.NamedTemporaryFile() as file:
        log, start = Path(file.name), time.perf_counter()
        with _child(command, log) as child:
            # `wait` with a timeout would poll, and so round the time up by as much as 50 ms.
            waiting = threading.Thread(target=child.wait, daemon=True)
            waiting.start()
            waiting.join(TIMEOUT_SECONDS)
            if waiting.is_alive():
                raise _failure(" ".join(command), f"took over {TIMEOUT_SECONDS} s", log)
            if code := child.returncode:
                raise _failure(" ".join(command), f"ended with exit code {code}", log)
            return time.perf_counter() - start


@contextmanager
def _child(command: Sequence[str], log: Path) -> Iterator[subprocess.Popen]:
    environment = outside_job()
    paths = filter(None, [str(ROOT), environment.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    with log.open("ab") as output:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        yield child
    finally:
        _kill(_family(child))
        child.wait()


def _family(child: subprocess.Popen) -> list[psutil.Process]:
    # By descent, since launchers put their ranks in process groups of their own.
    if child.poll() is not None:
        return []
    process = psutil.Process(child.pid)
    return [process, *process.children(recursive=True)]


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _failure(name: str, what: str, log: Path) -> BenchmarkError:
    output = log.read_text(errors="replace").splitlines()[-30:]
    return BenchmarkError("\n".join([f"'{name}' {what}.", *output]))
