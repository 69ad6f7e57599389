"""Which MPI library mpi4py uses, and the `mpiexec` that belongs to it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from replicasim._runtime.control import shipping
from replicasim._runtime.launch import environment
from replicasim.errors import LaunchError

# What a launcher tells its ranks. A job started from inside another must not inherit it.
_RANK_PREFIXES = (
    "PMI_",
    "PMIX_",
    "HYDI_",
    "MPI_LOCAL",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_orte",
    "OMPI_MCA_ess",
    "OMPI_MCA_pmix",
    "OMPI_UNIVERSE_SIZE",
    "PRTE_",
    "PALS_",
    "SLURM_STEP_",
    environment.CLAIM_VARIABLE,
)


@dataclass(frozen=True)
class Library:
    vendor: str
    path: Path

    @property
    def is_open_mpi(self) -> bool:
        return self.vendor == "Open MPI"

    @property
    def mpiexec(self) -> str:
        """The launcher beside the library, or as Debian names it, or else the one on the PATH."""
        beside = str(self.path.parent.parent / "bin" / "mpiexec")
        debian = "mpiexec.openmpi" if self.is_open_mpi else "mpiexec.mpich"
        in_system = beside.startswith(("/usr/bin/", "/bin/"))
        names = (debian, beside, "mpiexec") if in_system else (beside, debian, "mpiexec")
        found = next(filter(None, map(shutil.which, names)), None)
        if not found:
            raise LaunchError(
                f"mpi4py uses {self.vendor} ({self.path}), but its mpiexec is neither beside it "
                "nor on the PATH."
            )
        return found

    def local_command(self, ranks: int) -> list[str]:
        """The command that starts that many ranks on this machine, however few cores it has."""
        if not self.is_open_mpi:
            return [self.mpiexec, "-launcher", "fork", "-hosts", "localhost", "-n", str(ranks)]
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        here = ["--host", f"localhost:{ranks}", "--oversubscribe", "--bind-to", "none"]
        # Told of a slot for each rank, Open MPI would otherwise spin on cores that others need.
        yields = ["--mca", "mpi_yield_when_idle", "1"]
        return [self.mpiexec, *as_root, *here, *yields, "-n", str(ranks)]


@cache
def library() -> Library:
    """Find the library in a subprocess, so that this process can still choose how MPI starts."""
    probe = [sys.executable, "-P", str(Path(__file__).with_name("probe.py"))]
    result = subprocess.run(
        probe, capture_output=True, text=True, env=child_environment(), check=False
    )
    if result.returncode:
        raise no_library(result.stderr)
    vendor, path = json.loads(result.stdout.splitlines()[-1])
    return Library(vendor, Path(path))


def no_library(detail: object) -> LaunchError:
    python = shlex.quote(sys.executable)
    cause = str(detail).strip().splitlines()[-1:] or [""]
    return LaunchError(
        "mpi4py could not load an MPI library. Install one with:\n"
        f"  {python} -m pip install mpich\n"
        f"or name your own in MPI4PY_LIBMPI. It reported: {cause[0]}"
    )


def outside_job() -> dict[str, str]:
    """This process's environment, without its place in any job."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith(_RANK_PREFIXES)
    }


def child_environment() -> dict[str, str]:
    """The environment for a new Python process outside any job, with this one's packages."""
    package_home = str(Path(__file__).parents[3])
    paths = [os.environ.get("PYTHONPATH"), package_home, *shipping.library_folders()]
    return outside_job() | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def relaunch_command(ranks: int | None, *launcher: str) -> str:
    """The command that started this process, as it would be typed for that many ranks."""
    python, *arguments = sys.orig_argv
    if shutil.which(Path(python).name) == sys.executable:
        python = Path(python).name
    return shlex.join([*(launcher or ["mpirun"]), "-n", str(ranks or "N"), python, *arguments])


def wrong_launcher(place: environment.Placement) -> LaunchError:
    found = library()
    if place.launcher == "srun":
        cause = "srun started this job without the plugin for the MPI that mpi4py uses"
        launcher = ["srun", "--mpi=pmix" if found.is_open_mpi else "--mpi=pmi2"]
    else:
        cause = "This job was started by the launcher of another MPI than the one that mpi4py uses"
        launcher = [found.mpiexec]
    return LaunchError(
        f"{cause}, {found.vendor} ({found.path}). Start it with:\n"
        f"  {relaunch_command(place.size, *launcher)}"
    )
