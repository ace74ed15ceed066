"""One engine of a pipelined run, through its lives."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future

from rlcore.errors import UserError, WorkersLost
from rlcore.types import Metrics
from trainer.background import in_background
from workers.cluster.group import WorkerGroup
from workers.roles.pipelined import ReceivingWorker
from workers.weight_sync.group import WeightSyncAddress


class Replica:
    """It starts, is up, and serves once it has weights. After a loss it does neither until the next `start`."""

    workers: WorkerGroup
    sync_group: WeightSyncAddress

    def __init__(self, start_workers: Callable[[], WorkerGroup]) -> None:
        self._start_workers, self.load = start_workers, 0  # requests
        self._busy, self._busy_since = 0.0, 0.0
        self.start()

    def start(self) -> None:
        """Returns at once."""
        self.serves, self.started = False, time.monotonic()
        self._starting: Future[WorkerGroup] | None = in_background(self._start_workers)
        self.loss: WorkersLost | None = None  # last, or a late word of the same death would count as another

    def wait(self) -> None:
        """Until it has started, or failed to."""
        if self._starting:
            try:
                self.workers = self._starting.result()
            finally:
                self._starting = None
            self.sync_group = WeightSyncAddress(uuid.uuid4().hex, self.workers.rendezvous, self.workers.devices.workers)

    def is_up(self) -> bool:
        if self._starting and self._starting.done():
            try:
                self.wait()
            except (UserError, WorkersLost) as error:  # it has started before, so its settings are not the cause
                self.loss = WorkersLost(f"it did not start again: {error}")
        return not (self._starting or self.loss)

    def answers(self) -> bool:
        """A death goes unseen while it has no request."""
        try:
            self.workers.call(ReceivingWorker.process_id)
        except WorkersLost as loss:
            self.lose(self.workers, loss)
        return not self.loss

    def receive(self, version: int) -> Metrics:
        """Waits for the trainer's broadcast. Returns its peaks of memory."""
        try:
            peaks = (workers := self.workers).call(ReceivingWorker.receive_weights, self.sync_group, version)
        except Exception as error:
            self.lose(workers, WorkersLost(str(error)))  # which also frees a trainer that waits for it
            raise
        self.serves = not self.loss
        return peaks

    def lose(self, workers: WorkerGroup, loss: WorkersLost) -> None:
        """`workers` may be those of an earlier life."""
        if workers is self.workers and not (self.loss or self._starting):
            self.serves, self.loss = False, loss
            workers.close()

    def add_load(self, requests: int) -> None:
        self._busy, self._busy_since = self.busy_seconds(), time.monotonic()
        self.load += requests

    def busy_seconds(self) -> float:
        return self._busy + (time.monotonic() - self._busy_since) * bool(self.load)

    def close(self) -> None:
        if self._starting:
            self._starting.add_done_callback(_close_if_started)
        elif hasattr(self, "workers"):
            self.lose(self.workers, WorkersLost("the run has no more use for it"))


def _close_if_started(start: Future[WorkerGroup]) -> None:
    if not start.exception():
        start.result().close()
