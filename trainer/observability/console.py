"""What the user sees, and the log that keeps it along with everything else."""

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
    """Holds its text back until there is a run folder for it. Like the screen, it gets no secret and no escape."""

    def __init__(self) -> None:
        self._target: TextIO = io.StringIO()
        self._lock = threading.RLock()  # Ray writes the workers' output from its own thread

    def attach(self, path: Path) -> None:
        with self._lock:
            assert isinstance(self._target, io.StringIO)
            earlier = self._target.getvalue()
            self._target = path.open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
            self._target.write(earlier)

    def write(self, text: str) -> int:
        safe_text = printable(_COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))
        with self._lock, suppress(OSError):  # a full disk must not keep its own message from the screen
            self._target.write(safe_text)
        return len(text)


class _Screen:
    """Standard output, where a closed pipe or terminal ends the display and not the run. The log goes on."""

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
    """Text from data or a model stays text: it is never read as markup, and cannot steer the terminal.

    Secrets are removed from all that it shows.
    """

    def __init__(self) -> None:
        self.log = Log()
        stream = cast(TextIO, _Screen(sys.stdout))
        self._screen = rich.console.Console(file=stream, markup=False, emoji=False, highlight=False)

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
        self._display, self._total_steps, self._done = display, total_steps, done
        self._task = display.add_task("steps", total=total_steps, completed=done)
        self._ends = deque([time.monotonic()], maxlen=21)

    def advance(self) -> str:
        """Counts a step. Returns the time left, at the pace of the last 20."""
        self._ends.append(time.monotonic())
        self._done += 1
        pace = (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1)
        left = f"{timedelta(seconds=round(pace * (self._total_steps - self._done)))} left"
        self._display.update(self._task, completed=self._done, description=f"steps, {left}")
        return left
