"""Records when named pieces of work start and end, for a profiling trace."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

Span = tuple[str, float, float]  # name, start and end, on the wall clock so that processes can be compared


class Spans:
    """Times the blocks under `with spans(name)`. It keeps only those between `start` and `stop`."""

    def __init__(self) -> None:
        self._ended: list[Span] | None = None
        self._open: dict[object, tuple[str, float]] = {}
        self._since = 0.0

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        key = object()
        self._open[key] = name, time.time()
        try:
            yield
        finally:
            _, start = self._open.pop(key)
            if self._ended is not None:
                self._ended.append((name, start, time.time()))

    def start(self) -> None:
        self._ended = []
        self._since = time.time()

    def stop(self) -> list[Span]:
        """Stops recording, and returns the spans since `start`, clipped to that interval."""
        spans = [*(self._ended or []), *((name, start, time.time()) for name, start in self._open.values())]
        self._ended = None
        return [(name, max(start, self._since), end) for name, start, end in spans]
