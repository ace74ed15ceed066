"""Advantage estimators: from each response's reward to each token's advantage."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlcore.batch import Batch
from rlcore.settings.schema import AlgorithmSettings

Estimator = Callable[[Batch, Tensor, AlgorithmSettings], Tensor]


def grpo(batch: Batch, rewards: Tensor, settings: AlgorithmSettings) -> Tensor:
    """Compares each of `rewards` [rows] with its group's. Returns [response tokens]."""
    advantages = torch.zeros_like(rewards, dtype=torch.float64)
    for group in batch.groups.unique():
        members = batch.groups == group
        group_rewards = rewards[members].double()
        if len(group_rewards) == 1:
            centred, spread = group_rewards, 1.0
        else:
            # Measured from the first reward, equal rewards give exactly 0 however their mean would round.
            shifted = group_rewards - group_rewards[0]
            centred, spread = shifted - shifted.mean(), float(shifted.std())
        advantages[members] = centred / (spread + 1e-6) if settings.norm_adv_by_std_in_grpo else centred
    return batch.per_token(advantages.float()) * batch.loss_mask


ESTIMATORS: dict[str, Estimator] = {"grpo": grpo}
