"""Measures, from outside, the time and memory that all the processes of one sandbox use together.

The kernel's own limits hold for each process alone, and its control groups need rights that most users lack.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rlcore.sandbox.interface import Limit
from rlcore.sandbox.mounts import SCRATCH

SAMPLE_SECONDS = 0.05
# However loaded the machine is, a program ends after this many times its timeout, plus the time for starting.
_MOST_TIMEOUTS = 20
_START_SECONDS = 10
_BYTES_PER_FILE = 1024  # of kernel memory, even for an empty file
_GONE = (OSError, psutil.Error)  # a process may end at any moment


class UsageMeter:
    """A program is charged its CPU time and the time in which it sleeps, but not the time that it waits for a core."""

    def __init__(self, init_pid: int, timeout_seconds: float, memory_bytes: int) -> None:
        self._init_pid = init_pid
        self._timeout_seconds = timeout_seconds
        self._memory_bytes = memory_bytes
        self._sampled_at = time.monotonic()
        self._elapsed_seconds = 0.0
        self._asleep_seconds = 0.0

    def exceeded(self) -> Limit | None:
        """Takes a sample if one is due, and returns the limit that the program has passed."""
        now = time.monotonic()
        if now - self._sampled_at < SAMPLE_SECONDS:
            return None
        interval = min(now - self._sampled_at, 10 * SAMPLE_SECONDS)  # a longer gap means that the caller was suspended
        self._sampled_at = now
        processes, is_runnable = _process_tree(self._init_pid)
        self._elapsed_seconds += interval
        if not is_runnable:
            self._asleep_seconds += interval
        if self._is_over_memory(processes):
            return "memory"
        is_overdue = self._elapsed_seconds > _MOST_TIMEOUTS * self._timeout_seconds + _START_SECONDS
        if is_overdue or _cpu_seconds(processes) + self._asleep_seconds > self._timeout_seconds:
            return "time"
        return None

    def _is_over_memory(self, processes: list[psutil.Process]) -> bool:
        """The resident size is quick to read, but counts a page that forked processes share once for each."""
        room = self._memory_bytes - self._scratch_bytes()
        return sum(map(_resident_bytes, processes)) > room and sum(map(_proportional_bytes, processes)) > room

    def _scratch_bytes(self) -> int:
        try:
            usage = os.statvfs(f"/proc/{self._init_pid}/root{SCRATCH}")
        except (FileNotFoundError, ProcessLookupError, PermissionError):  # the sandbox has just ended
            return 0
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (usage.f_files - usage.f_ffree) * _BYTES_PER_FILE


def _process_tree(root: int) -> tuple[list[psutil.Process], bool]:
    """Returns a process and its descendants, and whether any of their threads wants a core or waits for the disk."""
    processes = []
    is_runnable = False
    pids = [root]
    for pid in pids:
        with suppress(*_GONE):
            processes.append(psutil.Process(pid))
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(*_GONE):
                    is_runnable |= (thread / "stat").read_bytes().rpartition(b") ")[2][:1] in (b"R", b"D")
                    pids += map(int, (thread / "children").read_bytes().split())
    if not os.path.exists("/proc/thread-self/children"):  # without that file, psutil has to read every process
        with suppress(*_GONE):
            processes += psutil.Process(root).children(recursive=True)
            is_runnable |= any(process.status() == psutil.STATUS_RUNNING for process in processes)
    return processes, is_runnable


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(*_GONE):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except _GONE:
        return 0


def _proportional_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except _GONE:
        return _resident_bytes(process)
