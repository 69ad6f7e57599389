"""How this process was started, as far as can be told without starting MPI."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from replicasim._support.script_context import Launched, current

Launcher = Literal["Open MPI", "MPICH", "srun", "PMI", "PMIx", "PALS"]

# A rank's children inherit the launcher's variables. This one tells them that they are not ranks.
CLAIM_VARIABLE = "REPLICASIM_RANK_CLAIM"
# These distinguish a job from another that was started inside it.
_JOB_VARIABLES = ("PMIX_NAMESPACE", "PMI_PORT", "PALS_APID", "SLURM_JOB_ID", "SLURM_STEP_ID")


@dataclass
class Placement:
    """What a launcher's variables say of this process."""

    launcher: Launcher
    rank: int
    # Some launchers tell only MPI. It is then filled in when the package is imported.
    size: int | None
    # Among the ranks of this machine.
    local_rank: int | None = None
    local_size: int | None = None


def launched() -> Launched | None:
    """This process's place in an MPI job, or None if no launcher started it."""
    place = placement()
    return Launched(place.rank, place.size) if place and place.size else None


@cache
def placement() -> Placement | None:
    place = _read_placement()
    # A step of one task is how Slurm starts any program, which is then free to start its own ranks.
    if not place or (place.launcher == "srun" and place.size == 1):
        return None
    return place if _claim_rank(place.launcher) else None


def _read_placement() -> Placement | None:
    """Slurm comes last, because other launchers run inside its steps and pass its variables on."""
    env = os.environ

    def read(launcher: Launcher, rank: str, *others: str) -> Placement:
        size, *local = (int(env[name]) if name in env else None for name in others)
        return Placement(launcher, int(env[rank]), size, *local)

    if "OMPI_COMM_WORLD_RANK" in env:
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        return read("Open MPI", *(f"OMPI_COMM_WORLD_{name}" for name in names))
    if "MPI_LOCALNRANKS" in env and ("PMI_RANK" in env or "PMI_ID" in env):
        rank = "PMI_RANK" if "PMI_RANK" in env else "PMI_ID"
        return read("MPICH", rank, "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    # Slurm's plugins imitate the next three launchers.
    if "PALS_RANKID" in env and "mpi_cray_shasta" not in env.get("PALS_SPOOL_DIR", ""):
        return read("PALS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
    if "PMIX_RANK" in env and not env.get("PMIX_NAMESPACE", "").startswith("slurm.pmix."):
        return Placement("PMIx", int(env["PMIX_RANK"]), None)
    in_step = "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env
    if "PMI_RANK" in env and not (in_step and env.get("PMI_SIZE") == env["SLURM_STEP_NUM_TASKS"]):
        return read("PMI", "PMI_RANK", "PMI_SIZE")
    if in_step and not _alone_in_step():
        place = read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        place.local_size = env.get("SLURM_GTIDS", "").count(",") + 1
        return place
    return None


def _alone_in_step() -> bool:
    """Whether the other tasks that Slurm's variables count are not running this script."""
    import psutil

    # Of the tasks of `srun -n 4 --pty bash`, one has the terminal, and the others have ended.
    if not has_process_manager() and psutil.Process().terminal():
        return True
    # A batch script inherits the variables of the step that submitted it. Only the title of the
    # daemon above it, such as "slurmstepd: [7.batch]", tells it from a task.
    with suppress(KeyError, psutil.Error):
        daemon = psutil.Process(int(os.environ["SLURM_TASK_PID"])).parent()
        return daemon is not None and ".batch" in " ".join(daemon.cmdline())
    return False


def has_process_manager() -> bool:
    """Whether the launcher offers MPI a way to find the other ranks. A plain `srun` does not."""
    return any(name in os.environ for name in ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID"))


def _claim_rank(launcher: Launcher) -> bool:
    """Whether the launcher's variables are meant for this process, and not for an ancestor."""
    job = [os.environ.get(name, "") for name in _JOB_VARIABLES]
    if "PMI_FD" in os.environ:
        connection = Path("/dev/fd", os.environ["PMI_FD"])
        if connection.is_socket():
            job.append(str(connection.stat().st_ino))
        elif launcher not in ("Open MPI", "PMIx"):
            # The socket was not inherited, so this is a rank's child, even if no claim was made.
            return False
    own_pid, own_job = str(os.getpid()), ",".join(job)
    pid, _, claimed_job = os.environ.get(CLAIM_VARIABLE, "").partition(" ")
    if claimed_job == own_job and pid != own_pid:
        return False
    os.environ[CLAIM_VARIABLE] = f"{own_pid} {own_job}"
    return True


def speaks() -> bool:
    """Whether this copy of the script prints the messages that every copy would print."""
    copy = current().instance
    return copy is None or copy.rank == 0


def first_on_machine() -> bool:
    """Whether this is its machine's first rank, which reports errors that all its ranks share."""
    place = placement()
    return not place or (place.rank if place.local_rank is None else place.local_rank) == 0
