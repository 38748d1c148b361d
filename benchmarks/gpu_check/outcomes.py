"""A pytest plugin that writes each outcome as it comes, so that a run which is stopped keeps those it has."""

import json
import os
import re

import pytest

# After one of these, every later use of the GPU in that process fails too.
FATAL = re.compile("illegal memory access|illegal instruction|misaligned address|device-side assert")


def pytest_addoption(parser):
    parser.addoption("--outcomes", help="a file for one line of JSON an outcome")
    parser.addoption(
        "--one-per-file", action="store_true", help="run only the first chosen test of each file"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """It takes one that is skipped only from a file that has no other."""
    if config.getoption("one_per_file"):
        firsts = {}
        for item in sorted(items, key=lambda item: bool(item.get_closest_marker("skip"))):
            firsts.setdefault(item.path, item)
        items[:] = firsts.values()


def pytest_configure(config):
    plugin = Restarter() if hasattr(config, "workerinput") else Writer(config.getoption("outcomes"))
    config.pluginmanager.register(plugin)


class Writer:
    def __init__(self, path):
        self.path = path

    def write(self, report):
        text = (
            report.longrepr[2].removeprefix("Skipped: ")
            if type(report.longrepr) is tuple
            else report.longreprtext
        )
        with open(self.path, "a", encoding="utf-8") as file:
            print(json.dumps([report.nodeid, report.outcome, text]), file=file)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.write(report)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.write(report)


class Restarter:
    """Ends a pytest-xdist worker whose GPU context is lost. A new one takes its remaining tests."""

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed and FATAL.search(report.longreprtext):
            os._exit(1)
