"""Advantage estimators: from a step's rewards to each response's, or each token's, advantage."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.algorithms.rollouts import Rollouts
from rlcore.errors import UserError
from rlcore.settings import names
from rlcore.settings.schema.algorithm import AlgorithmSettings


@dataclass(frozen=True)
class Estimator:
    estimate: Callable[..., Tensor]  # from `Rollouts` and `AlgorithmSettings` to [episodes] or [tokens]
    greedy: bool = False  # each prompt also gets a greedy response, which is not trained on


def grpo(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    return _scaled(_centred(rollouts), rollouts, settings)


def grpo_passk(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    def lead_of_the_best(rewards: Tensor) -> Tensor:
        best, second = rewards.topk(2).values
        return (rewards == best) * (best - second)

    return _scaled(rollouts.by_group(lead_of_the_best, rollouts.rewards), rollouts, settings)


def rloo(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    scale = rollouts.by_group(lambda rewards: len(rewards) / max(len(rewards) - 1, 1), rollouts.rewards)
    return _centred(rollouts) * scale


def opo(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    lengths = rollouts.lengths if rollouts.sampled_lengths is None else rollouts.sampled_lengths
    return _centred(rollouts, weights=lengths)


def gpg(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    return _centred(rollouts) * len(rollouts.rewards) / rollouts.rewards.count_nonzero().clamp(min=1)


def remax(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    assert rollouts.greedy_rewards is not None
    return rollouts.sum_to_go(rollouts.token_rewards) - rollouts.per_token(rollouts.greedy_rewards)


def reinforce_plus_plus(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    return rollouts.whiten(rollouts.sum_to_go(rollouts.token_rewards, settings.gamma))


def reinforce_plus_plus_baseline(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    return rollouts.whiten(rollouts.per_token(_centred(rollouts)))


def gae(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    assert rollouts.values is not None
    return rollouts.whiten(lambda_returns(rollouts, settings) - rollouts.values)


def lambda_returns(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """The critic's targets: GAE before whitening, plus the values. [tokens]"""
    values = rollouts.values
    assert values is not None
    errors = rollouts.token_rewards + settings.gamma * rollouts.following(values) - values
    return rollouts.sum_to_go(errors, settings.gamma * settings.lam) + values


def _centred(rollouts: Rollouts, weights: Tensor | None = None) -> Tensor:
    """Each reward less its group's mean under `weights` [episodes]. A group of one has the mean 0."""

    def centre(rewards: Tensor, weights: Tensor) -> Tensor:
        if len(rewards) == 1:
            return rewards
        # Measured from the first reward, equal rewards give exactly 0 however their mean would round.
        shifted = rewards - rewards[0]
        return shifted - (shifted * weights).sum() / weights.sum()

    return rollouts.by_group(centre, rollouts.rewards, torch.ones_like(rollouts.groups) if weights is None else weights)


def _scaled(advantages: Tensor, rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """`advantages` is [episodes]."""
    if not settings.norm_adv_by_std_in_grpo:
        return advantages
    spread = rollouts.by_group(lambda rewards: rewards.std() if len(rewards) > 1 else 1.0, rollouts.rewards)
    return advantages / (spread + 1e-6)


ESTIMATORS = {
    function.__name__: Estimator(function, greedy=function is remax)
    for function in (grpo, grpo_passk, rloo, opo, gpg, remax, reinforce_plus_plus, reinforce_plus_plus_baseline, gae)
}


def estimate_advantages(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """By the estimator of the settings: [tokens] in float32, and 0 where masked."""
    name, responses, tokens = settings.adv_estimator, len(rollouts.rewards), len(rollouts.mask)
    options = settings.estimator_kwargs if name not in names.ESTIMATORS else {}
    result = ESTIMATORS[name].estimate(rollouts, settings, **options)
    if not isinstance(result, Tensor) or result.shape not in ((responses,), (tokens,)):
        raise UserError(
            f"The estimator {name} must return a tensor of shape [{responses}], one for each response, or [{tokens}], "
            f"one for each token. It returned {getattr(result, 'shape', type(result).__name__)}."
        )
    advantages = torch.where(rollouts.mask, result if len(result) == tokens else rollouts.per_token(result), 0).float()
    if not advantages.isfinite().all():
        raise UserError(f"The estimator {name} gave advantages that are not finite. Does it divide by a spread of 0?")
    return advantages.clamp(min=0) if settings.zero_negative_advantages else advantages
