"""The built-in `python` tool."""

import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from rlcore.sandbox import cell
from rlcore.sandbox.interface import MAX_OUTPUT_BYTES, RunResult, Sandbox

MAX_OUTPUT_CHARACTERS = 10_000
MAX_ERROR_CHARACTERS = 1_000

_OPENING_FENCE = re.compile(r"\A\s*```(?:(?:python3?|py)\b|\w*(?=\r?\n))[ \t]*", re.IGNORECASE)


def python_tool(sandbox: Sandbox, timeout_seconds: float) -> Callable[[str], str]:
    """Returns a tool that runs code in `sandbox`. It blocks, and raises `SandboxError` only if the sandbox fails."""
    runner = Path(cell.__file__).read_text()

    def python(code: str) -> str:
        """Runs Python code and returns what it prints. Each call starts afresh, with no network.

        Args:
            code: The Python code to run.
        """
        if not isinstance(code, str):
            return f"Error: code must be a string, and is {type(code).__name__}."
        result = sandbox.run(f"{runner}\nrun_cell({_without_fence(code)!r})\n", timeout_seconds=timeout_seconds)
        parts = [_shortened(result.stdout.rstrip()), _error(result, timeout_seconds, sandbox.memory_limit_mb)]
        return "\n".join(filter(None, parts)) or "The code printed nothing."

    return python


def _without_fence(code: str) -> str:
    """Backticks are a fence only if the code starts with them. Elsewhere they may be part of a string."""
    opening = _OPENING_FENCE.match(code)
    if opening:
        code = code[opening.end() :].rsplit("```", 1)[0]
    return textwrap.dedent(code).strip("\r\n")


def _shortened(output: str) -> str:
    if len(output) <= MAX_OUTPUT_CHARACTERS:
        return output
    half = MAX_OUTPUT_CHARACTERS // 2
    return f"{output[:half]}\n... [{len(output) - 2 * half:,} characters left out] ...\n{output[-half:]}"


def _error(result: RunResult, timeout_seconds: float, memory_limit_mb: int) -> str:
    if result.exceeded:
        amounts = {
            "time": f"{timeout_seconds:g} seconds",
            "memory": f"{memory_limit_mb} MB",
            "output": f"{MAX_OUTPUT_BYTES // 2**20} MB",
        }
        return f"Error: the code was stopped at its {result.exceeded} limit of {amounts[result.exceeded]}."
    stderr = result.stderr.rstrip()[-MAX_ERROR_CHARACTERS:]
    if stderr or result.succeeded:
        return stderr
    return f"Error: the code ended with status {result.exit_code}."
