"""Rejects the tokens or episodes on which the trainer's probabilities are too far from the sampler's."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rlcore.algorithms.correction import averaging_shares
from rlcore.batching.batch import Batch
from rlcore.settings.schema.correction import CorrectionSettings, RejectionMode, bounds_of
from rlcore.types import Metrics

REJECTED_SHARE = "rollout_corr/rollout_rs_masked_fraction"


@dataclass(frozen=True)
class Rejection:
    """Applies the tests to complete episodes. All tensors are [tokens]."""

    settings: CorrectionSettings
    log_ratio: Tensor  # the trainer's log-prob minus the sampler's
    mask: Tensor  # true for trained tokens
    episodes: Tensor  # each token's episode number

    def apply(self, token_shares: Tensor, episode_shares: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns which tokens are rejected [tokens], and the metrics as averages with these weights, each [tokens]."""
        failed = {
            f"rollout_corr/rollout_rs_{mode}": self._fails(mode, threshold)
            for mode, threshold in self.settings.rejection_tests
        }
        rejected = torch.stack(list(failed.values())).any(0)
        metrics = {}
        for prefix, tokens in (failed | {"rollout_corr/rollout_rs": rejected}).items():
            metrics[f"{prefix}_masked_fraction"] = (tokens * token_shares).sum()
            metrics[f"{prefix}_seq_masked_fraction"] = (
                self._over_episode(tokens.float(), "amax") * episode_shares
            ).sum()
        return rejected, metrics

    def _fails(self, mode: RejectionMode, threshold: float | str) -> Tensor:
        level, _, estimator = mode.rpartition("_")
        log_ratio = self.log_ratio.clamp(-20, 20)
        low, high = bounds_of(threshold)
        if estimator == "k1":  # its bounds are on the sampler's probability over the trainer's
            statistic = -log_ratio
            lowest = math.log(low or 1 / high)
            highest = math.log(high)
        else:
            statistic = log_ratio.square() / 2 if estimator == "k2" else log_ratio.expm1() - log_ratio
            lowest = -math.inf
            highest = high
        if level != "token":
            statistic = self._over_episode(statistic, {"seq_sum": "sum", "seq_mean": "mean", "seq_max": "amax"}[level])
        return self.mask & ((statistic < lowest) | (statistic > highest))

    def _over_episode(self, values: Tensor, reduction: str) -> Tensor:
        """Gives each token the reduction of `values` [tokens] over the trained tokens of its episode."""
        distinct, episode_of_token = self.episodes.unique_consecutive(return_inverse=True)
        # Masked tokens go to a spare entry at the end.
        entries = torch.where(self.mask, episode_of_token, len(distinct))
        reduced = values.new_zeros(len(distinct) + 1).scatter_reduce(0, entries, values, reduction, include_self=False)
        return reduced[episode_of_token]


def without_rejected(batch: Batch, settings: CorrectionSettings) -> tuple[Batch, Metrics]:
    """Removes the rejected tokens from the loss mask of a batch that has the column `old_logprobs`."""
    log_ratio = batch.columns["old_logprobs"] - batch.columns["sampler_logprobs"]
    rejection = Rejection(settings, log_ratio, batch.loss_mask, batch.episode_of_token)
    rejected, metrics = rejection.apply(
        token_shares=averaging_shares(batch, over_episodes=False),
        episode_shares=averaging_shares(batch, over_episodes=True),
    )
    remaining = replace(batch, loss_mask=batch.loss_mask & ~rejected)
    return remaining, {name: float(value) for name, value in metrics.items()}


def has_rejected_all(metrics: Metrics) -> bool:
    return math.isclose(metrics.get(REJECTED_SHARE, 0), 1, abs_tol=1e-5)
