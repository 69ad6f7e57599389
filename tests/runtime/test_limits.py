"""A container's limits on cores, memory and /dev/shm, and a long temporary folder."""

import os
import shutil
import sys

import pytest

from replicasim._runtime.launch import limits, start
from replicasim.errors import LaunchError
from tests.processes import CLI, execute, mounting, mpirun, write_script
from tests.runtime.test_launchers import COUNTING

MiB = 2**20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lays out the kernel's files for a process in the group `path`, with `root` mounted."""

    def lay_out(version, groups, path="/job/step/task", root="/"):
        mounted = tmp_path / "mounted"
        names, kind = ("", "cgroup2 none rw") if version == 2 else (both, f"cgroup none rw,{both}")
        (tmp_path / "cgroup").write_text(f"7:pids:/other\n0:{names}:{path}\n")
        (tmp_path / "mountinfo").write_text(
            f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 {root} {mounted} rw shared:4 - {kind}\n"
        )
        for group, files in groups.items():
            (mounted / group).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (mounted / group / name).write_text(f"{value}\n")
        monkeypatch.setattr(limits, "_PROC", tmp_path)

    both = "cpu,cpuacct,memory"
    return lay_out


def group(version, cores=None, limit=None, used=0, cached=0):
    """A group's files, with the limit and the use in MiB."""
    half = cached * MiB // 2
    if version == 2:
        return {
            "cpu.max": f"{int(cores * 100_000) if cores else 'max'} 100000",
            "memory.max": limit * MiB if limit else "max",
            "memory.current": used * MiB,
            "memory.stat": f"anon 1\nactive_file {half}\ninactive_file {half}",
        }
    return {
        "cpu.cfs_quota_us": int(cores * 100_000) if cores else -1,
        "cpu.cfs_period_us": 100_000,
        "memory.limit_in_bytes": limit * MiB if limit else 2**63 - 4096,
        "memory.usage_in_bytes": used * MiB,
        "memory.stat": f"active_file 0\ntotal_active_file {half}\ntotal_inactive_file {half}",
    }


each_version = pytest.mark.parametrize("version", [1, 2])


@each_version
def test_the_tightest_enclosing_group_counts(cgroups, version):
    groups = {
        "": group(version, cores=8, limit=400),
        "job": group(version, cores=2.5, limit=300, used=250, cached=20),
        "job/step": group(version, limit=200, used=10),
        "job/step/task": group(version),
        "other": group(version, cores=1, limit=1),
    }
    cgroups(version, groups)
    assert (limits.cpu_quota(), limits.free_memory()) == (3, 70 * MiB)


@each_version
def test_a_container_sees_its_own_group_as_the_root(cgroups, version):
    cgroups(version, {"": group(version, cores=0.5, limit=64)}, "/docker/abc", "/docker/abc")
    assert (limits.cores(), limits.free_memory()) == (1, 64 * MiB)
    with pytest.raises(LaunchError, match=r"64 replicas need about .* 64(\.0)? MiB free"):
        start.check_launchable(64)


@each_version
def test_groups_without_limits_limit_nothing(cgroups, version):
    cgroups(version, {"": group(version), "job": {}})
    assert limits.cpu_quota() is None
    assert limits.free_memory() > 400 * MiB


def with_shared_memory(size, way, script):
    """Run four ranks with a /dev/shm of that size, then list what they left there."""
    run = [*CLI, "run", "-n", 4] if way == "pool" else [*mpirun(4), *CLI, "run"]
    listing = ["sh", "-c", '"$@"; code=$?; ls /dev/shm; exit $code', "sh"]
    small = mounting(["-t", "tmpfs", "-o", f"size={size}", "none", "/dev/shm"])
    return execute(*small, *listing, *run, script, timeout=60)


@pytest.mark.parametrize("way", ["pool", "mpirun"])
def test_ranks_run_in_a_small_dev_shm(tmp_path, way):
    result = with_shared_memory("4160k", way, write_script(tmp_path, COUNTING))
    assert (result.stdout, result.stderr) == (f"4 {way == 'mpirun'}\n", "")


@pytest.mark.parametrize("way", ["pool", "mpirun"])
@pytest.mark.mpich  # Open MPI needs no /dev/shm.
def test_too_small_a_dev_shm_names_the_flag(tmp_path, way):
    result = with_shared_memory("3m", way, write_script(tmp_path, COUNTING))
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("--shm-size=42m") == 1


@pytest.mark.parametrize(
    "transports, fits",
    [("tcp,self", True), ("^posix,cma", True), ("sm,self", False), ("^tcp", False)],
)
def test_the_users_transports_are_kept(tmp_path, monkeypatch, transports, fits):
    monkeypatch.setenv("UCX_TLS", transports)
    monkeypatch.setattr(limits, "_SHARED_MEMORY", tmp_path)
    ranks = shutil.disk_usage(tmp_path).free // (2 * MiB)
    if fits:
        assert limits.shared_memory_settings(ranks, open_mpi=False) == {"UCX_TLS": transports}
    else:
        with pytest.raises(LaunchError, match="--shm-size"):
            limits.shared_memory_settings(ranks, open_mpi=False)


def test_a_temporary_folder_too_long_for_a_socket(tmp_path):
    folder = tmp_path / ("long" * 25)
    folder.mkdir()
    result = execute(sys.executable, write_script(tmp_path, COUNTING), env={"TMPDIR": str(folder)})
    assert (result.stdout, result.stderr) == ("3 False\n", "")
    assert not [name for name in os.listdir(folder) if name.startswith("replicasim")]
