"""An output that is written as it is made, and that a later job continues after an interruption."""

import fcntl
import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rlcore.data.formats.latex import misread_in_json
from rlcore.errors import UserError, writing_files
from rlcore.paths import replace_text
from trainer.observability.samples import Record
from trainer.wording import listing

logger = logging.getLogger(__name__)

_FIRST_REPORT_SECONDS = 2.0
_LONGEST_REPORT_SECONDS = 60.0
_LINES = "the number of lines"
_CONTROL_CODES = {json.dumps(character)[1:-1]: f"\\u{ord(character):04x}" for character in "\b\f\n\r\t"}
_CONTROL_ESCAPE = re.compile(r"\\[bfnrt]")


class ResumableOutput:
    """A JSONL file with the same number of lines for each row of the data, in the order of the rows.

    A hidden file beside it says what it is made from, so that only the same job continues it.
    """

    def __init__(
        self,
        path: Path,
        identity: Mapping[str, Any],
        rows: int,
        lines_per_row: int,
        overwrite: bool,
        converted_to: Path | None = None,
    ) -> None:
        """`identity` has all that the lines depend on. With `converted_to`, that file takes their place at the end."""
        self.path = path
        self.rows = rows
        self._lines_per_row = lines_per_row
        self._overwrites = overwrite
        identity = {**identity, _LINES: rows * lines_per_row}
        shown = converted_to or path
        with writing_files(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not path.exists()
            self._file = path.open("a+b")
            try:
                self._lock(shown)
                has_lines = path.stat().st_size > 0
                has_result = bool(converted_to and converted_to.exists())
                if overwrite:
                    self._file.truncate(0)
                    if converted_to:  # it would otherwise pass for the result of this job
                        converted_to.unlink(missing_ok=True)
                elif has_lines or has_result:
                    _check_identity(shown, identity)
                replace_text(_identity_file(shown), json.dumps(identity, indent=1) + "\n")
                self.is_converted = has_result and is_new and not overwrite
                self.done = rows if self.is_converted else self._keep_whole_rows()
            except BaseException:
                self._file.close()
                if is_new:
                    path.unlink()
                raise
        self._report_seconds = _FIRST_REPORT_SECONDS
        self.start_clock(rows_at_once=0)
        if 0 < self.done < rows:
            logger.info(f"{shown} has {self.done:,} of its {rows:,} rows, and is continued.")

    def start_clock(self, rows_at_once: int) -> None:
        """Call it when the work starts, so that the time left does not count the start-up.

        The first `rows_at_once` rows share their time, so no estimate is given until they are done.
        """
        self._rows_at_once = rows_at_once
        self._started = time.monotonic()
        self._last_report = self._started
        self._done_at_start = self.done

    def append(self, lines: Sequence[Record]) -> None:
        """Writes one row's lines."""
        assert len(lines) == self._lines_per_row
        with writing_files(self.path):
            self._file.write("".join(f"{_as_json(line)}\n" for line in lines).encode())
            self._file.flush()
            self.done += 1
            if self.done == self.rows or time.monotonic() - self._last_report > self._report_seconds:
                os.fsync(self._file.fileno())
                self._report_progress()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if kind and not os.fstat(self._file.fileno()).st_size:
                self.path.unlink(missing_ok=True)
        if kind and 0 < self.done < self.rows:
            command = "Without --overwrite, the same command" if self._overwrites else "The same command"
            logger.info(f"{self.done:,} of {self.rows:,} rows are in {self.path}. {command} continues from there.")

    def _lock(self, shown: Path) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is writing to {shown}. Wait for it, or name another output.") from None

    def _keep_whole_rows(self) -> int:
        """Removes what an interruption has left of a last row, and returns the number of rows."""
        self._file.seek(0)
        lines = 0
        position = 0
        end_of_row = 0
        for line in self._file:
            position += len(line)
            lines += line.endswith(b"\n")
            if line.endswith(b"\n") and lines % self._lines_per_row == 0:
                end_of_row = position
        if lines > self.rows * self._lines_per_row:
            raise UserError(f"{self.path} has more lines than this job writes. Name another output.")
        self._file.truncate(end_of_row)
        return lines // self._lines_per_row

    def _report_progress(self) -> None:
        self._last_report = time.monotonic()
        self._report_seconds = min(1.3 * self._report_seconds, _LONGEST_REPORT_SECONDS)
        seconds = self._last_report - self._started
        text = f"{self.done:,}/{self.rows:,} rows | {timedelta(seconds=round(seconds))} so far"
        if self._done_at_start + self._rows_at_once <= self.done < self.rows:
            left = seconds / (self.done - self._done_at_start) * (self.rows - self.done)
            text += f" | {timedelta(seconds=round(left))} left"
        logger.info(text)


def read_lines(path: Path) -> Iterator[Record]:
    """Reads an output of rlcore's own, whose lines are exact JSON. A user's data goes through `read_records`."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    record = None
                if not isinstance(record, dict):
                    raise UserError(
                        f"Line {number} of {path} is not a JSON record. Correct it, or make the file again."
                    )
                yield record
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def stored_identity(output: Path) -> dict[str, Any] | None:
    """What `output` was made from, or None if no job has recorded that."""
    try:
        return dict(json.loads(_identity_file(output).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return None


def is_unfinished(output: Path) -> bool:
    """Whether `output` has fewer lines than the job that made it was to write."""
    lines = (stored_identity(output) or {}).get(_LINES)
    if not isinstance(lines, int) or output.suffix.lower() != ".jsonl":
        return False
    with output.open("rb") as file:
        return sum(1 for _ in file) < lines


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The names under which two jobs' identities differ."""
    return [name for name in {**first, **second} if first.get(name) != second.get(name) and name != _LINES]


def _as_json(line: Record) -> str:
    """A model may write a tab before "imes". Spelled `\\times`, the data reader would take it for mistyped LaTeX."""
    text = json.dumps(line, default=str)
    if misread_in_json(text):
        return _CONTROL_ESCAPE.sub(lambda escape: _CONTROL_CODES[escape[0]], text)
    return text


def _identity_file(output: Path) -> Path:
    return output.with_name(f".{output.name}.job.json")


def _check_identity(output: Path, identity: Mapping[str, Any]) -> None:
    remedy = "Name another output, or add --overwrite (in Python, overwrite=True) to replace it."
    stored = stored_identity(output)
    if stored is None:
        raise UserError(f"{output} exists already, and is not known to be this job's. {remedy}")
    if changed := differences(identity, stored):
        raise UserError(f"{output} was made by another job, which differed in {listing(changed)}.\n{remedy}")
