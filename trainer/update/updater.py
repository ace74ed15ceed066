"""Takes one model through a step's mini-batches."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from statistics import fmean

from rlcore.algorithms.lr_schedule import learning_rate
from rlcore.algorithms.objective import Objective
from rlcore.batching.batch import Batch, offsets_of
from rlcore.errors import UserError
from rlcore.seeds import derive_seed
from rlcore.settings.schema import Settings
from rlcore.types import Metrics
from workers.cluster.dispatch import add_up
from workers.cluster.group import WorkerGroup
from workers.fsdp.model import OUT_OF_MEMORY
from workers.roles.training import TrainedRole, TrainingWorker

logger = logging.getLogger(__name__)

_LOSSES = ("actor/pg_loss", "critic/vf_loss")


class Updater:
    def __init__(
        self,
        workers: WorkerGroup,
        role: TrainedRole,
        settings: Settings,
        total_steps: int,
        lr_scale: float = 1.0,
    ) -> None:
        self._workers = workers
        self._role = role
        self._total_steps = total_steps
        self._settings = settings.actor_rollout_ref.actor if role == "actor" else settings.critic_like_actor
        self._seed = settings.trainer.seed
        self._lr_scale = lr_scale
        self.optimizer_steps = 0  # that have started, so a failed one counts

    def minibatches(self, batch: Batch, episodes: Sequence[int], step: int) -> Iterator[list[int]]:
        """Each update's episodes, in rising order so that a group shares its prompt.

        `episodes` are all of the batch's, or as many drawn from them. `ppo_mini_batch_size` counts groups, so they
        are handed out as many at a time as each of the batch's groups has.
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
        """`step` counts this model's own steps, from 1. `check_first` sees a mini-batch's figures before any change."""
        rate, updates = self._lr_scale * learning_rate(self._settings.optim, step, self._total_steps), []
        for number, chosen in enumerate(self.minibatches(batch, episodes, step)):
            mini_batch = objective.prepare(
                batch.select_episodes(chosen), derive_seed(self._seed, "picks", step, number)
            )
            metrics = self._accumulate(mini_batch, objective)
            if check_first and number == 0:
                check_first(metrics)
            self.optimizer_steps += 1
            norm = self._workers.call(TrainingWorker.step, rate, self._role)
            updates.append(metrics | {f"{self._role}/grad_norm": norm})
        applied = [update for update in updates if math.isfinite(update[f"{self._role}/grad_norm"])]
        counted = applied or updates
        means = {name: fmean(u[name] for u in counted if name in u) for name in dict.fromkeys(chain(*counted))}
        return means | {f"{self._role}/lr": rate, f"{self._role}/skipped_updates": len(updates) - len(applied)}

    def _accumulate(self, mini_batch: Batch, objective: Objective) -> Metrics:
        """Only episodes that may have a gradient take the backward pass, and fully masked ones take no pass."""
        live = mini_batch.per_episode_sum(mini_batch.columns["live"].long()) > 0
        trained = mini_batch.per_episode_sum(mini_batch.loss_mask.long()) > 0
        # The backward pass is made even with no episode, since AdamW steps on a gradient of 0 and not on none.
        shares = [self._backward(mini_batch.select_episodes(live.nonzero()[:, 0].tolist()), objective)]
        if (idle := trained & ~live).any():
            rows = mini_batch.select_episodes(idle.nonzero()[:, 0].tolist())
            shares.append(self._workers.call(TrainingWorker.forward, rows, objective, self._role))
        # With no trained token there is no entropy or KL to tell of, and a 0 would read as a collapse.
        metrics = {name: value for name, value in add_up(shares).items() if trained.any() or name in _LOSSES}
        return metrics | {f"{self._role}/backward_share": float(live.float().mean())}

    def _backward(self, rows: Batch, objective: Objective) -> Metrics:
        """The size of the micro-batches does not change the gradient, so one that does not fit is tried smaller."""
        while OUT_OF_MEMORY in (metrics := self._workers.call(TrainingWorker.backward, rows, objective, self._role)):
            longest = max(rows.offsets.diff().tolist(), default=1)
            if not (size := self._workers.call(TrainingWorker.use_less_memory, self._role, longest)):
                raise UserError(
                    f"The {self._role}'s update ran out of memory on one sequence of {longest:,} tokens, even with "
                    "recomputation.\nTurn on param_offload and optimizer_offload, lower the length limits, "
                    "or use more devices."
                )
            logger.warning(
                f"the {self._role}'s update ran out of memory. It goes on in {size}. The result is the same."
            )
        return metrics
