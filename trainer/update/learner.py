"""One training step: from graded episodes to advantages, and then the updates of the critic and the actor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from rlcore.algorithms.advantages import estimate_advantages, lambda_returns
from rlcore.algorithms.correction import importance_divisor, importance_weights
from rlcore.algorithms.kl_control import KLPenalty, kl_loss_coefficient
from rlcore.algorithms.objective import (
    GAP_METRIC,
    ActorObjective,
    CriticObjective,
    needs_old_logprobs,
    sampler_gaps,
    with_effective_sample_sizes,
)
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.algorithms.rejection import without_rejected
from rlcore.algorithms.rollouts import Rollouts
from rlcore.algorithms.selection import resample
from rlcore.batching.batch import Batch
from rlcore.rewards.failures import part_values
from rlcore.seeds import derive_seed, seed_globals
from rlcore.settings.names import TOKEN_BASELINES
from rlcore.settings.schema import Settings
from rlcore.settings.schema.algorithm import AlgorithmSettings
from rlcore.settings.schema.correction import CorrectionSettings
from rlcore.settings.schema.roles import CriticSettings, PolicyLossSettings, WorkerSettings
from rlcore.types import Metrics
from trainer.observability.metrics import critic_metrics, kept_set_metrics, spread, truncated_share
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.step_episodes import StepEpisodes
from trainer.update.agreement import PROBE_METRIC, AgreementGuard, probe_gaps
from trainer.update.teachers import Teachers
from trainer.update.updater import Updater
from workers.cluster.group import WorkerGroup
from workers.roles.models import SCORING_PHASES, ModelName, Models


@dataclass(frozen=True)
class LearnerSettings:
    algorithm: AlgorithmSettings
    correction: CorrectionSettings
    policy: WorkerSettings
    critic: CriticSettings | None
    critic_only_steps: int  # at the start of the run, before the actor is first updated
    uses_reference: bool
    response_limit: int
    streams: bool  # samples may be generated ahead of their step
    lags: bool  # and may then come from older weights than that step's
    seed: int
    uses_advantages: bool = True  # false if the distillation loss is the whole loss

    @classmethod
    def of(cls, settings: Settings) -> Self:
        algorithm = settings.algorithm
        policy = settings.actor_rollout_ref
        if settings.correction.replaces_policy_loss:
            loss = PolicyLossSettings(loss_mode=settings.policy_loss_mode)
            policy = policy.model_copy(update={"actor": policy.actor.model_copy(update={"policy_loss": loss})})
        if not settings.uses_advantages:  # with these, and advantages of 0, the other terms of the loss vanish
            no_other_loss = {"entropy_coeff": 0.0, "use_kl_loss": False, "policy_loss": PolicyLossSettings()}
            policy = policy.model_copy(update={"actor": policy.actor.model_copy(update=no_other_loss)})
            algorithm = algorithm.model_copy(update={"use_kl_in_reward": False, "adv_estimator": "grpo"})
        return cls(
            algorithm=algorithm,
            correction=settings.correction,
            policy=policy,
            critic=settings.critic_like_actor if settings.uses_critic else None,
            critic_only_steps=max(settings.trainer.critic_warmup - 1, 0) if settings.uses_critic else 0,
            uses_reference=settings.uses_reference,
            response_limit=settings.data.max_response_length,
            streams=settings.streams,
            lags=settings.lags,
            seed=settings.trainer.seed,
            uses_advantages=settings.uses_advantages,
        )


class PolicyGradientLearner:
    """Computes advantages on the driver, and directs the workers' forward passes and updates."""

    def __init__(
        self,
        workers: WorkerGroup,
        settings: LearnerSettings,
        total_steps: int,
        timed: Stopwatch,
        kl_coefficient: float | None,
        lr_scale: float = 1.0,
        teachers: Teachers | None = None,
    ) -> None:
        self._teachers = teachers
        self._workers = workers
        self._settings = settings
        self._total_steps = total_steps
        self._timed = timed
        self._algorithm = settings.algorithm
        self._correction = settings.correction
        self._loss = POLICY_LOSSES[settings.policy.actor.policy_loss.loss_mode]
        self._actor = Updater(workers, "actor", settings.policy.actor, settings.seed, total_steps, lr_scale)
        self._critic: Updater | None = None
        if settings.critic:
            self._critic = Updater(workers, "critic", settings.critic, settings.seed, total_steps)
        self._guard = AgreementGuard(settings.policy)
        self._kl_penalty = KLPenalty(settings.algorithm, total_steps)
        self._kl_adapts = settings.algorithm.use_kl_in_reward and settings.algorithm.kl_ctrl.type == "adaptive"
        if kl_coefficient is not None and self._kl_adapts:
            self._kl_penalty.coefficient = kl_coefficient

    @property
    def optimizer_steps(self) -> int:
        """The number of optimizer steps that have started, for the actor and the critic together."""
        return self._actor.optimizer_steps + (self._critic.optimizer_steps if self._critic else 0)

    def state(self) -> dict[str, Any]:
        """Checkpoints keep the KL coefficient if it adapts."""
        return {"kl_coefficient": self._kl_penalty.coefficient if self._kl_adapts else None}

    def learn(self, step: int, episodes: StepEpisodes) -> Metrics:
        """Trains on one step's episodes, and returns the step's training metrics."""
        settings = self._settings
        seed_globals(derive_seed(settings.seed, "driver", step))
        if not episodes.trained:
            return {}
        actor_step = step - self._settings.critic_only_steps
        batch = Batch.from_episodes(episodes.trained)
        rollout = settings.policy.rollout
        if rollout.replays:
            rows = [row for episode in episodes.trained for row in episode.rows]
            batch = batch.with_replay(rows, rollout.repetition_penalty)
        replay_metrics = kept_set_metrics(batch)
        if self._algorithm.cut_off.mask:
            is_finished = torch.tensor([not episode.truncated for episode in episodes.trained])
            batch = replace(batch, loss_mask=batch.loss_mask & batch.per_token(is_finished))
        scores = torch.tensor([episode.grade.score for episode in episodes.trained], dtype=torch.float64)
        chosen: Sequence[int] = range(batch.episode_count)
        if self._algorithm.use_pf_ppo:
            chosen = resample(scores, self._algorithm.pf_ppo, derive_seed(settings.seed, "resample", step))

        actor_updates = len(list(self._actor.minibatches(batch, chosen, step))) if actor_step > 0 else 0
        batch = self._run_forward_passes(batch, actor_updates)
        if self._teachers and actor_updates:
            batch = self._teachers.add_columns(batch, episodes.trained)
        rejection_metrics = Metrics()
        if self._correction.rollout_rs and not self._correction.bypass_mode:
            batch, rejection_metrics = self._reject(batch, step)
        if settings.uses_advantages:
            batch, metrics = self._add_advantages(batch, scores, episodes, step)
        else:
            batch = batch.with_columns(advantages=torch.zeros(len(batch.loss_mask)))
            metrics = Metrics()
        if self._algorithm.cut_off.mask:
            metrics["training/masked_share"] = truncated_share(episodes.trained)
        if self._critic and settings.critic:
            objective = CriticObjective(settings.critic, settings.response_limit)
            with self._timed("update_critic"):
                metrics |= critic_metrics(batch) | self._critic.update(batch.without_replay(), chosen, objective, step)
        if actor_step > 0:
            with self._timed("update_actor"):
                check_agreement = partial(self._guard.check, step)
                metrics |= self._update_actor(batch, chosen, actor_step, episodes.probe, check_agreement)
        return metrics | rejection_metrics | replay_metrics

    def _reject(self, batch: Batch, step: int) -> tuple[Batch, Metrics]:
        """The gap to the engine is measured first, since rejection removes the tokens that would show a broken one."""
        mask = batch.loss_mask
        gaps = sampler_gaps(batch.columns["old_logprobs"][mask], batch.columns["sampler_logprobs"][mask])
        means = {name: float(values.mean()) for name, values in gaps.items() if len(values)}
        if not self._settings.lags:
            self._guard.check(step, means)
        batch, metrics = without_rejected(batch, self._correction)
        return batch, metrics | means

    def _run_forward_passes(self, batch: Batch, actor_updates: int) -> Batch:
        """Adds the old log-probs, the reference log-probs and the critic's values, each only if this step needs it."""
        settings = self._settings
        in_reward = self._algorithm.use_kl_in_reward
        loss_mode = settings.policy.actor.policy_loss.loss_mode
        if needs_old_logprobs(loss_mode, self._correction, self._algorithm, actor_updates, batch.replays):
            with_squares = self._algorithm.adv_estimator in TOKEN_BASELINES
            with self._timed(SCORING_PHASES["actor"]):
                outputs = self._workers.call(Models.score_as_old_policy, batch, with_squares)
            columns = dict(zip(("old_logprobs", "old_whole_logprobs", "squared_probabilities"), outputs, strict=False))
            if not in_reward:
                del columns["old_whole_logprobs"]
            batch = batch.with_columns(**columns)
        needs_reference = in_reward or (actor_updates > 0 and settings.uses_reference)
        passes: list[tuple[ModelName, str, bool]] = [
            ("reference", "ref_logprobs", needs_reference),
            ("critic", "values", settings.critic is not None),
        ]
        for model, column, is_needed in passes:
            if is_needed:
                with self._timed(SCORING_PHASES[model]):
                    scores = self._workers.call(Models.score, batch.without_replay(), model)
                batch = batch.with_columns(**{column: scores})
        return batch

    def _add_advantages(
        self, batch: Batch, scores: torch.Tensor, episodes: StepEpisodes, step: int
    ) -> tuple[Batch, Metrics]:
        """Adds the column `advantages`, and `returns` if there is a critic. `scores` is [episodes]."""
        columns = batch.columns
        penalties = None
        metrics = Metrics()
        if self._algorithm.use_kl_in_reward:
            logprobs = columns.get("old_whole_logprobs", columns["sampler_logprobs"])
            penalties, metrics = self._kl_penalty(batch, logprobs, step)
        greedy_scores = {episode.group: episode.grade.score for episode in episodes.greedy}
        greedy_rewards = None
        if greedy_scores:
            greedy_rewards = scores.new_tensor([greedy_scores[episode.group] for episode in episodes.trained])
        values = columns["values"].double() if "values" in columns else None
        sampled_lengths = torch.tensor([len(episode.sampled_ids) for episode in episodes.trained])
        parts = part_values(episodes.trained) if self._algorithm.adv_estimator == "gdpo" else {}
        rollouts = Rollouts(
            batch,
            scores=scores,
            penalties=penalties,
            greedy_rewards=greedy_rewards,
            values=values,
            sampled_lengths=sampled_lengths,
            parts={name: scores.new_tensor(part) for name, part in parts.items()},
            squared_gradients=self._squared_gradients(batch) if "squared_probabilities" in columns else None,
        )
        advantages = estimate_advantages(rollouts, self._algorithm)
        batch = batch.with_columns(advantages=advantages)
        if values is not None:
            batch = batch.with_columns(returns=lambda_returns(rollouts, self._algorithm).float())
        metrics |= spread("critic/rewards", rollouts.rewards)
        metrics |= spread("critic/advantages", advantages[batch.loss_mask])
        return batch, metrics

    def _squared_gradients(self, batch: Batch) -> torch.Tensor:
        """The squared norm of the gradient of each weighted log-prob with respect to its logits: [tokens]."""
        probabilities = batch.columns["old_logprobs"].double().exp()
        squares = 1 - 2 * probabilities + batch.columns["squared_probabilities"]
        if self._correction.rollout_is:
            squares *= importance_weights(batch, self._correction).square()
        return squares

    def _update_actor(
        self, batch: Batch, chosen: Sequence[int], step: int, probe: Batch | None, check: Callable[[Metrics], None]
    ) -> Metrics:
        actor = self._settings.policy.actor
        limit = self._settings.response_limit
        coefficient = kl_loss_coefficient(actor, step, self._total_steps - self._settings.critic_only_steps)
        metrics = Metrics()
        if actor.has_kl_loss:
            metrics["actor/kl_coef"] = coefficient
        objective = ActorObjective(
            settings=actor,
            policy_loss=self._loss,
            response_limit=limit,
            kl_coefficient=coefficient,
            correction=self._correction,
            importance_divisor=importance_divisor(batch, self._correction),
            ratio_moments=self._settings.streams,
            distillation=self._teachers.divergence if self._teachers else None,
            replays=batch.replays,
        )
        lags = self._settings.lags
        gaps = Metrics()
        if probe:
            logprobs, _ = self._workers.call(Models.score_as_old_policy, probe, False)
            gaps = probe_gaps(probe, logprobs)

        def check_first_minibatch(first: Metrics) -> None:
            # Stale samples differ from the trainer by what it has learned since, so only the probe can show an error.
            check(gaps if lags else first | gaps)

        metrics |= self._actor.update(batch, chosen, objective, step, check_first_minibatch)
        metrics = with_effective_sample_sizes(metrics)
        if lags and gaps:
            return metrics | {PROBE_METRIC: gaps[GAP_METRIC]}
        return metrics | gaps
