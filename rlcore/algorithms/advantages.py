"""Advantage estimators. Each turns a step's rewards into an advantage for each episode or for each token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.algorithms.rollouts import Rollouts
from rlcore.algorithms.token_baseline import optimal_token_baseline, tir_optimal_token_baseline
from rlcore.errors import UserError, suggest
from rlcore.settings import names
from rlcore.settings.schema.algorithm import AlgorithmSettings


@dataclass(frozen=True)
class Estimator:
    """An advantage estimator, and whether it needs a greedy baseline to be sampled."""

    estimate: Callable[..., Tensor]  # from `Rollouts` and `AlgorithmSettings` to [episodes] or [tokens]
    greedy: bool = False  # each prompt also gets a greedy response, which is not trained on


def grpo(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Returns each reward minus its group's mean, optionally over the group's standard deviation: [episodes]."""
    return _divide_by_group_std(_subtract_group_mean(rollouts), rollouts, settings)


def grpo_passk(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Gives the best episode of each group its margin over the second best, and the others 0: [episodes]."""

    def margin_of_best(rewards: Tensor) -> Tensor:
        best, second = rewards.topk(2).values
        return (rewards == best) * (best - second)

    return _divide_by_group_std(rollouts.by_group(margin_of_best, rollouts.rewards), rollouts, settings)


def gdpo(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Normalises each part of the reward as GRPO does, and whitens their weighted sum over the step: [tokens]."""

    def normalise(values: Tensor) -> Tensor:
        """A sample that lacks the part is left out of the comparison, and gets 0 for it."""
        present = values[~values.isnan()]
        if len(values) == 1:
            centred = values
        elif len(present) < 2:
            return torch.zeros_like(values)
        else:
            centred = values - present[0] - (present - present[0]).mean()  # so that equal values give exactly 0
        std = present.std() if len(values) > 1 else 1.0
        return centred.nan_to_num() / (std + 1e-6 if settings.norm_adv_by_std_in_grpo else 1.0)

    keys = settings.gdpo_reward_keys
    total = torch.zeros_like(rollouts.scores)
    for key, weight in zip(keys, settings.gdpo_reward_weights or [1.0] * len(keys), strict=True):
        if key not in rollouts.parts:
            raise UserError(
                f"algorithm.gdpo_reward_keys has {key}, and no sample's reward has such a part."
                f"{suggest(key, rollouts.parts)} The parts are {', '.join(rollouts.parts)}."
            )
        total += weight * rollouts.by_group(normalise, rollouts.parts[key])
    return rollouts.whiten(rollouts.per_token(total))


def rloo(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    """Returns each reward minus the mean of the other rewards in its group: [episodes]."""
    scale = rollouts.by_group(lambda rewards: len(rewards) / max(len(rewards) - 1, 1), rollouts.rewards)
    return _subtract_group_mean(rollouts) * scale


def opo(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    """Returns each reward minus its group's length-weighted mean: [episodes]."""
    lengths = rollouts.lengths if rollouts.sampled_lengths is None else rollouts.sampled_lengths
    return _subtract_group_mean(rollouts, weights=lengths)


def gpg(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    """Returns each reward minus its group's mean, over the fraction of rewards that are not 0: [episodes]."""
    return _subtract_group_mean(rollouts) * len(rollouts.rewards) / rollouts.rewards.count_nonzero().clamp(min=1)


def remax(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    """Returns each token's return minus the reward of the prompt's greedy response: [tokens]."""
    assert rollouts.greedy_rewards is not None
    return rollouts.sum_to_go(rollouts.token_rewards) - rollouts.per_token(rollouts.greedy_rewards)


def reinforce_plus_plus(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Returns each token's discounted return, whitened over the step: [tokens]."""
    return rollouts.whiten(rollouts.sum_to_go(rollouts.token_rewards, settings.gamma))


def reinforce_plus_plus_baseline(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    """Returns each reward minus its group's mean, whitened over the step's tokens: [tokens]."""
    return rollouts.whiten(rollouts.per_token(_subtract_group_mean(rollouts)))


def gae(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Returns the generalized advantage estimate from the critic's values, whitened over the step: [tokens]."""
    assert rollouts.values is not None
    return rollouts.whiten(lambda_returns(rollouts, settings) - rollouts.values)


def lambda_returns(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Returns the critic's targets, which are the GAE advantages before whitening plus the values: [tokens]."""
    values = rollouts.values
    assert values is not None
    td_errors = rollouts.token_rewards + settings.gamma * rollouts.following(values) - values
    return rollouts.sum_to_go(td_errors, settings.gamma * settings.lam) + values


def _subtract_group_mean(rollouts: Rollouts, weights: Tensor | None = None) -> Tensor:
    """Returns each reward minus its group's mean, weighted by `weights` [episodes]: [episodes].

    The mean of a group with a single episode counts as 0.
    """

    def centre(rewards: Tensor, weights: Tensor) -> Tensor:
        if len(rewards) == 1:
            return rewards
        # Subtracting the first reward makes equal rewards give exactly 0, with no rounding error from the mean.
        shifted = rewards - rewards[0]
        return shifted - (shifted * weights).sum() / weights.sum()

    if weights is None:
        weights = torch.ones_like(rollouts.groups)
    return rollouts.by_group(centre, rollouts.rewards, weights)


def _divide_by_group_std(advantages: Tensor, rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Divides `advantages` [episodes] by the standard deviation of each group's rewards, if the settings ask for it."""
    if not settings.norm_adv_by_std_in_grpo:
        return advantages
    std = rollouts.by_group(lambda rewards: rewards.std() if len(rewards) > 1 else 1.0, rollouts.rewards)
    return advantages / (std + 1e-6)


ESTIMATORS = {
    function.__name__: Estimator(function, greedy=function is remax)
    for function in (
        *(grpo, grpo_passk, gdpo, rloo, opo, gpg, remax, reinforce_plus_plus, reinforce_plus_plus_baseline, gae),
        *(optimal_token_baseline, tir_optimal_token_baseline),
    )
}


def estimate_advantages(rollouts: Rollouts, settings: AlgorithmSettings) -> Tensor:
    """Runs the configured estimator and checks its result. Returns float32 advantages, 0 where masked: [tokens]."""
    name = settings.adv_estimator
    episodes = len(rollouts.rewards)
    tokens = len(rollouts.mask)
    options = settings.estimator_kwargs if name not in names.ESTIMATORS else {}
    result = ESTIMATORS[name].estimate(rollouts, settings, **options)
    if not isinstance(result, Tensor) or result.shape not in ((episodes,), (tokens,)):
        raise UserError(
            f"The estimator {name} must return a tensor of shape [{episodes}], one for each episode, or [{tokens}], "
            f"one for each token. It returned {getattr(result, 'shape', type(result).__name__)}."
        )
    token_advantages = result if len(result) == tokens else rollouts.per_token(result)
    advantages = torch.where(rollouts.mask, token_advantages, 0).float()
    if not advantages.isfinite().all():
        raise UserError(f"The estimator {name} gave advantages that are not finite. Check for a division by zero.")
    return advantages.clamp(min=0) if settings.zero_negative_advantages else advantages
