"""Runs one part in a process of its own, and turns what happened into a result."""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.check_gpu.machine import Machine
from benchmarks.check_gpu.parts import Part
from benchmarks.check_gpu.processes import run_with_limit
from benchmarks.check_gpu.summary import Result, Status, Summary

REPOSITORY = Path(__file__).parents[2]
_NO_TESTS_COLLECTED = 5  # pytest's exit status


@dataclass(frozen=True)
class PartRunner:
    machine: Machine
    device: str
    time_limit: float
    summary: Summary

    def run(self, name: str, part: Part, more_arguments: list[str]) -> Result:
        """Records the result in the summary, and returns it."""
        result = Result("unfinished", started=datetime.now(UTC).isoformat(timespec="seconds"))
        result.reason = part.skip_reason(self.machine, self.device)
        if result.reason:
            result.status = "skipped"
            self.summary.record(name, result)
            return result

        self.summary.record(name, result)
        start = time.monotonic()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            output = Path(scratch) / "results.json"
            command = [*self._command(name, part, output), *more_arguments]
            try:
                exit_status = run_with_limit(command, REPOSITORY, _environment(scratch), self.time_limit)
                tests = None if part.script else _read_output(output)
                result.status, result.reason = self._judge(exit_status, tests)
            finally:  # an interrupted part keeps what it has so far
                result.seconds = round(time.monotonic() - start, 1)
                if part.script:
                    result.metrics = _read_output(output)
                else:
                    result.tests = _read_output(output)
                self.summary.record(name, result)
        return result

    def _command(self, name: str, part: Part, output: Path) -> list[str]:
        if part.script:
            arguments = part.arguments.get(self.device, "").split()
            return [sys.executable, "-m", part.script, "--device", self.device, "--json", str(output), *arguments]
        # A file that cannot be imported fails the part, and the other files' tests still run.
        pytest = ["pytest", "--continue-on-collection-errors", "-p", "benchmarks.check_gpu.pytest_plugin"]
        return [sys.executable, "-m", *pytest, f"--part={name}", f"--part-results={output}"]

    def _judge(self, exit_status: int | None, tests: dict[str, Any] | None) -> tuple[Status, str | None]:
        if exit_status is None:
            return "timed out", f"stopped at the limit of {self.time_limit:g} s"
        if tests is not None and tests["failed"]:
            return "failed", _count_tests(tests)
        if tests is not None and exit_status == _NO_TESTS_COLLECTED:
            return "skipped", "it has no tests"
        if exit_status != 0:
            return "failed", f"exit status {exit_status}"
        if tests is None:
            return "passed", None
        return "passed" if tests["passed"] else "skipped", _count_tests(tests)


def _count_tests(tests: dict[str, Any]) -> str:
    counts = [f"{len(tests[outcome])} {outcome}" for outcome in ("failed", "passed") if tests[outcome]]
    for reason, count in Counter(tests["skipped"].values()).items():
        counts.append(f"{count} skipped ({reason})")
    return ", ".join(counts)


def _read_output(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def _environment(scratch: str) -> dict[str, str]:
    """A part's temporary files go in `scratch`, since a killed part cannot delete its gigabytes of weights."""
    environment = dict(os.environ)
    environment.setdefault("RAY_TMPDIR", tempfile.gettempdir())  # Ray's sockets need a short path
    environment["TMPDIR"] = scratch
    # Tests launch the trainer from other folders, and rlcore need not be installed.
    import_paths = [str(REPOSITORY), environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    environment["PYTHONUNBUFFERED"] = "1"
    environment.pop("RAY_ADDRESS", None)  # the summary describes this machine, and not a cluster
    return environment
