"""Feeds each tracker from a thread of its own, so that one that fails or hangs cannot end or hold up a run."""

import logging
import os
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from rlcore.coded_warning import CodedWarning
from rlcore.errors import first_line
from rlcore.patching import environment_variables
from rlcore.secrets.redaction import redact
from rlcore.settings.schema import Settings
from rlcore.types import History, Metrics
from trainer.observability.console import Log
from trainer.observability.trackers import TRACKERS, UPLOAD_SECONDS, Sample, Tracker

logger = logging.getLogger(__name__)

CLOSE_SECONDS = UPLOAD_SECONDS + 30
# The pause before another attempt to open a tracker. It doubles after each failure.
FIRST_RETRY_SECONDS = 10.0
LONGEST_RETRY_SECONDS = 600.0
_REMEDIES = {
    "wandb": "Check `wandb login`, or set WANDB_MODE=offline.",
    "tensorboard": "It needs `pip install tensorboard`, and a folder that it can write.",
}


class Tracking:
    def __init__(self, settings: Settings, folder: Path, log: Log, run_id: str) -> None:
        self._enabled = settings.trainer.logger
        self._tracker_arguments = (settings, folder, run_id)
        self._log = log
        self._feeds: list[_Feed] = []
        self._environment = ExitStack()

    def start(self, next_step: int, history: History) -> None:
        """Call at the run's start, and whenever it returns to a checkpoint. `history` has the earlier steps."""
        self._feeds = self._feeds or [
            _Feed(name, partial(open_tracker, *self._tracker_arguments), self._log)
            for name, open_tracker in TRACKERS.items()
            if name in self._enabled
        ]
        steps_so_far = list(history)  # a tracker may open much later, when the caller's list has grown
        for feed in self._feeds:
            feed.send(lambda tracker: tracker.start(next_step, steps_so_far))

    def log(self, step: int, metrics: Metrics, samples: Sequence[Sample] = ()) -> None:
        for feed in self._feeds:
            feed.send(lambda tracker: tracker.log(step, metrics, samples))

    def log_finding(self, step: int, kind: str, text: str) -> None:
        """Sends a health finding to every tracker."""
        for feed in self._feeds:
            feed.send(lambda tracker: tracker.log_finding(step, kind, redact(text)))

    def abandon(self) -> None:
        """Drops the trackers, so that the exit does not wait for their uploads."""
        self._feeds = []

    def __enter__(self) -> Self:
        # wandb reports its errors to an outside service, and only this variable turns that off.
        reporting = os.environ.get("WANDB_ERROR_REPORTING", "false")
        self._environment.enter_context(environment_variables(WANDB_ERROR_REPORTING=reporting))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for feed in self._feeds:
            feed.close(failed=kind is not None)
        for feed in self._feeds:
            feed.wait()
        self._environment.close()


class _Feed:
    """One tracker's thread and its queue of calls.

    If the tracker does not open, the thread tries again while the calls wait in the queue, so no step is lost.
    If a call fails, the later ones are still made. Each of the two failures gets one warning.
    """

    def __init__(self, name: str, open_tracker: Callable[[], Tracker], log: Log) -> None:
        self._name = name
        self._log = log
        self._warned: set[str] = set()
        self._closing = threading.Event()
        self._calls: queue.SimpleQueue[Callable[[Tracker], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[open_tracker], name=name, daemon=True)
        self._thread.start()

    def send(self, call: Callable[[Tracker], None]) -> None:
        self._calls.put(call)

    def close(self, failed: bool) -> None:
        """Returns at once. The thread ends when it has made the calls in the queue."""
        self.send(lambda tracker: tracker.close(failed))
        self._calls.put(None)
        self._closing.set()

    def wait(self) -> None:
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            logger.warning(
                CodedWarning(
                    "tracker_unfinished",
                    f"{self._name} had not finished after {CLOSE_SECONDS} s. metrics.jsonl has every step.",
                )
            )

    def _serve(self, open_tracker: Callable[[], Tracker]) -> None:
        tracker = self._open_with_retries(open_tracker)
        if tracker is None:
            logger.warning(
                CodedWarning(
                    "tracker_never_started",
                    f"{self._name} never started, so it has none of this run. metrics.jsonl has every step.",
                )
            )
            return
        logger.info(f"Logging to {self._name}: {tracker.place}")
        for call in iter(self._calls.get, None):
            try:
                call(tracker)
            except Exception as error:
                self._warn_once(error, "The run goes on, and metrics.jsonl has every step.")

    def _open_with_retries(self, open_tracker: Callable[[], Tracker]) -> Tracker | None:
        """The end of the run cuts the pause short for one last attempt. Returns None if that fails too."""
        pause = FIRST_RETRY_SECONDS
        while True:
            is_last_attempt = self._closing.is_set()
            try:
                return open_tracker()
            except Exception as error:  # another project's client can raise anything
                self._warn_once(error, f"The run goes on, and keeps trying to start it. {_REMEDIES[self._name]}")
            if is_last_attempt:
                return None
            self._closing.wait(pause)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    def _warn_once(self, error: Exception, outcome: str) -> None:
        if outcome not in self._warned:
            self._warned.add(outcome)
            traceback.print_exc(file=self._log)
            logger.warning(CodedWarning("tracker_failed", f"{self._name} failed: {first_line(error)}\n{outcome}"))
