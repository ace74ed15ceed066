"""The losses that the actor and the critic minimise.

The driver calls `prepare` on a whole mini-batch. After that the loss is a weighted sum over tokens, so the episodes can
be divided among ranks and micro-batches in any way without changing it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from rlcore.algorithms.aggregation import loss_weights
from rlcore.algorithms.correction import averaging_shares, bounded, importance_ratios
from rlcore.algorithms.distillation import Divergence
from rlcore.algorithms.kl import kl_estimate
from rlcore.algorithms.policy_losses import (
    POLICY_LOSSES,
    PolicyInputs,
    PolicyLoss,
    PolicyOutputs,
    picked_tokens,
    vanilla,
)
from rlcore.algorithms.rejection import Rejection
from rlcore.batching.batch import Batch
from rlcore.errors import UserError
from rlcore.settings import names
from rlcore.settings.schema.algorithm import AlgorithmSettings
from rlcore.settings.schema.correction import CorrectionSettings, bounds_of
from rlcore.settings.schema.roles import ActorSettings, CriticSettings
from rlcore.types import Metrics

Columns = Mapping[str, Tensor]  # each [tokens]
Result = tuple[Tensor, dict[str, Tensor]]  # a micro-batch's share of the mini-batch's loss and metrics, all scalars

GAP_METRIC = "training/rollout_logprobs_diff_mean"
# The mean and the mean square of the trainer's probability over the sampler's, and of the importance weights.
_RATIO_MEAN = "ratio/mean"
_RATIO_MEAN_SQUARE = "ratio/mean_square"
_WEIGHT_MEAN = "rollout_corr/rollout_is_mean"
_WEIGHT_MEAN_SQUARE = "rollout_corr/rollout_is_mean_square"


def needs_old_logprobs(
    loss_mode: str, correction: CorrectionSettings, algorithm: AlgorithmSettings, actor_updates: int, replays: bool
) -> bool:
    """Whether a step with this many updates of the actor needs a forward pass for the old log-probs.

    A single update's own log-probs are the old ones, so it needs the pass only where the driver reads them first.
    """
    if algorithm.adv_estimator in names.TOKEN_BASELINES:
        return True
    if algorithm.use_kl_in_reward and replays:  # the KL is over the whole vocabulary, and the sampler's are not
        return True
    if correction.bypass_mode:
        return actor_updates > 0 and correction.normalizes_weights
    if algorithm.use_kl_in_reward or correction.rollout_rs or actor_updates > 1:
        return True
    loss = POLICY_LOSSES.get(loss_mode)  # None for an unloaded plugin
    picks_tokens = loss is not None and loss.pick is not None
    return actor_updates == 1 and (picks_tokens or correction.normalizes_weights)


def with_effective_sample_sizes(metrics: Metrics) -> Metrics:
    """Replaces the moments among a step's summed metrics by the effective sample sizes that they give."""
    metrics = dict(metrics)
    ratio_mean = metrics.pop(_RATIO_MEAN, 0)
    ratio_mean_square = metrics.pop(_RATIO_MEAN_SQUARE, 0)
    if ratio_mean_square:
        metrics["pipeline/ess"] = ratio_mean**2 / ratio_mean_square
    weight_mean_square = metrics.pop(_WEIGHT_MEAN_SQUARE, 0)
    if weight_mean_square:
        metrics["rollout_corr/rollout_is_eff_sample_size"] = metrics[_WEIGHT_MEAN] ** 2 / weight_mean_square
    return metrics


def sampler_gaps(own: Tensor, sampled: Tensor) -> dict[str, Tensor]:
    """Returns how far the trainer's log-probs (`own`) are from the sampler's, by metric name. All are [tokens]."""
    return {"training/rollout_probs_diff_mean": (own.exp() - sampled.exp()).abs(), GAP_METRIC: (own - sampled).abs()}


class Objective(Protocol):
    """A loss in two parts: `prepare` runs on the driver, and the call runs on a worker for each micro-batch."""

    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        """Adds the columns that depend on the whole mini-batch. `live` marks the tokens that may have a gradient."""

    def __call__(self, outputs: tuple[Tensor, ...], columns: Columns) -> Result:
        """Returns a micro-batch's share of the loss and metrics. The model's `outputs` are each [tokens], float32."""


@dataclass(frozen=True)
class ActorObjective:
    """The actor's loss: the policy loss, minus the entropy bonus, plus the KL loss and the distillation loss.

    It reads the columns `advantages` and `sampler_logprobs`, and `ref_logprobs` if there is a KL loss. The column
    `old_logprobs` may be absent if this is the step's only update. In bypass mode the sampler's log-probs replace it,
    and weights and rejection compare those with the current ones. They apply only to policy-gradient losses.

    With `replays`, the policy loss and every ratio use the distribution that was sampled, after truncation and the
    penalty. The entropy, the KL loss and the distillation loss are always over the whole vocabulary.
    """

    settings: ActorSettings
    policy_loss: PolicyLoss
    response_limit: int
    kl_coefficient: float = 0.0
    correction: CorrectionSettings = field(default_factory=CorrectionSettings)
    importance_divisor: float = 1.0
    ratio_moments: bool = False
    distillation: Divergence | None = None
    replays: bool = False  # as `Batch.replays`

    @property
    def _rejects(self) -> bool:
        """Outside bypass mode, rejected tokens have left the loss mask before the advantages were computed."""
        return self.correction.bypass_mode and bool(self.correction.rollout_rs)

    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        settings = self.settings
        columns = mini_batch.columns
        mask = mini_batch.loss_mask
        scale = settings.loss_scale_factor or self.response_limit
        old_logprobs = columns["sampler_logprobs"]
        if not self.correction.bypass_mode:
            old_logprobs = columns.get("old_logprobs", old_logprobs)
        picked = picked_tokens(self.policy_loss, columns["advantages"], old_logprobs, mask, settings, seed)
        every_token_has_gradient = bool(
            settings.entropy_coeff or self.kl_coefficient or self.distillation or not self.policy_loss.needs_advantage
        )
        weights = loss_weights(mini_batch, settings.loss_agg_mode, scale)
        fixed_mode = names.FIXED_AGGREGATION.get(settings.policy_loss.loss_mode)
        if self.correction.rollout_is:
            shares = averaging_shares(mini_batch, over_episodes=self.correction.rollout_is == "sequence")
            mini_batch = mini_batch.with_columns(importance_shares=shares)
        if self._rejects:
            mini_batch = mini_batch.with_columns(episode_shares=averaging_shares(mini_batch, over_episodes=True))
        if self.distillation:
            mini_batch = self.distillation.prepare(mini_batch)
        return mini_batch.with_columns(
            loss_weights=weights,
            policy_weights=loss_weights(mini_batch, fixed_mode, scale) if fixed_mode else weights,
            mean_weights=loss_weights(mini_batch, "token-mean", scale),
            episodes=mini_batch.episode_of_token.int(),
            picked=picked,
            live=mask & ((columns["advantages"] != 0) | picked | every_token_has_gradient),
        )

    def __call__(self, outputs: tuple[Tensor, ...], columns: Columns) -> Result:
        whole_logprobs, entropy = outputs[:2]
        logprobs = outputs[-1] if self.replays else whole_logprobs
        settings = self.settings
        sampler_logprobs = columns["sampler_logprobs"]
        trainer_logprobs = logprobs.detach()
        if not self.correction.bypass_mode:
            trainer_logprobs = columns.get("old_logprobs", trainer_logprobs)
        inputs = PolicyInputs(
            logprobs=logprobs,
            old_logprobs=sampler_logprobs if self.correction.bypass_mode else trainer_logprobs,
            advantages=columns["advantages"],
            mask=columns["mean_weights"] > 0,
            _episodes=columns["episodes"],
            _picked=columns["picked"],
        )
        policy = self._policy(inputs)

        policy_metrics = {"ppo_kl": -inputs.log_ratio} | policy.metrics
        means = {f"actor/{name}": values for name, values in policy_metrics.items()}
        means |= sampler_gaps(trainer_logprobs, sampler_logprobs)
        if "sum" in settings.loss_agg_mode:  # actor/entropy then grows with the length
            means["actor/token_entropy"] = entropy
        if self.ratio_moments:
            ratio = (trainer_logprobs - sampler_logprobs).clamp(-20, 20).exp()
            means |= {_RATIO_MEAN: ratio, _RATIO_MEAN_SQUARE: ratio.square()}
        metrics = {name: (values * columns["mean_weights"]).sum() for name, values in means.items()}

        importance = None
        if self.correction.rollout_is:
            importance, importance_metrics = self._importance_weights(trainer_logprobs, inputs.mask, columns)
            metrics |= importance_metrics
        if self._rejects:
            rejection = Rejection(
                self.correction, trainer_logprobs - sampler_logprobs, inputs.mask, columns["episodes"]
            )
            rejected, rejection_metrics = rejection.apply(columns["mean_weights"], columns["episode_shares"])
            importance = ~rejected * (1.0 if importance is None else importance)
            metrics |= rejection_metrics
        token_losses = policy.loss if importance is None else policy.loss * importance
        loss = (token_losses * columns["policy_weights"]).sum()
        metrics["actor/pg_loss"] = loss
        metrics["actor/entropy"] = (entropy * columns["loss_weights"]).sum()
        if settings.entropy_coeff:
            loss = loss - settings.entropy_coeff * metrics["actor/entropy"]
        if settings.has_kl_loss:
            kl = kl_estimate(whole_logprobs, columns["ref_logprobs"], settings.kl_loss_type)
            metrics["actor/kl_loss"] = (kl * columns["loss_weights"]).sum()
            loss = loss + self.kl_coefficient * metrics["actor/kl_loss"]
        if self.distillation:
            options = self.distillation.settings
            metrics |= _distillation_metrics(self.distillation, outputs, inputs, importance, columns)
            coefficient = options.distillation_loss_coef if options.use_task_rewards else 1.0
            loss = loss + coefficient * metrics["distillation/loss"]
        return loss, metrics

    def _importance_weights(self, logprobs: Tensor, mask: Tensor, columns: Columns) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the weights [tokens] and their share of the metrics. `logprobs` and `mask` are [tokens]."""
        ratios = importance_ratios(
            old_logprobs=logprobs,
            sampler_logprobs=columns["sampler_logprobs"],
            mask=mask,
            episodes=columns["episodes"],
            settings=self.correction,
        )
        weights = bounded(ratios, self.correction)
        low, high = bounds_of(self.correction.rollout_is_threshold)
        averaged = {
            _WEIGHT_MEAN: weights,
            _WEIGHT_MEAN_SQUARE: weights.square(),
            "rollout_corr/rollout_is_ratio_fraction_high": ratios > high,
        }
        if low is not None:
            averaged["rollout_corr/rollout_is_ratio_fraction_low"] = ratios < low
            averaged["rollout_corr/rollout_is_oob_ratio"] = weights == 0
        metrics = {name: (values * columns["importance_shares"]).sum() for name, values in averaged.items()}
        return weights / self.importance_divisor, metrics

    def _policy(self, inputs: PolicyInputs) -> PolicyOutputs:
        """Calls the configured policy loss, and checks what it returns."""
        name = self.settings.policy_loss.loss_mode
        options = {} if name in names.POLICY_LOSSES else self.settings.policy_loss.loss_kwargs
        result = self.policy_loss.compute(inputs, self.settings, **options)
        policy = result if isinstance(result, PolicyOutputs) else PolicyOutputs(result)
        for values in (policy.loss, *policy.metrics.values()):
            if not isinstance(values, Tensor) or values.shape != inputs.logprobs.shape:
                raise UserError(
                    f"The policy loss {name} must give a tensor with a number for each token, and gave "
                    f"{getattr(values, 'shape', type(values).__name__)}. loss_agg_mode does the averaging."
                )
        if inputs.logprobs.requires_grad and not policy.loss.requires_grad:
            raise UserError(f"The policy loss {name} has no gradient. It must depend on inputs.logprobs.")
        return policy


def _distillation_metrics(
    divergence: Divergence,
    outputs: tuple[Tensor, ...],
    inputs: PolicyInputs,
    importance: Tensor | None,
    columns: Columns,
) -> dict[str, Tensor]:
    """Returns a micro-batch's share of `distillation/loss` and of the other metrics. `importance` is [tokens]."""
    options = divergence.settings
    token_losses, means = divergence.token_losses(outputs, columns)
    means["divergence"] = token_losses.detach()
    if options.use_policy_gradient:
        clipping = ActorSettings(**options.model_dump(include={"clip_ratio", "clip_ratio_low", "clip_ratio_high"}))
        # The ratio has the policy loss's value, and the gradient of the log-prob over the whole vocabulary.
        logprobs = inputs.logprobs.detach() + (outputs[0] - outputs[0].detach())
        policy = vanilla(replace(inputs, logprobs=logprobs, advantages=-token_losses.detach()), clipping)
        token_losses = policy.loss if importance is None else policy.loss * importance
        means |= policy.metrics
    metrics = {f"distillation/{name}": (values * columns["mean_weights"]).sum() for name, values in means.items()}
    return metrics | {"distillation/loss": (token_losses * columns["loss_weights"]).sum()}


@dataclass(frozen=True)
class CriticObjective:
    """The critic's clipped value loss. It reads the columns `returns` and `values` (from before the step's updates)."""

    settings: CriticSettings
    response_limit: int

    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        mode = self.settings.loss_agg_mode
        scale = self.settings.loss_scale_factor or self.response_limit
        return mini_batch.with_columns(
            loss_weights=loss_weights(mini_batch, mode or "token-mean", scale),
            mean_weights=loss_weights(mini_batch, "token-mean", scale),
            live=mini_batch.loss_mask,
        )

    def __call__(self, outputs: tuple[Tensor, ...], columns: Columns) -> Result:
        (values,) = outputs
        old_values = columns["values"]
        returns = columns["returns"]
        clip_range = self.settings.cliprange_value
        unclipped = (values - returns).square()
        clipped = (values.clamp(old_values - clip_range, old_values + clip_range) - returns).square()
        loss = (torch.maximum(unclipped, clipped) * columns["loss_weights"]).sum() / 2
        means = {"critic/vf_clipfrac": clipped > unclipped, "critic/vpred_mean": values}
        metrics = {name: (per_token * columns["mean_weights"]).sum() for name, per_token in means.items()}
        return loss, metrics | {"critic/vf_loss": loss}
