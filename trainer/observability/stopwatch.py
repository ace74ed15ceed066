"""Times the phases of a step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rlcore.spans import Spans
from rlcore.types import Metrics


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: Metrics = {}
        self.spans = Spans()

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with self.spans(phase):
            yield
        metric = f"timing_s/{phase}"
        self._seconds[metric] = self._seconds.get(metric, 0) + time.perf_counter() - start

    def take(self) -> Metrics:
        """Returns the seconds of each phase since the last call, and resets them."""
        seconds = self._seconds
        self._seconds = {}
        return seconds
