"""Splits a step's batch into mini-batches, and takes an optimizer step on each, for the actor or the critic."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from statistics import fmean

from rlcore.algorithms.lr_schedule import learning_rate
from rlcore.algorithms.objective import Objective
from rlcore.batching.batch import Batch, offsets_of
from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError
from rlcore.seeds import derive_seed
from rlcore.settings.schema.roles import ActorSettings, CriticSettings
from rlcore.types import Metrics
from workers.cluster.dispatch import add_up
from workers.cluster.group import WorkerGroup
from workers.roles.trainer import TrainedRole, Trainer

logger = logging.getLogger(__name__)

_LOSSES = ("actor/pg_loss", "critic/vf_loss")


class Updater:
    def __init__(
        self,
        workers: WorkerGroup,
        role: TrainedRole,
        settings: ActorSettings | CriticSettings,
        seed: int,
        total_steps: int,
        lr_scale: float = 1.0,
    ) -> None:
        self._workers = workers
        self._role = role
        self._total_steps = total_steps
        self._settings = settings
        self._seed = seed
        self._lr_scale = lr_scale
        self.optimizer_steps = 0  # counted when a step starts, so a failed one counts too

    def minibatches(self, batch: Batch, episodes: Sequence[int], step: int) -> Iterator[list[int]]:
        """Yields each mini-batch's episode indices, sorted so that a group stays together and shares its prompt.

        `episodes` has every index of the batch, or a resample of the same size. `ppo_mini_batch_size` counts groups, so
        `episodes` is first cut into pieces of the same sizes as the batch's groups.
        """
        size = self._settings.ppo_mini_batch_size
        epochs = self._settings.ppo_epochs
        assert size and epochs
        _, group_sizes = batch.episode_groups.unique_consecutive(return_counts=True)
        groups = [episodes[start:end] for start, end in pairwise(offsets_of(group_sizes).tolist())]
        for epoch in range(epochs):
            if self._settings.shuffle:
                random.Random(derive_seed(self._seed, "mini-batches", step, epoch)).shuffle(groups)
            for start in range(0, len(groups), size):
                yield sorted(chain.from_iterable(groups[start : start + size]))

    def update(
        self,
        batch: Batch,
        episodes: Sequence[int],
        objective: Objective,
        step: int,
        check_first: Callable[[Metrics], None] | None = None,
    ) -> Metrics:
        """Runs all of a step's optimizer updates, and returns their mean metrics.

        `step` counts this model's own steps, from 1. `check_first` is called with the first mini-batch's metrics,
        before any weight changes.
        """
        rate = self._lr_scale * learning_rate(self._settings.optim, step, self._total_steps)
        updates = []
        for number, chosen in enumerate(self.minibatches(batch, episodes, step)):
            seed = derive_seed(self._seed, "picks", step, number)
            mini_batch = objective.prepare(batch.select_episodes(chosen), seed)
            metrics = self._accumulate(mini_batch, objective)
            if check_first and number == 0:
                check_first(metrics)
            self.optimizer_steps += 1
            norm = self._workers.call(Trainer.step, rate, self._role)
            updates.append(metrics | {f"{self._role}/grad_norm": norm})
        applied = [update for update in updates if math.isfinite(update[f"{self._role}/grad_norm"])]
        counted = applied or updates
        names = dict.fromkeys(chain(*counted))
        means = {name: fmean(update[name] for update in counted if name in update) for name in names}
        return means | {f"{self._role}/lr": rate, f"{self._role}/skipped_updates": len(updates) - len(applied)}

    def _accumulate(self, mini_batch: Batch, objective: Objective) -> Metrics:
        """Accumulates a mini-batch's gradient on the workers, and returns its metrics.

        Only episodes that may have a gradient take the backward pass. The others take a forward pass for the metrics,
        unless they are fully masked.
        """
        live = mini_batch.per_episode_sum(mini_batch.columns["live"].long()) > 0
        trained = mini_batch.per_episode_sum(mini_batch.loss_mask.long()) > 0
        # Run backward even with no episodes: AdamW still steps on a zero gradient, but skips a missing one.
        partial_metrics = [self._backward(mini_batch.select_episodes(live.nonzero()[:, 0].tolist()), objective)]
        forward_only = trained & ~live
        if forward_only.any():
            rows = mini_batch.select_episodes(forward_only.nonzero()[:, 0].tolist())
            partial_metrics.append(self._workers.call(Trainer.forward, rows, objective, self._role))
        # With no trained token there is no entropy or KL to report, and a 0 would read as a collapse.
        totals = add_up(partial_metrics)
        metrics = {name: value for name, value in totals.items() if trained.any() or name in _LOSSES}
        return metrics | {f"{self._role}/backward_share": float(live.float().mean())}

    def _backward(self, rows: Batch, objective: Objective) -> Metrics:
        """Runs the backward pass. If memory runs out, retries with smaller micro-batches for the same gradient."""
        while True:
            result = self._workers.call(Trainer.backward, rows, objective, self._role)
            if not result.out_of_memory:
                return result.metrics
            longest = max(rows.offsets.diff().tolist(), default=1)
            size = self._workers.call(Trainer.use_less_memory, self._role, longest)
            if not size:
                raise UserError(
                    f"The {self._role}'s update ran out of memory on one sequence of {longest:,} tokens, even with "
                    "recomputation.\nTurn on param_offload and optimizer_offload, lower the length limits, "
                    "or use more devices."
                )
            logger.warning(
                CodedWarning(
                    "update_out_of_memory",
                    f"the {self._role}'s update ran out of memory. It continues in {size}. The result is the same.",
                )
            )
