"""The cores, memory and shared memory that this process may use. A container may allow few."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replicasim._runtime.launch import environment
from replicasim._support.words import byte_size, counted
from replicasim.errors import LaunchError

_PROC = Path("/proc/self")
_SHARED_MEMORY = Path("/dev/shm")

# What a rank takes in /dev/shm. MPICH's is its own queues, and the segments of its UCX layer.
_OPEN_MPI_BYTES = 4 * 2**20 + 4096
_MPICH_BYTES = 2**20 + 16 * 1024
_UCX_BYTES = 4 * 2**20 + 128 * 1024
# The ranks of one machine start within this time of each other.
_START_SPREAD_SECONDS = 5

# For cgroup v2 and v1: the limit, the use, and the prefix of the counts that include subgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def allowed_cores() -> set[int]:
    """The cores that this process may run on. macOS cannot restrict them."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))


def cores() -> int:
    """How many cores this process and its children can keep busy."""
    count = len(allowed_cores())
    return min(count, cpu_quota() or count)


@contextmanager
def few_blas_threads() -> Iterator[None]:
    """For importing NumPy on a rank. OpenBLAS would start a spinning thread for every core.

    A rank's exact share of the cores is known only once MPI has started, and is at most this.
    """
    place, variable = environment.placement(), "OPENBLAS_NUM_THREADS"
    # OpenBLAS reads the other two only if its own is not set.
    chosen = {variable, "GOTO_NUM_THREADS", "OMP_NUM_THREADS"} & os.environ.keys()
    if chosen or not (place and place.local_size):
        yield
        return
    os.environ[variable] = str(max(1, (os.cpu_count() or 1) // place.local_size))
    try:
        yield
    finally:
        del os.environ[variable]


def cpu_quota() -> int | None:
    """The least quota, in cores, of this process's cgroups."""
    quotas = []
    for group in _cgroups("cpu"):
        for files in _CPU_FILES:
            # No limit is "max" in v2, and -1 in v1.
            with suppress(OSError, ValueError):
                quota, period = (int(word) for f in files for word in _words(group / f))
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def free_memory() -> int:
    import psutil

    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        for limit, used, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                left = int((group / limit).read_text()) - int((group / used).read_text())
                words = _words(group / "memory.stat")
                counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                # Cached files count as used, but the kernel drops them before it kills anything.
                cached = counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"]
                free = min(free, max(0, left + cached))
    return free


def shared_memory_settings(ranks: int, open_mpi: bool, started: bool = False) -> dict[str, str]:
    """Variables under which that many ranks fit in /dev/shm. MPI crashes when it is full.

    With `started`, the ranks are running, and some may have allocated their share already.
    """
    if not _SHARED_MEMORY.is_dir():
        return {}
    space = os.statvfs(_SHARED_MEMORY)
    free = space.f_bavail * space.f_frsize
    usual = ranks * (_OPEN_MPI_BYTES if open_mpi else _MPICH_BYTES + _UCX_BYTES)
    if started and usual > free:
        free += _new_segment_bytes()
    if usual <= free:
        return {}
    if open_mpi:
        import tempfile

        # The transport is "vader" up to version 4, and "sm" from 5.
        names = (f"OMPI_MCA_btl_{name}_backing_directory" for name in ("vader", "sm"))
        return {name: os.environ.get(name, tempfile.gettempdir()) for name in names}
    # Without its POSIX transport, UCX uses System V segments, which are not in /dev/shm.
    transports = os.environ.get("UCX_TLS", "^posix")
    names_posix = not {"posix", "sm", "shm", "mm", "all"}.isdisjoint(
        transports.lstrip("^").split(",")
    )
    needed = usual if names_posix != transports.startswith("^") else ranks * _MPICH_BYTES
    if needed > free:
        raise LaunchError(
            f"MPI needs {byte_size(needed)} of {_SHARED_MEMORY} for {counted(ranks, 'rank')}, but "
            f"{byte_size(free)} is free. In Docker, start the container with:\n"
            f"  --shm-size={math.ceil(2 * usual / 2**20)}m"
        )
    return {"UCX_TLS": transports}


def _new_segment_bytes() -> int:
    """The bytes that MPICH allocated since this rank started. One rank allocates for all."""
    import psutil

    started, taken = psutil.Process().create_time() - _START_SPREAD_SECONDS, 0
    for segment in _SHARED_MEMORY.glob("mpich_shm_*"):
        with suppress(OSError):
            if (status := segment.stat()).st_mtime >= started:
                taken += status.st_blocks * 512
    return taken


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those around it, whose limits all apply."""
    try:
        memberships, mounts = (
            os.fsdecode((_PROC / name).read_bytes()).splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    for membership in memberships:
        # In v2 the list of controllers is empty.
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for mount in mounts:
            _, _, _, root, folder, *_, kind, _, options = mount.split(" ")
            in_v1 = kind == "cgroup" and controller in options.split(",")
            if (in_v1 if controllers else kind == "cgroup2") and Path(path).is_relative_to(root):
                own = Path(path).relative_to(root)
                yield from (folder / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split()
