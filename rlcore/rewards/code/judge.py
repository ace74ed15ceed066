"""Finds the program in a response, and runs it against the tests."""

import hashlib
import re
import secrets
import textwrap
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rlcore.rewards.built_in.final_answer import FinalAnswer
from rlcore.rewards.built_in.verdict import NO_ANSWER, Verdict
from rlcore.rewards.code import runner
from rlcore.rewards.code.cases import Case, read_cases
from rlcore.rewards.code.current_sandbox import current_sandbox, current_settings
from rlcore.rewards.code.outputs import same_output
from rlcore.sandbox import RunResult, Sandbox

CASE_SECONDS = 10.0  # as in verl
MAX_TIMEOUTS = 3  # after this many, the remaining tests count as failed

_FENCED = re.compile(r"```[ \t]*+((?:python3?|py)\b|[\w+#-]*+(?=[ \t]*+\r?\n))?(.*?)(?:```|\Z)", re.DOTALL | re.I)
_RUNNER = Path(runner.__file__).read_text()


def judge_final_answer(
    final: FinalAnswer,
    ground_truth: Any,
    sandbox: Sandbox | None = None,
    semaphore: AbstractContextManager[Any] | None = None,
) -> Verdict:
    """The verdict's credit is the share of the tests that pass. Raises `SandboxError` if the sandbox fails.

    `sandbox` replaces the run's, and `semaphore` is held while a test runs.
    """
    cases = read_cases(ground_truth)
    program = find_program(final)
    if program is None:
        return NO_ANSWER
    sandbox = sandbox or current_sandbox()
    # A program that never ends takes up half of the deadline of a reward function that calls this one.
    seconds = min(CASE_SECONDS, current_settings().timeout_seconds / (2 * MAX_TIMEOUTS))
    passed = 0
    timeouts = 0
    outputs = hashlib.sha256()
    has_run = False
    for case in cases:
        marker = secrets.token_hex(16)
        with semaphore or nullcontext():
            result = sandbox.run(_script(program, case, marker), case.stdin, seconds)
        passed += _passes(case, result, marker)
        if result.succeeded:
            has_run = True
            outputs.update(repr(result.stdout.rpartition(marker)[2].strip()).encode())
        timeouts += result.exceeded == "time"
        if timeouts == MAX_TIMEOUTS:
            break
    answer = f"outputs {outputs.hexdigest()[:12]}" if has_run else None  # programs that agree vote together
    if passed == len(cases):
        return Verdict("correct", answer)
    return Verdict("wrong", answer, partial_credit=passed / len(cases))


def find_program(final: FinalAnswer) -> str | None:
    """Returns the last Python block, or else the last block with no language, or else all of an answer block."""
    blocks = [(language.lower(), code) for language, code in _FENCED.findall(final.verbatim) if code.strip()]
    programs = [code for language, code in blocks if language in ("python", "python3", "py")]
    programs = programs or [code for language, code in blocks if not language]
    if not blocks and final.is_answer_block and final.verbatim.strip():
        programs = [final.verbatim]
    return textwrap.dedent(programs[-1]) if programs else None


def _script(program: str, case: Case, marker: str) -> str:
    """The expected output and the expected results stay out of it."""
    is_script = case.stdout is not None
    assertions = case.assertions.source if case.assertions else None
    return f"{_RUNNER}\nrun_test({program!r}, {is_script}, {case.function!r}, {assertions!r}, {marker!r})\n"


def _passes(case: Case, result: RunResult, marker: str) -> bool:
    """The runner prints `marker` once the assertions and the call are over, and its reports after that."""
    printed, reached_end, ending = result.stdout.partition(f"{marker}\n")
    if not result.succeeded or (case.stdout is not None and not same_output(printed, case.stdout)):
        return False
    if not case.function and not case.assertions:
        return True
    if not reached_end:
        return False
    reports = ending.rstrip("\n")
    if case.function:
        reports, _, last = reports.rpartition("\n")
        if last.removeprefix("result ") not in case.results:
            return False
    expected = case.assertions.reports if case.assertions else frozenset()
    seen = set()
    for report in re.finditer(r".+", reports):
        if report[0] not in expected:
            return False
        seen.add(report[0])
    return seen == expected
