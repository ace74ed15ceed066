"""One step of learning: from trajectories to advantages, mini-batches and updates."""

import math
import random
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby
from statistics import fmean

import torch

from rlcore.algorithms.advantages import ESTIMATORS
from rlcore.algorithms.aggregation import loss_weights
from rlcore.algorithms.lr_schedule import learning_rate
from rlcore.algorithms.objective import actor_objective
from rlcore.batch import Batch
from rlcore.seeds import derive_seed
from rlcore.settings.schema import Settings
from rlcore.types import Metrics, Trajectory
from trainer.stopwatch import Stopwatch
from workers.cluster.group import WorkerGroup
from workers.hybrid import HybridWorker


class Learner:
    def __init__(self, workers: WorkerGroup, settings: Settings, total_steps: int, timed: Stopwatch) -> None:
        self._workers, self._total_steps, self._timed = workers, total_steps, timed
        self._actor, self._algorithm = settings.actor_rollout_ref.actor, settings.algorithm
        self._scale_factor = self._actor.loss_scale_factor or settings.data.max_response_length
        self._seed = settings.trainer.seed

    def learn(self, step: int, trajectories: list[Trajectory]) -> Metrics:
        batch = Batch.from_trajectories(trajectories)
        mini_batches = list(self._deal(batch, step))
        if len(mini_batches) > 1:  # a lone update's own log-probs are the old ones
            with self._timed("old_log_prob"):
                batch = batch.with_columns(old_logprobs=self._workers.call(HybridWorker.actor_logprobs, batch))
        if self._actor.uses_reference:
            with self._timed("ref"):
                batch = batch.with_columns(ref_logprobs=self._workers.call(HybridWorker.reference_logprobs, batch))
        rewards = torch.tensor([t.grade.score for t in trajectories], dtype=torch.float64)
        estimate = ESTIMATORS[self._algorithm.adv_estimator]
        advantages = estimate(batch, rewards, self._algorithm)
        batch = batch.with_columns(advantages=advantages)

        rate = learning_rate(self._actor.optim, step, self._total_steps)
        with self._timed("update_actor"):
            updates = [self._update(batch.select(rows), rate) for rows in mini_batches]
        applied = [update for update in updates if math.isfinite(update["actor/grad_norm"])]
        means = {name: fmean(update[name] for update in applied or updates) for name in updates[0]}
        means |= {f"critic/advantages/{name}": float(getattr(advantages, name)()) for name in ("mean", "max", "min")}
        return means | {"actor/lr": rate, "actor/skipped_updates": len(updates) - len(applied)}

    def _deal(self, batch: Batch, step: int) -> Iterator[list[int]]:
        """Each update's rows. A mini-batch is made of whole groups."""
        groups = [list(rows) for _, rows in groupby(range(len(batch)), batch.groups.tolist().__getitem__)]
        size = self._actor.ppo_mini_batch_size
        for epoch in range(self._actor.ppo_epochs):
            if self._actor.shuffle:
                random.Random(derive_seed(self._seed, "mini-batches", step, epoch)).shuffle(groups)
            for start in range(0, len(groups), size):
                yield list(chain.from_iterable(groups[start : start + size]))

    def _update(self, mini_batch: Batch, rate: float) -> Metrics:
        weighted = mini_batch.with_columns(
            loss_weights=loss_weights(mini_batch, self._actor.loss_agg_mode, self._scale_factor),
            mean_weights=loss_weights(mini_batch, "token-mean", self._scale_factor),
        )
        objective = partial(actor_objective, settings=self._actor)
        metrics: Metrics = self._workers.call(HybridWorker.backward, weighted, objective)
        return metrics | {"actor/grad_norm": self._workers.call(HybridWorker.step, rate)}
