"""Keeps the ranks of `mpiexec pytest` in step when a test fails on only some of them.

pytest loads it through an entry point. Without a launcher it does nothing. PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import pytest

from replicasim._runtime.launch import start
from replicasim._support import script_context
from replicasim.errors import LaunchError

if TYPE_CHECKING:
    from replicasim._runtime.control.spmd import SpmdController


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """The first hook with a config, which comes before a conftest can fail on one rank."""
    job = script_context.current().instance
    if job and job.size > 1:
        early_config.pluginmanager.register(_Rank(early_config))


def _join() -> SpmdController | None:
    """Starting MPI waits for every rank, so each must do it, even one that opens no session."""
    # A session would raise the same, and tests that open none need no MPI.
    with suppress(LaunchError):
        return start.spmd_controller()
    return None


class _Rank:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._controller: SpmdController | None = None
        self._syncs = False
        self._test_failures: list[str] = []
        # Every rank's failures so far. An abort prints them, since pytest's summary is then lost.
        self._failures: list[str] = []
        self._failed = False
        config.add_cleanup(self._leave)
        self._context = ExitStack()
        self._context.enter_context(script_context.entered(on_abort=[self._print_captured_output]))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._controller = _join()
        if self._controller:
            self._controller.test_failures = "\n".join(self._test_failures)
            self._syncs = self._controller.begin_tests(len(session.items))
            self._controller.test_failures = ""
        self._test_failures, self._failed = [], False

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if not report.passed:
            self._failed |= report.failed
            self._test_failures.append(f"{report.nodeid} {report.outcome}:\n{report.longreprtext}")
            if self._controller:
                self._controller.test_failures = "\n".join(self._test_failures)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        if self._controller and self._syncs:
            session = item.session
            failure = "\n".join(self._test_failures) if self._failed else ""
            ranks = self._controller.end_test((failure, session.shouldfail or session.shouldstop))
            for rank, (failure, stop) in enumerate(ranks):
                if failure:
                    self._failures.append(f"On rank {rank}, {failure}")
                if stop and not (session.shouldfail or session.shouldstop):
                    session.shouldfail = f"rank {rank}: {stop}"
            self._test_failures, self._failed = [], False
        return result

    def _leave(self) -> None:
        self._context.close()
        if controller := _join():
            controller.end_tests()

    def _print_captured_output(self) -> None:
        """An abort hook. pytest has captured the message that says why the job is aborted."""
        if capture := self._config.pluginmanager.get_plugin("capturemanager"):
            capture.deactivate_fixture()
            capture.stop_global_capturing()
        for failure in self._failures:
            print(failure, file=sys.stderr)
