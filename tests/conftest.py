"""Which tests run where.

Plain pytest runs every test that is not marked `mpi`; its sessions start their own ranks.
`mpiexec -n 4 python -m pytest --with-mpi` runs those marked `mpi` or `any_launch`, on every rank.
Those marked `huge` need over 16 GB, and run only with `pytest -m huge`.
"""

import os
import sys

import pytest

from replicasim._runtime.launch import environment, pytest_plugin


def pytest_configure(config):
    config.addinivalue_line("markers", "any_launch: runs both in plain pytest and under mpiexec")
    config.addinivalue_line("markers", "huge: needs much memory, so runs only when asked for")
    # The entry point is missing where the package is only on the path.
    if not config.pluginmanager.is_registered(pytest_plugin):
        pytest_plugin.pytest_load_initial_conftests(config)


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if item.get_closest_marker("huge"):
            return config.getoption("markexpr") == "huge"
        if not config.getoption("--with-mpi"):
            return not item.get_closest_marker("mpi")
        return item.get_closest_marker("mpi") or item.get_closest_marker("any_launch")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    # One report is enough. A failure on any rank still shows, and sets the exit code.
    if not environment.speaks():
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        reporter._tw._file = open(os.devnull, "w")  # noqa: SIM115


def pytest_runtest_logreport(report):
    if report.failed and not environment.speaks():
        print(
            f"\nOn rank {environment.launched().rank}:\n{report.longreprtext}", file=sys.__stderr__
        )
