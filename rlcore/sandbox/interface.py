"""What every sandbox does, and what it returns."""

import math
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from rlcore.errors import UserError

MAX_OUTPUT_BYTES = 16 * 2**20  # of stdout and stderr together

Limit = Literal["time", "memory", "output"]


class SandboxError(Exception):
    """The sandbox is missing, broken or unreachable. A program's own failure is never this error."""


@dataclass(frozen=True)
class RunResult:
    """How a program ended, and what it had printed by then."""

    stdout: str
    stderr: str
    exit_code: int | None  # None if the sandbox stopped the program
    exceeded: Limit | None = None  # the limit at which the sandbox stopped it

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0


class Sandbox(ABC):
    """Runs Python programs, each from a clean state. Any number of threads may call it at once."""

    def __init__(self, max_concurrent: int, memory_limit_mb: int) -> None:
        self.max_concurrent = max_concurrent
        self.memory_limit_mb = memory_limit_mb
        self._slots = threading.BoundedSemaphore(max_concurrent)

    def run(self, code: str, stdin: str = "", timeout_seconds: float = 10.0) -> RunResult:
        """Runs `code` as a script, and blocks until it has ended. Raises `SandboxError` if the sandbox fails.

        The wait for one of the `max_concurrent` places does not count towards the timeout.
        """
        if not 0 < timeout_seconds < math.inf:
            raise ValueError(f"timeout_seconds must be a positive number, and is {timeout_seconds!r}")
        with self._slots:
            return self._run(_encodable(code), _encodable(stdin), timeout_seconds)

    def check(self) -> None:
        """Runs a trivial program. Raises a `UserError` with the cause and the remedy if that does not work."""
        try:
            result = self.run("import json\nprint(json.loads(input()) + 1)", stdin="41\n")
        except SandboxError as error:
            raise UserError(str(error)) from None
        if not result.succeeded or result.stdout.strip() != "42":
            ending = f"at its {result.exceeded} limit" if result.exceeded else f"with status {result.exit_code}"
            output = (result.stdout + result.stderr).strip()[-500:]
            raise UserError(
                f"The code sandbox cannot run a trivial Python program, which ended {ending} and printed {output!r}.\n"
                f"Check that reward.sandbox_fusion.memory_limit_mb={self.memory_limit_mb} is enough for Python, "
                "and that every user may read the sandbox's Python installation."
            )

    @abstractmethod
    def _run(self, code: str, stdin: str, timeout_seconds: float) -> RunResult: ...


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which a model can write as JSON escapes and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
