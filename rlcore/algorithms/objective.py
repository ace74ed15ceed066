"""What a trained model minimises.

The driver prepares a whole mini-batch. After that the loss is a weighted sum over tokens, so workers may take
the rows in any parts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rlcore.algorithms.aggregation import loss_weights
from rlcore.algorithms.kl import kl_estimate
from rlcore.algorithms.policy_losses import PolicyInputs, PolicyLoss, PolicyOutputs, picked_tokens
from rlcore.batch import Batch
from rlcore.errors import UserError
from rlcore.settings import names
from rlcore.settings.schema.roles import ActorSettings, CriticSettings

Columns = Mapping[str, Tensor]  # each [tokens]
Result = tuple[Tensor, dict[str, Tensor]]  # a micro-batch's share of the mini-batch's loss and metrics, all scalars

GAP_METRIC = "training/rollout_logprobs_diff_mean"
RATIO_MOMENTS = ("ratio/mean", "ratio/mean_square")  # of the trainer's probability over the sampler's


def sampler_gaps(own: Tensor, sampled: Tensor) -> dict[str, Tensor]:
    """From the trainer's and the sampler's log-probs to their distances, by metric. All are [tokens]."""
    return {"training/rollout_probs_diff_mean": (own.exp() - sampled.exp()).abs(), GAP_METRIC: (own - sampled).abs()}


class Objective(Protocol):
    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        """Adds the columns that depend on the whole mini-batch. `live` marks the tokens that may have a gradient."""

    def __call__(self, outputs: tuple[Tensor, ...], columns: Columns) -> Result:
        """`outputs` are the model's, each [tokens] in float32."""


@dataclass(frozen=True)
class ActorObjective:
    """Policy loss, entropy bonus and KL loss.

    It reads `advantages` and `sampler_logprobs`, and `ref_logprobs` with a KL loss. Without `old_logprobs`, this is
    the step's only update, or the sampler's stand in for them. `importance` weights the policy loss, if it is there.
    """

    settings: ActorSettings
    policy_loss: PolicyLoss
    response_limit: int
    kl_coefficient: float = 0.0
    bypass: bool = False
    ratio_moments: bool = False

    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        settings, columns, mask = self.settings, mini_batch.columns, mini_batch.loss_mask
        mode, scale = settings.loss_agg_mode, settings.loss_scale_factor or self.response_limit
        old = columns.get("old_logprobs", columns["sampler_logprobs"])
        picked = picked_tokens(self.policy_loss, columns["advantages"], old, mask, settings, seed)
        always = bool(settings.entropy_coeff or self.kl_coefficient or not self.policy_loss.needs_advantage)
        weights = loss_weights(mini_batch, mode, scale)
        fixed = names.FIXED_AGGREGATION.get(settings.policy_loss.loss_mode)
        return mini_batch.with_columns(
            loss_weights=weights,
            policy_weights=loss_weights(mini_batch, fixed, scale) if fixed else weights,
            mean_weights=loss_weights(mini_batch, "token-mean", scale),
            rows=mini_batch.per_token(torch.arange(len(mini_batch), dtype=torch.int32)),
            picked=picked,
            live=mask & ((columns["advantages"] != 0) | picked | always),
        )

    def __call__(self, outputs: tuple[Tensor, ...], columns: Columns) -> Result:
        (logprobs, entropy), settings, sampled = outputs, self.settings, columns["sampler_logprobs"]
        own = columns.get("old_logprobs", logprobs.detach())
        old, mask = sampled if self.bypass else own, columns["mean_weights"] > 0
        inputs = PolicyInputs(logprobs, old, columns["advantages"], mask, columns["rows"], columns["picked"])
        policy = self._policy(inputs)

        means = {f"actor/{name}": values for name, values in ({"ppo_kl": -inputs.log_ratio} | policy.metrics).items()}
        means |= sampler_gaps(own, sampled)
        if "sum" in settings.loss_agg_mode:  # actor/entropy then grows with the length
            means["actor/token_entropy"] = entropy
        if self.ratio_moments:
            ratio = (own - sampled).clamp(-20, 20).exp()
            means |= dict(zip(RATIO_MOMENTS, (ratio, ratio.square()), strict=True))
        metrics = {name: (values * columns["mean_weights"]).sum() for name, values in means.items()}

        loss = metrics["actor/pg_loss"] = (policy.loss * columns.get("importance", 1) * columns["policy_weights"]).sum()
        metrics["actor/entropy"] = (entropy * columns["loss_weights"]).sum()
        if settings.entropy_coeff:
            loss = loss - settings.entropy_coeff * metrics["actor/entropy"]
        if settings.has_kl_loss:
            kl = kl_estimate(logprobs, columns["ref_logprobs"], settings.kl_loss_type)
            metrics["actor/kl_loss"] = (kl * columns["loss_weights"]).sum()
            loss = loss + self.kl_coefficient * metrics["actor/kl_loss"]
        return loss, metrics

    def _policy(self, inputs: PolicyInputs) -> PolicyOutputs:
        name, options = self.settings.policy_loss.loss_mode, self.settings.policy_loss.loss_kwargs
        result = self.policy_loss.compute(inputs, self.settings, **({} if name in names.POLICY_LOSSES else options))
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


@dataclass(frozen=True)
class CriticObjective:
    """The clipped value loss. It reads `returns`, and `values` from before this step's updates."""

    settings: CriticSettings
    response_limit: int

    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        mode, scale = self.settings.loss_agg_mode, self.settings.loss_scale_factor or self.response_limit
        return mini_batch.with_columns(
            loss_weights=loss_weights(mini_batch, mode or "token-mean", scale),
            mean_weights=loss_weights(mini_batch, "token-mean", scale),
            live=mini_batch.loss_mask,
        )

    def __call__(self, outputs: tuple[Tensor, ...], columns: Columns) -> Result:
        (values,), old, returns, reach = outputs, columns["values"], columns["returns"], self.settings.cliprange_value
        plain, clipped = (values - returns).square(), (values.clamp(old - reach, old + reach) - returns).square()
        loss = (torch.maximum(plain, clipped) * columns["loss_weights"]).sum() / 2
        means = {"critic/vf_clipfrac": clipped > plain, "critic/vpred_mean": values}
        metrics = {name: (values * columns["mean_weights"]).sum() for name, values in means.items()}
        return loss, metrics | {"critic/vf_loss": loss}
