"""The hybrid engine: one worker hosts the trained models and the rollout engine on one device."""

from collections.abc import Iterator

from torch import Tensor

from workers.cluster.host import WorkerContext
from workers.roles.hosted import Roles
from workers.roles.rollout import RolloutWorker
from workers.roles.training import TrainingWorker


class HybridWorker(TrainingWorker, RolloutWorker):
    """Generation and training take turns with the device's memory. A step calls, in this order:

    `start_generating`, `generate`, `sleep`, the scoring passes, and `backward` and `step` for each mini-batch.
    """

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._start_engine()

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        return self.actor.gather(self.engine.dtype)

    def _make_room(self) -> None:
        self._offload_all_but(None)
        super()._make_room()
