"""Truncated importance weights, for the gap between the policy that sampled and the policy that is trained.

A weight depends on its own episode alone, so the loss computes it in each micro-batch. Only batch normalisation
needs the whole step's log-probs beforehand.
"""

import torch
from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.settings.schema.algorithm import CorrectionSettings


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


def averaging_shares(batch: Batch, settings: CorrectionSettings) -> Tensor:
    """Returns each token's weight in an average of the importance weights: [response tokens].

    The average is over trained tokens, or over episodes with `rollout_is=sequence`.
    """
    shares = batch.loss_mask.float()
    if settings.rollout_is == "sequence":
        shares = shares / batch.per_token(batch.per_episode_sum(shares).clamp(min=1))
    return shares / shares.sum().clamp(min=1)


def importance_divisor(batch: Batch, settings: CorrectionSettings) -> float:
    """Returns the number that a step's importance weights are divided by.

    With batch normalisation it is their mean, and the batch must have the column `old_logprobs`. Otherwise it is 1.
    """
    if not (settings.normalizes_weights and batch.loss_mask.any()):
        return 1.0
    ratios = importance_ratios(
        old_logprobs=batch.columns["old_logprobs"],
        sampler_logprobs=batch.columns["sampler_logprobs"],
        mask=batch.loss_mask,
        episodes=batch.episode_of_token,
        settings=settings,
    )
    weights = ratios.clamp(max=settings.rollout_is_threshold)
    return float((weights * averaging_shares(batch, settings)).sum())
