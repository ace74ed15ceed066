"""Selects one part's tests, and writes their results after each test, so that an interrupted part has them too."""

from pathlib import Path
from typing import Any

import pytest

from benchmarks.check_gpu.parts import part_of_test
from benchmarks.launch import write_json


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--part", help="run only the tests of this part of `make check-gpu`")
    parser.addoption("--part-results", type=Path, help="the JSON file for their results")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(PartRecorder(config.getoption("part"), config.getoption("part_results")))


class PartRecorder:
    def __init__(self, part: str, path: Path) -> None:
        self._part = part
        self._path = path
        self._passed: dict[str, float] = {}  # each test's seconds, without its fixtures
        self._failed: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._unfinished: list[str] = []

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        selected = []
        deselected = []
        for item in items:
            markers = {marker.name: marker.kwargs for marker in reversed(list(item.iter_markers()))}
            if part_of_test(item.nodeid, markers) == self._part:
                selected.append(item)
            else:
                deselected.append(item)
        config.hook.pytest_deselected(items=deselected)
        items[:] = selected

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failed[report.nodeid] = _error_message(report)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._unfinished = [item.nodeid for item in session.items]
        self._write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._passed.pop(report.nodeid, None)  # its teardown can fail after it has passed
            self._failed.setdefault(report.nodeid, _error_message(report))
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self._skipped[report.nodeid] = reason.removeprefix("Skipped: ")
        elif report.when == "call":
            self._passed[report.nodeid] = round(report.duration, 1)
        if report.when == "teardown":
            self._unfinished.remove(report.nodeid)
        self._write()

    def _write(self) -> None:
        tests: dict[str, Any] = {
            "passed": self._passed,
            "failed": self._failed,
            "skipped": self._skipped,
            "unfinished": self._unfinished,
        }
        write_json(self._path, tests)


def _error_message(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Returns the start of the exception's message. The terminal has the traceback."""
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        return str(crash.message)[:1000]
    return report.longreprtext[-1000:]
