"""A pytest plugin of the GPU check, which may stop pytest before it prints its own summary.

It reports each outcome at once, and can thin the tests out to a spread of them.
"""

import json
import os
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="a file that gets a line of JSON for each test")
    parser.addoption("--spread", type=int, help="keep at most so many tests of each module")


def pytest_configure(config: pytest.Config) -> None:
    # xdist's first process gets its workers' reports too.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        config.pluginmanager.register(Recorder(config))


class Recorder:
    """Appends each outcome to the file that --outcomes names, and prints each failure."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def _record(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        reason = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else ""
        with self._config.getoption("outcomes").open("a") as outcomes:
            print(json.dumps([report.outcome, report.nodeid, reason]), file=outcomes)
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\n{report.nodeid}\n{report.longreprtext}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Keeps an even sample of each module's tests, under --spread."""
    most = config.getoption("spread")
    if not most:
        return
    by_module: dict[Path, list[pytest.Item]] = {}
    for item in items:
        by_module.setdefault(item.path, []).append(item)
    kept = []
    for path, tests in by_module.items():
        # That module holds what only a GPU can get wrong, so all of it stays.
        count = len(tests) if path.name == "test_gpu.py" else min(most, len(tests))
        kept += [(turn, tests[turn * len(tests) // count]) for turn in range(count)]
    # The modules take turns, so that a run that is stopped has tried some of each.
    items[:] = [item for _, item in sorted(kept, key=lambda pair: pair[0])]
