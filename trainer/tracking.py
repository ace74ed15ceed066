"""Feeds each tracker from a thread of its own, so that one that fails or hangs cannot end or hold up a run."""

import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from rlcore.errors import first_line
from rlcore.settings.schema import Settings
from rlcore.types import History, Metrics
from trainer.console import Console
from trainer.trackers import TRACKERS, UPLOAD_SECONDS, Sample, Tracker

CLOSE_SECONDS = UPLOAD_SECONDS + 30
_REMEDIES = {
    "wandb": "Check `wandb login`, or set WANDB_MODE=offline.",
    "tensorboard": "It needs `pip install tensorboard`, and a folder that it can write.",
}


class Tracking:
    def __init__(self, settings: Settings, folder: Path, console: Console, run_id: str) -> None:
        self._opening = settings, folder, run_id
        self._console, self._feeds = console, list[_Feed]()

    def start(self, next_step: int, history: History) -> None:
        """At the run's start, and each time that it goes back to a checkpoint. `history` has the steps before."""
        self._feeds = self._feeds or [
            _Feed(name, partial(open_tracker, *self._opening), self._console)
            for name, open_tracker in TRACKERS.items()
            if name in self._opening[0].trainer.logger
        ]
        for feed in self._feeds:
            feed.send(lambda tracker: tracker.start(next_step, history))

    def log(self, step: int, metrics: Metrics, samples: Sequence[Sample] = ()) -> None:
        for feed in self._feeds:
            feed.send(lambda tracker: tracker.log(step, metrics, samples))

    def tell(self, step: int, kind: str, text: str) -> None:
        for feed in self._feeds:
            feed.send(lambda tracker: tracker.tell(step, kind, text))

    def abandon(self) -> None:
        """The exit then waits for no upload."""
        self._feeds = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for feed in self._feeds:
            feed.send(lambda tracker: tracker.close(failed=kind is not None), None)
        for feed in self._feeds:
            feed.wait()


class _Feed:
    """A tracker's first failure is told. One that did open is still given the later steps."""

    def __init__(self, name: str, open_tracker: Callable[[], Tracker], console: Console) -> None:
        self._name, self._console, self._has_failed = name, console, False
        self._calls: queue.SimpleQueue[Callable[[Tracker], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[open_tracker], name=name, daemon=True)
        self._thread.start()

    def send(self, *calls: Callable[[Tracker], None] | None) -> None:
        """None ends the thread."""
        for call in calls if self._thread.is_alive() else ():
            self._calls.put(call)

    def wait(self) -> None:
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._console.warn(f"{self._name} had not finished after {CLOSE_SECONDS} s. metrics.jsonl has every step.")

    def _serve(self, open_tracker: Callable[[], Tracker]) -> None:
        try:
            tracker = open_tracker()
        except Exception as error:  # another project's client can raise anything
            self._tell(error, f"The run goes on without it. {_REMEDIES[self._name]}")
            return
        self._console.say(f"Logging to {self._name}: {tracker.place}")
        for call in iter(self._calls.get, None):
            try:
                call(tracker)
            except Exception as error:
                self._tell(error, "The run goes on, and metrics.jsonl has every step.")

    def _tell(self, error: Exception, outcome: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            traceback.print_exc(file=self._console.log)
            self._console.warn(f"{self._name} failed: {first_line(error)}\n{outcome}")
