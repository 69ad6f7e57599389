"""How this process was started, as far as can be told without starting MPI."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

# The variables that give a rank and the rank count: Open MPI's; MPICH's and Slurm's PMI-2; and
# Slurm's PMIx, which has no count of its own.
_RANK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
)


class Launched(NamedTuple):
    rank: int
    size: int


@cache
def launched() -> Launched | None:
    """This process's place in an MPI job, or None if no launcher started it."""
    # A rank's child inherits its variables, but not its line to the launcher.
    if "PMI_FD" in os.environ and not Path("/dev/fd", os.environ["PMI_FD"]).is_socket():
        return None
    for rank, size in _RANK_VARIABLES:
        if rank in os.environ and size in os.environ:
            return Launched(int(os.environ[rank]), int(os.environ[size]))
    return None


@dataclass
class CommandLine:
    """What the `replicasim` command decided for the script that it runs."""

    replicas: int | None = None
    # Whether the script has asked for that count.
    replicas_read: bool = False
    # Only rank 0 runs the script. Otherwise, under a launcher, every rank does.
    single_host: bool = False
    # Settings that win over a session's own `Options`.
    overrides: dict[str, Any] = field(default_factory=dict)


command_line = CommandLine()


def instance() -> Launched | None:
    """This process's place among the script's copies, when a launcher runs one on each rank."""
    return None if command_line.single_host else launched()


def speaks() -> bool:
    """Whether this is the one copy of the script that prints what all of them would."""
    copy = instance()
    return copy is None or copy.rank == 0


def first_on_machine() -> bool:
    """Whether this is the rank that reports a fault which strikes all those of its machine."""
    variables = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    job = launched()
    return (
        not job or next((int(os.environ[v]) for v in variables if v in os.environ), job.rank) == 0
    )


def available_replicas(default: int = 1) -> int:
    """The replica count that `-n` or the launcher gave, or else `default`."""
    command_line.replicas_read = True
    job = launched()
    return command_line.replicas or (job.size if job else default)
