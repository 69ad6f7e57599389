"""Running scripts and the command line as users do, and seeing that nothing is left behind."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest

from replicasim._runtime.launch import launcher

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
CLI = [sys.executable, "-m", "replicasim"]
_TAG = "REPLICASIM_TEST_JOB"


def mpirun(ranks):
    return launcher.library().local_command(ranks)


def mounting(*mounts):
    """What runs a command in a mount namespace of its own, after `mount` with each of these."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if sys.platform != "linux" or execute(*unshare, "true").returncode:
        pytest.skip("needs the right to mount")
    steps = [shlex.join(["mount", *map(str, mount)]) for mount in mounts]
    return [*unshare, "sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]


def stretched(seconds):
    """A limit for an idle machine, made longer by as much as the cores are now shared."""
    return seconds * (1 + os.getloadavg()[0] / os.cpu_count())


def write_script(folder, text, name="model.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text).lstrip())
    return path


class Job:
    """A command, and every process that descends from it."""

    def __init__(self, *command, cwd=None, env=None):
        self._tag = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=launcher.outside_job() | {_TAG: self._tag} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job ignores Ctrl-C, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            process.kill()
        self.process.communicate()

    def processes(self):
        """Those alive, known by a variable that they inherit, since orphans change parents."""
        return [
            process
            for process in psutil.process_iter(["environ", "status"])
            if (process.info["environ"] or {}).get(_TAG) == self._tag
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def finish(self, timeout=100):
        """Wait for the end, and check that no process outlives it."""
        stdout, stderr = self.process.communicate(timeout=stretched(timeout))
        deadline = time.monotonic() + stretched(5)
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not left, f"left behind: {[process.cmdline() for process in left]}"
        return subprocess.CompletedProcess(
            self.process.args, self.process.returncode, stdout, stderr
        )


def execute(*command, timeout=100, **how):
    with Job(*command, **how) as job:
        return job.finish(timeout)


def cli(*arguments, ranks=None, **how):
    """`python -m replicasim`, under the launcher if `ranks` is given."""
    return execute(*(mpirun(ranks) if ranks else []), *CLI, *arguments, **how)
