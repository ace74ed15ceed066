"""The driver's view of the rollout engines."""

from rlcore.types import Metrics
from workers.cluster.group import WorkerGroup
from workers.rollout.worker import RolloutWorker


class Engines:
    """They start asleep. Waking may cost a weight sync, so it is left until there is something to generate."""

    def __init__(self, workers: WorkerGroup) -> None:
        self.workers, self._awake = workers, False

    def publish_weights(self, step: int) -> Metrics:
        """From now on, samples come from the weights after `step`. Returns the workers' peaks of memory."""
        peaks = self.workers.call(RolloutWorker.start_generating, step)
        self._awake = True
        return peaks

    def wake(self) -> None:
        if not self._awake:
            self.workers.call(RolloutWorker.wake)
            self._awake = True

    def sleep(self) -> None:
        if self._awake:
            self.workers.call(RolloutWorker.sleep)
            self._awake = False
