"""Importance weights, for the gap between the policy that sampled and the policy that is trained.

A weight depends on its own episode alone, so the loss computes it in each micro-batch. Only batch normalisation
needs the whole step's log-probs beforehand.
"""

import torch
from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.settings.schema.correction import CorrectionSettings, bounds_of


def importance_ratios(
    old_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, episodes: Tensor, settings: CorrectionSettings
) -> Tensor:
    """Returns the trainer's probability over the sampler's, before truncation: [tokens].

    With `rollout_is=sequence`, every token gets the ratio of its whole episode. All arguments are [tokens] and cover
    complete episodes. `episodes` is each token's episode number, and `mask` is true for trained tokens.
    """
    log_ratio = torch.where(mask, old_logprobs - sampler_logprobs, 0)
    if settings.rollout_is == "sequence":
        distinct, episode_of_token = episodes.unique_consecutive(return_inverse=True)
        sums = log_ratio.new_zeros(len(distinct)).index_add(0, episode_of_token, log_ratio)
        log_ratio = sums[episode_of_token]
    return log_ratio.clamp(-20, 20).exp()


def bounded(ratios: Tensor, settings: CorrectionSettings) -> Tensor:
    """Turns `ratios` [tokens] into weights. One bound truncates them, and a range zeroes those outside it (IcePop)."""
    low, high = bounds_of(settings.rollout_is_threshold)
    return ratios.clamp(max=high) if low is None else torch.where((low <= ratios) & (ratios <= high), ratios, 0)


def averaging_shares(batch: Batch, over_episodes: bool) -> Tensor:
    """Returns each token's weight in an average over trained tokens, or over their episodes: [response tokens]."""
    shares = batch.loss_mask.float()
    if over_episodes:
        shares = shares / batch.per_token(batch.per_episode_sum(shares).clamp(min=1))
    return shares / shares.sum().clamp(min=1)


def importance_divisor(batch: Batch, settings: CorrectionSettings) -> float:
    """Returns the number that a step's importance weights are divided by.

    With batch normalisation it is their mean, and the batch must have the column `old_logprobs`. Otherwise it is 1.
    """
    if not (settings.normalizes_weights and batch.loss_mask.any()):
        return 1.0
    shares = averaging_shares(batch, over_episodes=settings.rollout_is == "sequence")
    mean = float((importance_weights(batch, settings) * shares).sum())
    return mean if mean > 1e-8 else 1.0  # a range may have zeroed them all


def importance_weights(batch: Batch, settings: CorrectionSettings) -> Tensor:
    """Returns the weights before normalisation, from the column `old_logprobs`: [response tokens]."""
    ratios = importance_ratios(
        old_logprobs=batch.columns["old_logprobs"],
        sampler_logprobs=batch.columns["sampler_logprobs"],
        mask=batch.loss_mask,
        episodes=batch.episode_of_token,
        settings=settings,
    )
    return bounded(ratios, settings)
