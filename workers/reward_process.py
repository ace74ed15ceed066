"""What runs in one reward process."""

import asyncio
import inspect
import io
import multiprocessing
import os
import resource
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rlcore.errors import UserError
from rlcore.rewards.functions import RewardFunction, load_reward_function, score_by_data_source
from rlcore.rewards.grades import failed, grade_from
from rlcore.types import Grade

_function: RewardFunction = score_by_data_source
_path: Path | None = None
_fault: str | None = None
_event_loop = asyncio.Runner()  # one for the life of the process, so a reward file can keep its clients


def start(path: Path | None, name: str, memory_limit_mb: int, output: Connection) -> None:
    """Loads the reward file before any deadline runs. All that this process and its own print goes to `output`."""
    global _function, _path, _fault
    _path = path
    _die_with_driver()
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        os.dup2(output.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True)  # so that a killed process has lost nothing
    try:
        if path is not None:
            _function = load_reward_function(path, name)
    except UserError as error:
        _fault = str(error)
    except BaseException as error:  # the user's file can raise anything, or call sys.exit
        _fault = f"The reward file {path} does not load: {_describe(error)}"
    _cap_memory(memory_limit_mb)


def load_fault() -> str | None:
    return _fault


def grade(arguments: dict[str, Any]) -> Grade:
    if _fault:
        return failed(_fault)
    try:
        result = _function(**arguments)
        return grade_from(_event_loop.run(result) if inspect.iscoroutine(result) else result)
    except BaseException as error:  # some graders' time-outs are not Exceptions
        traceback.print_exc()
        return failed(f"it raised {_describe(error)}")


def _describe(error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(_path)]
    place = f" (line {lines[-1]} of {_path})" if lines else ""
    cause = "it needs more than reward.memory_limit_mb" if isinstance(error, MemoryError) else str(error)[:500]
    return f"{type(error).__name__}: {cause}{place}"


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
