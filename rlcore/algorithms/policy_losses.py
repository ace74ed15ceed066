"""Policy losses. Each turns a micro-batch's log-probs and advantages into a loss for each token."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlcore.settings.schema.roles import ActorSettings


@dataclass(frozen=True)
class PolicyInputs:
    """What a policy loss is given: complete episodes, with their response tokens concatenated. All are [tokens]."""

    logprobs: Tensor  # with a gradient
    old_logprobs: Tensor  # before this step's updates
    advantages: Tensor
    mask: Tensor  # true where a token is trained on
    _episodes: Tensor  # the number of each token's episode
    _picked: Tensor | None = None  # true for the tokens that `PolicyLoss.pick` selected

    @property
    def log_ratio(self) -> Tensor:
        """The log of the new probability over the old, clamped so that the ratio stays finite: [tokens]."""
        return (self.logprobs - self.old_logprobs).clamp(-20, 20)

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` [tokens] over the trained tokens of its episode."""
        distinct, episode_of_token = self._episodes.unique_consecutive(return_inverse=True)
        weights = self.mask.to(values.dtype)
        sums = values.new_zeros(len(distinct)).index_add(0, episode_of_token, values * weights)
        counts = weights.new_zeros(len(distinct)).index_add(0, episode_of_token, weights)
        return (sums / counts.clamp(min=1))[episode_of_token]


@dataclass(frozen=True)
class PolicyOutputs:
    loss: Tensor  # [tokens]
    metrics: dict[str, Tensor] = field(default_factory=dict)  # each [tokens], logged as its mean over trained tokens


@dataclass(frozen=True)
class PolicyLoss:
    """A policy loss function, and what the trainer must know about it."""

    compute: Callable[..., PolicyOutputs | Tensor]  # from `PolicyInputs` and `ActorSettings`
    needs_advantage: bool = True  # whether a token with advantage 0 has no gradient, unless it is picked
    # Selects tokens of a whole mini-batch before it is split. It maps their covariances [trained tokens] to indices.
    pick: Callable[[Tensor, ActorSettings, torch.Generator], Tensor] | None = None


def vanilla(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """PPO's clipped loss, with the dual clip that bounds the loss of a negative advantage."""
    clipped = _clipped(inputs.log_ratio.exp(), inputs.advantages, settings)
    ceiling = -inputs.advantages * settings.clip_ratio_c
    at_ceiling = (inputs.advantages < 0) & (clipped.loss > ceiling)
    metrics = clipped.metrics | {"pg_clipfrac_lower": at_ceiling}
    return PolicyOutputs(torch.where(at_ceiling, ceiling, clipped.loss), metrics)


def gspo(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """GSPO: clips the geometric mean of the episode's ratios, while each token keeps its own gradient."""
    detached = inputs.logprobs.detach()
    log_ratio = inputs.sequence_mean(detached - inputs.old_logprobs) + (inputs.logprobs - detached)
    return _clipped(log_ratio.clamp(max=10).exp(), inputs.advantages, settings)


def cispo(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """CISPO: clips the importance weight instead of the loss, so that every token keeps its gradient."""
    low, high = settings.clip_bounds
    ratio = inputs.log_ratio.detach().exp()
    weight = ratio.clamp(1 - low, 1 + high)
    return PolicyOutputs(-weight * inputs.advantages * inputs.logprobs, {"pg_clipfrac": weight != ratio})


def sapo(inputs: PolicyInputs, settings: ActorSettings) -> Tensor:
    """SAPO: replaces PPO's hard clip with a smooth sigmoid gate."""
    sharpness = torch.where(inputs.advantages > 0, settings.tau_pos, settings.tau_neg)
    return -inputs.advantages * 4 / sharpness * torch.sigmoid(sharpness * (inputs.log_ratio.exp() - 1))


def gpg(inputs: PolicyInputs, _: ActorSettings) -> Tensor:
    """The plain policy gradient loss, with no ratio and no clipping."""
    return -inputs.advantages * inputs.logprobs


def geo_mean(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """GMPO: uses the geometric mean of an episode's clipped ratios. Every token gets the loss of its episode."""
    low, high = settings.clip_bounds
    log_ratio = inputs.logprobs - inputs.old_logprobs
    bounded = torch.where(inputs.advantages < 0, log_ratio.clamp(min=-low), log_ratio.clamp(max=high))
    ratio = inputs.sequence_mean(bounded).clamp(max=20).exp()
    return PolicyOutputs(-inputs.sequence_mean(inputs.advantages) * ratio, {"pg_clipfrac": bounded != log_ratio})


def clip_cov(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """Clip-Cov: PPO's clipped loss, with no loss for the picked tokens."""
    assert inputs._picked is not None
    loss = _clipped(inputs.log_ratio.exp(), inputs.advantages, settings).loss
    return PolicyOutputs(loss * ~inputs._picked, {"pg_clipfrac": inputs._picked})


def kl_cov(inputs: PolicyInputs, settings: ActorSettings) -> Tensor:
    """KL-Cov: the unclipped loss, plus a penalty that holds the picked tokens close to the old policy."""
    assert inputs._picked is not None
    penalty = settings.policy_loss.ppo_kl_coef * inputs.log_ratio.abs()
    return -inputs.advantages * inputs.log_ratio.exp() + penalty * inputs._picked


def dppo_tv(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """DPPO, with the change in the token's probability as its divergence."""
    return _dppo(inputs, (inputs.logprobs.detach().exp() - inputs.old_logprobs.exp()).abs(), settings)


def dppo_kl(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """DPPO, with the KL divergence between the old and the new chance of this token against all others."""
    logprobs = inputs.logprobs.detach()
    old = inputs.old_logprobs.exp()
    others_ratio = (1 - old + 1e-8) / (1 - logprobs.exp() + 1e-8)
    return _dppo(inputs, old * (inputs.old_logprobs - logprobs) + (1 - old) * others_ratio.log(), settings)


def dro(inputs: PolicyInputs, settings: ActorSettings) -> Tensor:
    """DRO: the plain policy gradient loss, plus a quadratic penalty that holds each token near the old policy."""
    beta = settings.policy_loss.dro_beta
    assert beta is not None
    return gpg(inputs, settings) + beta / 2 * (inputs.logprobs - inputs.old_logprobs).square()


def picked_tokens(
    loss: PolicyLoss, advantages: Tensor, logprobs: Tensor, mask: Tensor, settings: ActorSettings, seed: int
) -> Tensor:
    """Returns a mask of the tokens that `loss.pick` selects by the covariance of advantage and log-prob.

    All tensors are [tokens], and cover a whole mini-batch.
    """
    picked = torch.zeros_like(mask)
    if loss.pick and mask.any():
        advantages = advantages[mask]
        logprobs = logprobs[mask]
        covariances = (advantages - advantages.mean()) * (logprobs - logprobs.mean())
        indices = loss.pick(covariances, settings, torch.Generator().manual_seed(seed))
        picked[mask.nonzero()[indices, 0]] = True
    return picked


def _pick_randomly_within_bounds(covariances: Tensor, settings: ActorSettings, generator: torch.Generator) -> Tensor:
    """Returns the indices of a random sample of the `covariances` [trained tokens] that are within the bounds."""
    options = settings.policy_loss
    # Shuffle all tokens before filtering, so that rounding one across a bound does not reorder the others.
    order = torch.randperm(len(covariances), generator=generator)
    within = (options.clip_cov_lb < covariances) & (covariances < options.clip_cov_ub)
    count = max(int(options.clip_cov_ratio * len(covariances)), 1)
    return order[within[order]][:count]


def _pick_largest(covariances: Tensor, settings: ActorSettings, _: torch.Generator) -> Tensor:
    """Returns the indices of the largest `covariances` [trained tokens]."""
    count = max(int(settings.policy_loss.kl_cov_ratio * len(covariances)), 1)
    return covariances.topk(count).indices


def _clipped(ratio: Tensor, advantages: Tensor, settings: ActorSettings) -> PolicyOutputs:
    """Computes PPO's clipped surrogate loss. `ratio` and `advantages` are [tokens]."""
    low, high = settings.clip_bounds
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - low, 1 + high)
    return PolicyOutputs(torch.maximum(unclipped, clipped), {"pg_clipfrac": clipped > unclipped})


def _dppo(inputs: PolicyInputs, divergence: Tensor, settings: ActorSettings) -> PolicyOutputs:
    """Gives no loss to a token that has moved the way of its advantage, by a `divergence` [tokens] over the bound."""
    low, high = settings.clip_bounds
    log_ratio = inputs.log_ratio.detach()
    rose_too_far = (log_ratio > 0) & (divergence > high)
    fell_too_far = (log_ratio < 0) & (divergence > low)
    is_masked = torch.where(inputs.advantages > 0, rose_too_far, fell_too_far)
    ratio = log_ratio.exp()
    loss = -inputs.advantages * ratio.clamp(max=settings.clip_ratio_c) * inputs.logprobs * ~is_masked
    is_capped = (ratio > settings.clip_ratio_c) & ~is_masked
    return PolicyOutputs(loss, {"pg_clipfrac": is_masked, "pg_clipfrac_lower": is_capped})


POLICY_LOSSES = {
    **{
        function.__name__: PolicyLoss(function)
        for function in (vanilla, gspo, cispo, sapo, gpg, geo_mean, dppo_tv, dppo_kl)
    },
    "dro": PolicyLoss(dro, needs_advantage=False),
    "clip_cov": PolicyLoss(clip_cov, pick=_pick_randomly_within_bounds),
    "kl_cov": PolicyLoss(kl_cov, pick=_pick_largest),
}
