"""Where an engine gets its weights: from the actor on its device, from other workers, or from the disk."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlcore.checkpoint import Checkpoint
from rlcore.errors import UserError
from rlcore.settings.schema.roles import ModelSettings
from workers.cluster.dispatch import dispatch
from workers.cluster.host import WorkerContext
from workers.model.loading import fingerprint, open_model
from workers.model.lora import open_merged
from workers.model.storage.trained import open_trained
from workers.model.vision import remove_vision, renamed, text_only_renames
from workers.roles.models import Models
from workers.weight_sync.group import WeightSyncAddress, WeightSyncGroup


class WeightSource(Protocol):
    def read(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and the full tensor of each parameter, in the engine's `dtype`."""

    def describe(self, dtype: torch.dtype) -> list[tuple[str, str]]:
        """Returns any (label, text) rows for the printed plan."""


@dataclass(frozen=True)
class ActorWeights:
    """The weights that are being trained on the same device."""

    models: Models

    def read(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        return self.models.sharded["actor"].gather(dtype)

    def describe(self, dtype: torch.dtype) -> list[tuple[str, str]]:
        return []


class ReceivedWeights:
    """The weights that a `WeightSender` on another device broadcasts."""

    def __init__(self, context: WorkerContext, timeout_seconds: float) -> None:
        self._context = context
        self._timeout_seconds = timeout_seconds
        self._group: WeightSyncGroup | None = None

    @dispatch()
    async def expect_sender(self, address: WeightSyncAddress) -> None:
        """Says where the sender will connect."""
        self._address = address

    def read(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        if self._group is None:  # the sender is rank 0 of the group
            rank = self._context.rank + 1
            self._group = WeightSyncGroup(self._address, rank, self._context.device, self._timeout_seconds)
        yield from self._group.receive()

    def describe(self, dtype: torch.dtype) -> list[tuple[str, str]]:
        return []


@dataclass(frozen=True)
class TrainedWeights:
    """A checkpoint, or the folder of a run's final model."""

    path: Path
    step: int
    starting_model: str | None  # the starting model's fingerprint, or None if it is known to match this launch
    checkpoint: Checkpoint | None = None
    required: bool = False  # the user named these weights, so no others may take their place

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, required: bool) -> Self:
        starting_model = checkpoint.manifest.identity.models["actor"]
        return cls(checkpoint.path, checkpoint.step, starting_model, checkpoint, required)


class StoredWeights:
    """The weights of `trained`, if they were trained from the configured model, as in verl.

    Otherwise those of the configured model itself, unless `trained` is required.
    """

    def __init__(self, model: ModelSettings, trained: TrainedWeights | None, with_vision: bool = False) -> None:
        self._model = model
        self._with_vision = with_vision
        self._trained = trained
        self._passed_over: Path | None = None
        self._renames: dict[str, str] = {}
        if trained is None:
            return
        starting_model = open_model(model)
        self._renames = text_only_renames(starting_model)
        if trained.starting_model not in (None, fingerprint(starting_model)):
            if trained.required:
                raise UserError(f"{trained.path} was trained from another model than {model.path}.")
            self._trained = None
            self._passed_over = trained.path

    @dispatch()
    def step_of_weights(self) -> int:
        return self._trained.step if self._trained else 0

    def read(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._open().named_parameters():
            yield renamed(name, self._renames), parameter.detach().to(dtype)

    def describe(self, dtype: torch.dtype) -> list[tuple[str, str]]:
        source = str(self._trained.path if self._trained else self._model.path)
        if self._passed_over:
            source += f", since {self._passed_over} was trained from another model"
        return [("Weights", f"from {source}"), ("Precision", f"sampling in {str(dtype).removeprefix('torch.')}")]

    def _open(self) -> PreTrainedModel:
        if self._trained is None:
            return open_merged(self._model, self._with_vision)
        if self._trained.checkpoint is None:  # any adapter is merged into a final model already
            final = self._model.model_copy(update={"path": str(self._trained.path)})
            return open_model(final, with_vision=self._with_vision)
        with tempfile.TemporaryDirectory() as scratch:
            model = open_trained(self._trained.checkpoint, self._model, Path(scratch), self._with_vision)
        if not self._with_vision:
            remove_vision(model)
        return model
