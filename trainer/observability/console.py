"""The console that the user sees, and log.txt, which has the same text plus the output of libraries and workers."""

import io
import os
import re
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO, cast

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlcore.secrets.redaction import printable

_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # Ray and other libraries colour what they print


class Log(io.TextIOBase):
    """The stream behind log.txt. It buffers until the run folder exists, and strips secrets and escape codes."""

    def __init__(self) -> None:
        self._target: TextIO | None = io.StringIO()
        self._lock = threading.RLock()  # Ray writes the workers' output from its own thread

    def attach(self, path: Path) -> None:
        with self._lock:
            assert isinstance(self._target, io.StringIO)
            earlier = self._target.getvalue()
            self._target = path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
            self._target.write(earlier)

    def release(self) -> None:
        """Closes the file. A library that has kept this stream as its standard error then writes to the real one."""
        with self._lock, suppress(OSError):
            target = self._target
            self._target = None
            if target:
                target.close()

    def write(self, text: str) -> int:
        safe_text = printable(_COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))
        with self._lock, suppress(OSError):  # the error about a full disk must still reach the screen
            (self._target or sys.stderr).write(safe_text)
        return len(text)


class _Screen:
    """Wraps standard output, so that a closed pipe or terminal stops the display but not the run or its log."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Console:
    """Prints to the screen and to the log, with secrets removed.

    Text from data or a model is never read as markup, and cannot control the terminal.
    """

    def __init__(self) -> None:
        self.log = Log()
        stream = cast(TextIO, _Screen(sys.stdout))
        self._screen = rich.console.Console(
            file=stream, markup=False, emoji=False, highlight=False, force_jupyter=False
        )

    def say(self, text: str = "") -> None:
        text = printable(text)
        encoding = self._screen.encoding
        self._screen.print(text.encode(encoding, "backslashreplace").decode(encoding), soft_wrap=True)
        self.log.write(f"{text}\n")

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Sends what libraries and workers print, and any traceback, to the log alone."""
        with redirect_stdout(self.log), redirect_stderr(self.log):
            try:
                yield
            except BaseException:
                traceback.print_exc()
                raise

    @contextmanager
    def progress(self, total_steps: int, done: int = 0) -> Iterator["ProgressBar"]:
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        with Progress(
            *columns,
            console=self._screen,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
            disable=not self._screen.is_terminal,
        ) as display:
            yield ProgressBar(display, total_steps, done)


class ProgressBar:
    def __init__(self, display: Progress, total_steps: int, done: int) -> None:
        self._display = display
        self._total_steps = total_steps
        self._done = done
        self._task = display.add_task("steps", total=total_steps, completed=done)
        self._step_end_times = deque([time.monotonic()], maxlen=21)

    def advance(self) -> str:
        """Counts one step. Returns the estimated time left, at the pace of the last 20 steps."""
        self._step_end_times.append(time.monotonic())
        self._done += 1
        end_times = self._step_end_times
        pace = (end_times[-1] - end_times[0]) / (len(end_times) - 1)
        left = f"{timedelta(seconds=round(pace * (self._total_steps - self._done)))} left"
        self._display.update(self._task, completed=self._done, description=f"steps, {left}")
        return left
