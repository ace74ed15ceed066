"""Notes when named pieces of work began and ended, for a trace."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

Span = tuple[str, float, float]  # a name, and two times on the wall clock, which processes share


class Spans:
    def __init__(self) -> None:
        self._ended: list[Span] | None = None
        self._open: dict[object, tuple[str, float]] = {}
        self._since = 0.0

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        self._open[key := object()] = name, time.time()
        try:
            yield
        finally:
            _, start = self._open.pop(key)
            if self._ended is not None:
                self._ended.append((name, start, time.time()))

    def start(self) -> None:
        self._ended, self._since = [], time.time()

    def stop(self) -> list[Span]:
        """Those since `start`. One that reaches beyond either end is cut there."""
        spans = [*(self._ended or []), *((name, start, time.time()) for name, start in self._open.values())]
        self._ended = None
        return [(name, max(start, self._since), end) for name, start, end in spans]
