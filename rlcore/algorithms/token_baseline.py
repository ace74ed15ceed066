"""The optimal token baseline: at each position, a group's mean return, weighted by the gradients up to there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlcore.algorithms.rollouts import Rollouts
from rlcore.settings.schema.algorithm import AlgorithmSettings

_LEAST_WEIGHT = 1e-8  # rounding can make that of a certain token 0 or negative


def optimal_token_baseline(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    """Compares the tokens that have the same position in their responses: [tokens]."""
    return _advantages(rollouts, [mask.nonzero()[:, 0] for mask in rollouts.per_episode(rollouts.mask)])


def tir_optimal_token_baseline(rollouts: Rollouts, _: AlgorithmSettings) -> Tensor:
    """The same for several turns, where a tool's tokens do not count towards a position: [tokens]."""
    return _advantages(rollouts, [torch.arange(int(mask.sum())) for mask in rollouts.per_episode(rollouts.mask)])


def _advantages(rollouts: Rollouts, positions: Sequence[Tensor]) -> Tensor:
    """`positions` has those of each episode's trained tokens: [its trained tokens]. Returns [tokens]."""
    assert rollouts.squared_gradients is not None
    counts = [len(own) for own in positions]
    returns = rollouts.sum_to_go(rollouts.token_rewards)[rollouts.mask].split(counts)
    squares = rollouts.squared_gradients[rollouts.mask].split(counts)
    weights = [own.cumsum(0).clamp(min=_LEAST_WEIGHT) for own in squares]
    advantages = []
    start = 0
    for size in rollouts.groups.unique_consecutive(return_counts=True)[1].tolist():
        members = slice(start, start + size)
        advantages.append(_of_group(returns[members], weights[members], positions[members]))
        start += size
    return torch.zeros_like(rollouts.squared_gradients).masked_scatter(rollouts.mask, torch.cat(advantages))


def _of_group(returns: Sequence[Tensor], weights: Sequence[Tensor], positions: Sequence[Tensor]) -> Tensor:
    """Each argument has a tensor [its trained tokens] for each episode. Returns [the group's trained tokens]."""
    all_returns = torch.cat(list(returns))
    all_weights = torch.cat(list(weights))
    all_positions = torch.cat(list(positions))
    shifted = all_returns - all_returns[:1]  # so that equal returns give exactly 0
    means = all_positions.bincount(all_weights * shifted) / all_positions.bincount(all_weights)
    # Beyond the second longest episode, the longest would be its own baseline and learn nothing. Its baseline is 0.
    *_, second_longest, _longest = sorted([0, *map(len, positions)])
    is_alone = torch.cat([(own >= second_longest) & (len(own) > second_longest) for own in positions])
    return torch.where(is_alone, all_returns, shifted - means[all_positions])
