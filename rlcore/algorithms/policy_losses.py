"""Policy losses: from one micro-batch's log-probs and advantages to a loss for each token."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlcore.settings.schema.roles import ActorSettings


@dataclass(frozen=True)
class PolicyInputs:
    """Whole episodes, with their response tokens laid end to end. Every field is [tokens]."""

    logprobs: Tensor  # with a gradient
    old_logprobs: Tensor  # before this step's updates
    advantages: Tensor
    mask: Tensor  # true where a token is trained on
    _episodes: Tensor  # the number of each token's episode
    _picked: Tensor | None = None  # by the loss's `pick`

    @property
    def log_ratio(self) -> Tensor:
        """Of the new probability to the old, clamped so that the ratio stays finite."""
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
    compute: Callable[..., PolicyOutputs | Tensor]  # from `PolicyInputs` and `ActorSettings`
    needs_advantage: bool = True  # a token with none, unless it is picked, has no gradient
    # Marks tokens of a whole mini-batch, from their covariances [trained tokens], before it is split.
    pick: Callable[[Tensor, ActorSettings, torch.Generator], Tensor] | None = None


def vanilla(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """PPO's clipped loss, with the dual clip that bounds the loss of a negative advantage."""
    clipped = _clipped(inputs.log_ratio.exp(), inputs.advantages, settings)
    ceiling = -inputs.advantages * settings.clip_ratio_c
    at_ceiling = (inputs.advantages < 0) & (clipped.loss > ceiling)
    metrics = clipped.metrics | {"pg_clipfrac_lower": at_ceiling}
    return PolicyOutputs(torch.where(at_ceiling, ceiling, clipped.loss), metrics)


def gspo(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """Each token has its response's geometric mean ratio, and its own gradient."""
    fixed = inputs.logprobs.detach()
    log_ratio = inputs.sequence_mean(fixed - inputs.old_logprobs) + (inputs.logprobs - fixed)
    return _clipped(log_ratio.clamp(max=10).exp(), inputs.advantages, settings)


def cispo(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """Clips the weight, and keeps every token's gradient."""
    (low, high), ratio = settings.clip_bounds, inputs.log_ratio.detach().exp()
    weight = ratio.clamp(1 - low, 1 + high)
    return PolicyOutputs(-weight * inputs.advantages * inputs.logprobs, {"pg_clipfrac": weight != ratio})


def sapo(inputs: PolicyInputs, settings: ActorSettings) -> Tensor:
    """A smooth gate in the place of the clip."""
    sharpness = torch.where(inputs.advantages > 0, settings.tau_pos, settings.tau_neg)
    return -inputs.advantages * 4 / sharpness * torch.sigmoid(sharpness * (inputs.log_ratio.exp() - 1))


def gpg(inputs: PolicyInputs, _: ActorSettings) -> Tensor:
    return -inputs.advantages * inputs.logprobs


def geo_mean(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """Each token has its whole response's loss, so their mean is that."""
    (low, high), log_ratio = settings.clip_bounds, inputs.logprobs - inputs.old_logprobs
    bounded = torch.where(inputs.advantages < 0, log_ratio.clamp(min=-low), log_ratio.clamp(max=high))
    ratio = inputs.sequence_mean(bounded).clamp(max=20).exp()
    return PolicyOutputs(-inputs.sequence_mean(inputs.advantages) * ratio, {"pg_clipfrac": bounded != log_ratio})


def clip_cov(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    assert inputs._picked is not None
    loss = _clipped(inputs.log_ratio.exp(), inputs.advantages, settings).loss
    return PolicyOutputs(loss * ~inputs._picked, {"pg_clipfrac": inputs._picked})


def kl_cov(inputs: PolicyInputs, settings: ActorSettings) -> Tensor:
    assert inputs._picked is not None
    penalty = settings.policy_loss.ppo_kl_coef * inputs.log_ratio.abs()
    return -inputs.advantages * inputs.log_ratio.exp() + penalty * inputs._picked


def picked_tokens(
    loss: PolicyLoss, advantages: Tensor, logprobs: Tensor, mask: Tensor, settings: ActorSettings, seed: int
) -> Tensor:
    """All [tokens], of a whole mini-batch."""
    picked = torch.zeros_like(mask)
    if loss.pick and mask.any():
        advantages, logprobs = advantages[mask], logprobs[mask]
        covariances = (advantages - advantages.mean()) * (logprobs - logprobs.mean())
        picked[mask.nonzero()[loss.pick(covariances, settings, torch.Generator().manual_seed(seed)), 0]] = True
    return picked


def _some_within_bounds(covariances: Tensor, settings: ActorSettings, generator: torch.Generator) -> Tensor:
    options = settings.policy_loss
    # Every token gets a lot, so one that rounding moves over a bound does not change the others' chances.
    order = torch.randperm(len(covariances), generator=generator)
    within = (options.clip_cov_lb < covariances) & (covariances < options.clip_cov_ub)
    return order[within[order]][: max(int(options.clip_cov_ratio * len(covariances)), 1)]


def _the_largest(covariances: Tensor, settings: ActorSettings, _: torch.Generator) -> Tensor:
    return covariances.topk(max(int(settings.policy_loss.kl_cov_ratio * len(covariances)), 1)).indices


def _clipped(ratio: Tensor, advantages: Tensor, settings: ActorSettings) -> PolicyOutputs:
    """Both [tokens]."""
    low, high = settings.clip_bounds
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return PolicyOutputs(torch.maximum(unclipped, clipped), {"pg_clipfrac": clipped > unclipped})


POLICY_LOSSES = {
    **{function.__name__: PolicyLoss(function) for function in (vanilla, gspo, cispo, sapo, gpg, geo_mean)},
    "clip_cov": PolicyLoss(clip_cov, pick=_some_within_bounds),
    "kl_cov": PolicyLoss(kl_cov, pick=_the_largest),
}
