"""Copies what the reward processes print to the log, within limits."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

MAX_LINE_BYTES = 64_000
MAX_BYTES_AN_HOUR = 10_000_000


def relay_output(printed: BinaryIO, log: Callable[[str], Any]) -> None:
    """Returns once every writer has closed the pipe. It reads on past the limits, so that no reward waits to print."""
    hour_began = time.monotonic()
    written = 0
    with printed:
        for lines in _whole_lines(printed.fileno()):
            if time.monotonic() - hour_began > 3600:
                hour_began = time.monotonic()
                written = 0
            if written > MAX_BYTES_AN_HOUR:
                continue
            text = lines.decode(errors="replace")
            log(text)
            written += len(text.encode())
            if written > MAX_BYTES_AN_HOUR:
                log(
                    f"[The reward has printed over {MAX_BYTES_AN_HOUR // 10**6} MB, which is the limit for an hour. "
                    "What it prints in the rest of this hour is left out.]\n"
                )


def _whole_lines(pipe: int) -> Iterator[bytes]:
    """Yields one or more lines at a time, each cut to the limit."""
    unfinished = b""
    while chunk := os.read(pipe, MAX_LINE_BYTES):
        end_of_line, newline, rest = chunk.partition(b"\n")
        unfinished = (unfinished + end_of_line)[: MAX_LINE_BYTES + 1]
        if newline:
            further_lines, last_newline, next_line = rest.rpartition(b"\n")
            yield _finish_line(unfinished) + further_lines + last_newline
            unfinished = next_line
    if unfinished:
        yield _finish_line(unfinished)


def _finish_line(line: bytes) -> bytes:
    if len(line) <= MAX_LINE_BYTES:
        return line + b"\n"
    note = f" [The rest of this line is left out. The limit is {MAX_LINE_BYTES:,} bytes a line.]\n"
    return line[:MAX_LINE_BYTES] + note.encode()
