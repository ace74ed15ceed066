"""Turns `loss_agg_mode` into a weight for each token.

The weights are fixed over a whole mini-batch. Its loss is then a plain weighted sum, which is the
same however the tokens are later divided among ranks and micro-batches.
"""

import torch
from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.settings.schema.kinds import AggregationMode


def loss_weights(mini_batch: Batch, mode: AggregationMode, scale_factor: float) -> Tensor:
    """Returns each token's weight in the loss of the mini-batch, 0 where masked: [response tokens].

    The "seq" modes treat each episode as one sequence. A fully masked episode still counts in the divisor.
    """
    mask = mini_batch.loss_mask.float()
    sequences = mini_batch.episode_count
    divisor: Tensor | float
    match mode:
        case "token-mean":
            divisor = max(int(torch.count_nonzero(mask)), 1)
        case "token-sum":
            divisor = 1
        case "seq-mean-token-sum":
            divisor = sequences
        case "seq-mean-token-mean":
            divisor = sequences * mini_batch.per_token(mini_batch.per_episode_sum(mask).clamp(min=1))
        case "seq-mean-token-sum-norm":
            divisor = sequences * scale_factor
    return mask / divisor
