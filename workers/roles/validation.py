"""The worker of a run that only validates."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor
from transformers import PreTrainedModel

from rlcore.checkpoint import Checkpoint
from rlcore.errors import UserError
from workers.cluster.dispatch import dispatch
from workers.cluster.host import WorkerContext
from workers.model.loading import fingerprint, open_model
from workers.model.lora import open_merged
from workers.model.trained import open_trained
from workers.roles.hosted import Roles
from workers.roles.rollout import RolloutWorker


@dataclass(frozen=True)
class TrainedWeights:
    """A checkpoint, or the folder of a run's final model."""

    path: Path
    step: int
    starting_model: str | None  # the starting model's fingerprint, or None if it is known to match this launch
    checkpoint: Checkpoint | None = None

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.path, checkpoint.step, checkpoint.manifest.identity.models["actor"], checkpoint)


class ValidationWorker(RolloutWorker):
    """Generates from `trained` if those weights were trained from the configured model, as verl does.

    Otherwise it generates from the configured model itself, or raises an error if `trained` is `required`.
    """

    def __init__(
        self, context: WorkerContext, roles: Roles, trained: TrainedWeights | None = None, required: bool = False
    ) -> None:
        self.validates_checkpoint = bool(trained and trained.checkpoint)
        super().__init__(context, roles)
        model = roles.policy.model
        self._trained = trained
        self._passed_over: Path | None = None
        if trained and trained.starting_model not in (None, fingerprint(open_model(model))):
            if required:
                raise UserError(f"{trained.path} was trained from another model than {model.path}.")
            self._trained = None
            self._passed_over = trained.path
        self._start_engine()

    @dispatch()
    def step_of_weights(self) -> int:
        return self._trained.step if self._trained else 0

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._open_weights().named_parameters():
            yield name, parameter.detach().to(self.engine.dtype)

    def _open_weights(self) -> PreTrainedModel:
        settings = self._roles.policy.model
        if self._trained is None:
            return open_merged(settings)
        if self._trained.checkpoint is None:  # any adapter is merged into a final model already
            return open_model(settings.model_copy(update={"path": str(self._trained.path)}))
        with tempfile.TemporaryDirectory() as scratch:
            return open_trained(self._trained.checkpoint, settings, Path(scratch))

    def _choices(self) -> list[tuple[str, str]]:
        source = str(self._trained.path if self._trained else self._roles.policy.model.path)
        if self._passed_over:
            source += f", since {self._passed_over} was trained from another model"
        return [
            ("Weights", f"from {source}"),
            ("Types", f"sampling in {str(self.engine.dtype).removeprefix('torch.')}"),
        ]
