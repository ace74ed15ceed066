"""What runs in one reward process."""

import importlib
import io
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

from rlcore.errors import UserError
from rlcore.rewards.grades import failed
from rlcore.rewards.scorer import Scorer
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response

_scorer: Scorer | str = "the reward has not loaded"  # or the reason why there is none


def start(
    custom: CustomRewardSettings, settings: RewardSettings, plugins: list[str], preload: list[str], output: Connection
) -> None:
    """Loads the reward, and the `preload` modules, before any deadline runs.

    All that this process and its own print goes to `output`.
    """
    global _scorer
    _die_with_driver()
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        os.dup2(output.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)  # so that a killed process has lost nothing
    for module in preload:
        importlib.import_module(module)
    try:
        _scorer = Scorer(custom, settings, plugins)
    except UserError as error:
        _scorer = str(error)
    _cap_memory(settings.memory_limit_mb)


def load_fault() -> tuple[int, str | None]:
    """With the process's id."""
    time.sleep(0.02)  # so that the others get asked too
    return os.getpid(), _scorer if isinstance(_scorer, str) else None


def grade(responses: list[Response]) -> list[Grade]:
    return [failed(_scorer)] * len(responses) if isinstance(_scorer, str) else _scorer.grade(responses)


def _die_with_driver() -> None:
    """Ends this process, and any that it started, once the driver is gone or has dropped it.

    The watcher is a process because a grader stuck in C code never lets another thread run. It reads a pipe
    whose other end only the driver holds.
    """
    os.setsid()
    driver = multiprocessing.parent_process()
    assert driver is not None
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=driver.sentinel)


def _cap_memory(limit_mb: int) -> None:
    if sys.platform == "linux":  # elsewhere this limit does not count mapped memory
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + limit_mb * 2**20
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))
