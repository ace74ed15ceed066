"""Tells the user how grading is going, while it is slow."""

import logging
import time
from collections.abc import Sequence

from rlcore.types import Grade

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 30


class Progress:
    """Counts grades, and reports them whenever responses have been waiting for `PROGRESS_SECONDS` without a break."""

    def __init__(self) -> None:
        self._quiet_since = time.monotonic()
        self.reset()

    def reset(self) -> None:
        self._graded = 0
        self._failed = 0
        self._last_error: str | None = None

    def count(self, grades: Sequence[Grade]) -> None:
        for grade in grades:
            if grade.error:
                self._failed += 1
                self._last_error = grade.error
            else:
                self._graded += 1

    def report_if_due(self, waiting: int) -> None:
        now = time.monotonic()
        if not waiting:
            self._quiet_since = now
        elif now - self._quiet_since >= PROGRESS_SECONDS:
            self._quiet_since = now
            counts = f"Grading: {self._graded:,} graded, {self._failed:,} failed, {waiting:,} waiting."
            logger.info(f"{counts} On the last that failed, {self._last_error}" if self._last_error else counts)
