"""One engine of a pipelined run, across its restarts."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future

from rlcore.errors import UserError, WorkersLost
from trainer.background import in_background
from workers.cluster.group import WorkerGroup
from workers.roles.generator import EngineStatus, Generator
from workers.roles.weight_sources import ReceivedWeights
from workers.roles.worker import Worker
from workers.weight_sync.group import WeightSyncAddress


class Replica:
    """An engine's workers. They serve requests once they have started and received weights.

    After a loss the replica is down until the next `start`.
    """

    workers: WorkerGroup
    sync_group: WeightSyncAddress

    def __init__(self, start_workers: Callable[[], WorkerGroup]) -> None:
        self._start_workers = start_workers
        self.load = 0  # requests in flight
        self.receiving = False  # requests wait while it takes new weights
        self._busy = 0.0
        self._busy_since = 0.0
        self.start()

    def start(self) -> None:
        """Starts new workers in the background, and returns at once."""
        self.serves = False
        self.started = time.monotonic()
        self._starting: Future[WorkerGroup] | None = in_background(self._start_workers)
        self.loss: WorkersLost | None = None  # set last, or a late report of the same loss would count as a new one

    def wait(self) -> None:
        """Waits until the workers have started. Raises if they fail to."""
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
        """Whether the workers respond to a call. Without this check, a dead engine with no requests goes unnoticed."""
        try:
            self.workers.call(Worker.process_id)
        except WorkersLost as loss:
            self.lose(self.workers, loss)
        return not self.loss

    def receive(self, version: int) -> EngineStatus:
        """Waits for the trainer's weight broadcast, and loads it into the engine."""
        workers = self.workers
        self.receiving = True
        try:
            workers.call(ReceivedWeights.expect_sender, self.sync_group)
            status = workers.call(Generator.start_generating, version)
        except Exception as error:
            self.lose(workers, WorkersLost(str(error)))  # which also frees a trainer that waits for it
            raise
        finally:
            self.receiving = False
        self.serves = not self.loss
        return status

    def lose(self, workers: WorkerGroup, loss: WorkersLost) -> None:
        """Marks the engine as lost and closes its workers. Does nothing if `workers` are from before a restart."""
        if workers is self.workers and not (self.loss or self._starting):
            self.serves = False
            self.loss = loss
            workers.close()

    def add_load(self, requests: int) -> None:
        self._busy = self.busy_seconds()
        self._busy_since = time.monotonic()
        self.load += requests

    def busy_seconds(self) -> float:
        if not self.load:
            return self._busy
        return self._busy + (time.monotonic() - self._busy_since)

    def close(self) -> None:
        if self._starting:
            self._starting.add_done_callback(_close_if_started)
        elif hasattr(self, "workers"):
            self.lose(self.workers, WorkersLost("the run has no more use for it"))


def _close_if_started(start: Future[WorkerGroup]) -> None:
    if not start.exception():
        start.result().close()
