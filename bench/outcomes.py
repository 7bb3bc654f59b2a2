"""A pytest plugin for a run that may be cut: it logs each outcome at once, and keeps a deadline."""

import time
from pathlib import Path

import pytest

_TOO_LATE = "the time was up"


def pytest_addoption(parser):
    parser.addoption("--deadline", type=float, required=True, help="in seconds since the epoch")
    parser.addoption("--outcomes", type=Path, required=True, help="the log")


def pytest_configure(config):
    # The controller hears of every worker's tests.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Log(config.getoption("outcomes")))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.time() > item.config.getoption("deadline"):
        pytest.skip(_TOO_LATE)


class _Log:
    """A line that starts with "> " gives an outcome and a test. A test's last line counts."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def write(self, outcome, test, details=""):
        with self.path.open("a", encoding="utf-8") as log:
            log.write(f"> {outcome} {test}\n")
            log.writelines(f"    {line}\n" for line in details.splitlines())

    def pytest_runtest_logstart(self, nodeid):
        self.write("unfinished", nodeid)

    def pytest_runtest_logreport(self, report):
        if report.skipped and _TOO_LATE in report.longreprtext:
            self.write("unreached", report.nodeid)
        elif report.when == "call" or not report.passed:
            self.write(report.outcome, report.nodeid, report.longreprtext)

    def pytest_collectreport(self, report):
        if report.failed:
            self.write("failed", report.nodeid, report.longreprtext)
