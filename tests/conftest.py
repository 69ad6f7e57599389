"""Which tests run where. pyproject.toml describes the markers.

Plain pytest runs every test that is not marked `mpi`; its sessions start their own ranks.
`mpiexec -n 4 python -m pytest --with-mpi` runs those marked `mpi` or `any_launch`, on every rank.
A test that does not belong in a run is deselected, so a skip always means that a tool is missing.
"""

import os
import re
import sys

import pytest
from hypothesis import HealthCheck, Phase, settings

from replicasim._native.processor import InstructionSet, instruction_set
from replicasim._runtime.launch import environment, launcher, pytest_plugin

# These run only when `-m` names them, as in `pytest -m hub`.
ON_REQUEST = {"hub", "huge", "slurm"}

# Most tests of these folders and files start a job, a browser or PyTorch, which takes seconds.
SLOW = re.compile(
    r"tests/(cli|compare|examples|planning|pytorch|runtime)/"
    r"|tests/reports/test_(finding_things|.*_in_browser)"
    r"|tests/session/test_(forks|threads)"
    r"|tests/test_(benchmarks|published|tutorial)"
)

# Ranks must all open the same sessions, which they might not while shrinking.
_SHRINKING = [] if environment.launched() else [Phase.shrink]
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.explicit, Phase.generate, *_SHRINKING],
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def pytest_configure(config):
    os.environ.setdefault("REPLICASIM_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))
    # The entry point is missing where the package is only on the path.
    if not config.pluginmanager.is_registered(pytest_plugin):
        pytest_plugin.pytest_load_initial_conftests(config)


def pytest_itemcollected(item):
    if SLOW.match(item.nodeid):
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        markers = {marker.name for marker in item.iter_markers()}
        if any(name not in config.getoption("markexpr") for name in markers & ON_REQUEST):
            return False
        if any(instruction_set() < InstructionSet[m.args[0]] for m in item.iter_markers("needs")):
            return False
        if config.getoption("--with-mpi"):
            return markers & {"mpi", "any_launch"}
        return "mpi" not in markers and not ("mpich" in markers and launcher.library().is_open_mpi)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), item.config)


def refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"{path}:{line}: {reason} (--no-skips)"
    return report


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
