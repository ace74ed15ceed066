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
        self._seconds[f"timing_s/{phase}"] = self._seconds.get(f"timing_s/{phase}", 0) + time.perf_counter() - start

    def take(self) -> Metrics:
        """The phases timed since the last call."""
        seconds, self._seconds = self._seconds, {}
        return seconds
