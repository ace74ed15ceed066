"""The driver's side of distillation: which teacher an episode has, and what that teacher makes of its tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch

from rlcore.algorithms.distillation import Divergence, HeldOutKL
from rlcore.batching.batch import Batch
from rlcore.settings.schema.distillation import DistillationSettings
from rlcore.types import Episode
from trainer.observability.stopwatch import Stopwatch
from workers.cluster.group import WorkerGroup
from workers.roles.hosted import Teacher
from workers.roles.models import Models
from workers.roles.trainer import Trainer

_COLUMNS = ("teacher_logprobs", "teacher_top_ids", "teacher_top_logprobs")  # the teacher's outputs, in their order
# The held-out KL takes this many episodes at a time, since the driver holds the top k for each of their tokens.
_HELD_OUT_EPISODES = 512


def teacher_key_of(column: str, data_source: str, columns: Mapping[str, Any]) -> str | None:
    """The value that chooses a row's teacher. `column` is `distillation.teacher_key`.

    A row's `data_source` may come from its file's name or from another column, so the named column comes first.
    """
    value = columns.get(column)
    stated = "" if value is None else str(value).strip()
    return stated or (data_source if column == "data_source" else None)


@dataclass(frozen=True)
class Teachers:
    workers: WorkerGroup
    by_key: dict[str | None, Teacher]
    key_column: str
    divergence: Divergence
    timed: Stopwatch

    @classmethod
    def of(
        cls, workers: WorkerGroup, teachers: Sequence[Teacher], settings: DistillationSettings, timed: Stopwatch
    ) -> Self:
        """`teachers` are in the order of the settings."""
        stop_ids = next((teacher.student_stop_ids for teacher in teachers if teacher.student_stop_ids), ())
        return cls(
            workers=workers,
            by_key={own.key: teacher for own, teacher in zip(settings.teachers.values(), teachers, strict=True)},
            key_column=settings.teacher_key,
            divergence=Divergence(settings.distillation_loss, stop_ids),
            timed=timed,
        )

    def add_columns(self, batch: Batch, episodes: Sequence[Episode]) -> Batch:
        """Adds the columns that the distillation loss reads. `episodes` are those of the batch."""
        with self.timed("teacher"):
            return self._scored(batch, episodes, self.divergence.settings.uses_top_k)

    def held_out_kl(self, episodes: Iterable[Episode]) -> float:
        """The mean KL divergence from the teacher to the actor, over the tokens that `episodes` sampled, if any."""
        objective = HeldOutKL(self.divergence)
        sampled = (episode for episode in episodes if episode.sampled_ids)
        total = 0.0
        tokens = 0
        while part := list(islice(sampled, _HELD_OUT_EPISODES)):
            tokens += sum(len(episode.sampled_ids) for episode in part)
            batch = objective.prepare(self._scored(Batch.from_episodes(part), part, with_top_k=True), seed=0)
            total += self.workers.call(Trainer.forward, batch, objective)["kl"]
        return total / tokens if tokens else math.nan

    def _scored(self, batch: Batch, episodes: Sequence[Episode], with_top_k: bool) -> Batch:
        chosen = [self._teacher_of(episode) for episode in episodes]
        columns = {"merges_stops": batch.per_token(torch.tensor([bool(each.student_stop_ids) for each in chosen]))}
        for teacher in dict.fromkeys(each.role for each in chosen):
            is_taught = torch.tensor([each.role == teacher for each in chosen])
            rows = batch.without_replay().select_episodes(is_taught.nonzero()[:, 0].tolist())
            outputs = self.workers.call(Models.score_as_teacher, rows, teacher, with_top_k)
            for name, output in zip(_COLUMNS, outputs, strict=False):
                if name not in columns:
                    columns[name] = output.new_zeros(len(batch.loss_mask), *output.shape[1:])
                columns[name][batch.per_token(is_taught)] = output
        return batch.with_columns(**columns)

    def _teacher_of(self, episode: Episode) -> Teacher:
        if len(self.by_key) == 1:
            return next(iter(self.by_key.values()))
        return self.by_key[teacher_key_of(self.key_column, episode.task.data_source, episode.task.columns)]
