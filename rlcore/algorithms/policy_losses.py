"""Policy losses: from one micro-batch's log-probs and advantages to a loss for each token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.settings.schema import ActorSettings


@dataclass(frozen=True)
class PolicyInputs:
    logprobs: Tensor  # [tokens], with a gradient
    old_logprobs: Tensor  # [tokens], before this step's updates
    advantages: Tensor  # [tokens]


@dataclass(frozen=True)
class PolicyOutputs:
    loss: Tensor  # [tokens]
    metrics: dict[str, Tensor]  # each [tokens], reported as its mean over the trained tokens


PolicyLoss = Callable[[PolicyInputs, ActorSettings], PolicyOutputs]


def vanilla(inputs: PolicyInputs, settings: ActorSettings) -> PolicyOutputs:
    """PPO's clipped loss, with the dual clip that bounds the loss of a negative advantage."""
    advantages = inputs.advantages
    log_ratio = (inputs.logprobs - inputs.old_logprobs).clamp(-20, 20)
    ratio = log_ratio.exp()
    low, high = settings.clip_bounds
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    pessimistic = torch.maximum(unclipped, clipped)
    ceiling = -advantages * settings.clip_ratio_c
    at_ceiling = (advantages < 0) & (pessimistic > ceiling)
    return PolicyOutputs(
        loss=torch.where(at_ceiling, ceiling, pessimistic),
        metrics={"pg_clipfrac": clipped > unclipped, "pg_clipfrac_lower": at_ceiling, "ppo_kl": -log_ratio},
    )


POLICY_LOSSES: dict[str, PolicyLoss] = {"vanilla": vanilla}
