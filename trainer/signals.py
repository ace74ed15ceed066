"""Turns the signals that would end a run into a stop at the nearest point where the run can be saved."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger(__name__)

_ALWAYS_HANDLED = (signal.SIGINT, signal.SIGTERM)
# A closed terminal, a scheduler's notice and a CPU time limit. They are left alone where they would not end the
# process, as under nohup.
_HANDLED_IF_FATAL = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


class Signals:
    """Turns a signal into KeyboardInterrupt, which asyncio and Ray both let through. `deferred` postpones that."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.urgent = False  # a second SIGINT: nothing more is saved
        self._deferring = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Installs the handlers for the block. If a signal ends the block, exits with that signal's usual status."""
        try:
            with self.installed():
                yield
        except KeyboardInterrupt:
            logger.info("Interrupted.")
            raise SystemExit(128 + (self.received or signal.SIGINT)) from None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Installs the handlers for the block. Only the main thread can."""
        fatal = [number for number in _HANDLED_IF_FATAL if signal.getsignal(number) == signal.SIG_DFL]
        old_handlers = {number: signal.signal(number, self._handle) for number in (*_ALWAYS_HANDLED, *fatal)}
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self, deferring: bool = True) -> Iterator[None]:
        """Postpones signals inside the block until the next `safe_point`."""
        was_deferring = self._deferring
        self._deferring = deferring
        try:
            if self.received and not deferring:
                raise KeyboardInterrupt
            yield
        finally:
            self._deferring = was_deferring

    def safe_point(self) -> Any:
        """Lets a signal interrupt the block at once. Use it for work that changes nothing in a checkpoint."""
        return self.deferred(False)

    def _handle(self, number: int, _: object) -> None:
        if self.received:
            if number == signal.SIGINT:
                self.urgent = True
                raise KeyboardInterrupt
            return
        self.received = number
        if not self._deferring:
            raise KeyboardInterrupt
        # From another thread, since the signal may have come in the middle of a write to the same stream.
        notice = "Stopping after this update, with a checkpoint. Ctrl-C now exits at once."
        threading.Thread(target=logger.info, args=[notice], daemon=True).start()
