"""Shows the user what rlcore's modules log. `logger.info` is news, and `logger.warning` is a warning."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PACKAGES = ("rlcore", "trainer", "workers")


class _Handler(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        self._show(label + record.getMessage())


@contextmanager
def showing_messages(show: Callable[[str], None]) -> Iterator[None]:
    """Inside the block, the messages go to `show` and not to any handler of the root logger."""
    handler = _Handler(show)
    loggers = [logging.getLogger(name) for name in _PACKAGES]
    earlier = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, earlier, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
