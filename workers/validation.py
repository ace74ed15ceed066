"""The worker of a run that only validates."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from rlcore.checkpoint import Checkpoint
from rlcore.errors import UserError
from workers.cluster.dispatch import dispatch
from workers.cluster.host import WorkerContext
from workers.model.loading import fingerprint, open_model
from workers.model.lora import open_merged
from workers.model.trained import open_trained
from workers.roles import Roles
from workers.rollout.worker import RolloutWorker


class ValidationWorker(RolloutWorker):
    """Samples from a checkpoint that was trained from the launch's model, as verl does, or else from that model."""

    def __init__(
        self, context: WorkerContext, roles: Roles, checkpoint: Checkpoint | None = None, required: bool = False
    ) -> None:
        self.validates_checkpoint = checkpoint is not None
        super().__init__(context, roles)
        model, self._checkpoint = roles.policy.model, checkpoint
        if checkpoint and checkpoint.manifest.identity.models["actor"] != fingerprint(open_model(model)):
            if required:
                raise UserError(f"{checkpoint.path} was trained from another model than {model.path}.")
            self._checkpoint = None
        self._start_engine()

    @dispatch()
    def step_of_weights(self) -> int:
        return self._checkpoint.step if self._checkpoint else 0

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        settings = self._roles.policy.model
        with tempfile.TemporaryDirectory() as scratch:
            model = (
                open_trained(self._checkpoint, settings, Path(scratch)) if self._checkpoint else open_merged(settings)
            )
        for name, parameter in model.named_parameters():
            yield name, parameter.detach().to(self.engine.dtype)

    def _choices(self) -> list[tuple[str, str]]:
        source = self._checkpoint.path if self._checkpoint else self._roles.policy.model.path
        return [
            ("Weights", f"from {source}"),
            ("Types", f"sampling in {str(self.engine.dtype).removeprefix('torch.')}"),
        ]
