"""The three ways of starting a script of four replicas."""

import sys

import pytest

from tests.processes import CLI, mpirun

WAYS = ("self-started", "single host", "spmd")
each_way = pytest.mark.parametrize("way", WAYS)


def command(way, script, *flags):
    if way == "self-started":
        return [*CLI, "run", "-n", 4, *flags, script]
    if way == "bare mpirun":
        return [*mpirun(4), sys.executable, script]
    return [*mpirun(4), *CLI, "run", *(["--spmd"] if way == "spmd" else []), *flags, script]
