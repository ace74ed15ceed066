"""What an estimator is given, and the sums over groups and episodes that it may need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rlcore.batching.batch import Batch


@dataclass(frozen=True)
class Rollouts:
    """A step's episodes, with the response tokens of all their rows laid end to end. Numbers are float64."""

    _batch: Batch
    scores: Tensor  # [episodes], before any KL penalty
    penalties: Tensor | None = None  # [tokens], the KL penalty
    greedy_rewards: Tensor | None = None  # [episodes], of the greedy response to each one's prompt
    values: Tensor | None = None  # [tokens], the critic's
    sampled_lengths: Tensor | None = None  # [episodes], if some response tokens were not sampled

    @property
    def groups(self) -> Tensor:
        """[episodes]. The samples of one prompt have one number, and are neighbours."""
        return self._batch.episode_groups

    @property
    def mask(self) -> Tensor:
        """[tokens], true where a token is trained on."""
        return self._batch.loss_mask

    @property
    def lengths(self) -> Tensor:
        """[episodes], in response tokens, masked or not."""
        return self._batch.episode_lengths

    @cached_property
    def _trained_tokens(self) -> Tensor:
        """[episodes], the number of trained tokens in each."""
        return self._batch.per_episode_sum(self.mask.long())

    @cached_property
    def rewards(self) -> Tensor:
        """[episodes]: the score less the KL penalty."""
        return self.scores if self.penalties is None else self.scores - self._batch.per_episode_sum(self.penalties)

    @cached_property
    def token_rewards(self) -> Tensor:
        """[tokens]: the score at an episode's last trained token, less each token's KL penalty.

        On a masked token the score would be lost to every return. An episode that has no trained token has it last.
        """
        places = self.lengths.cumsum(0) - 1
        is_trained = self._trained_tokens > 0
        trained_places = self.mask.nonzero()[:, 0]
        places[is_trained] = trained_places[self._trained_tokens.cumsum(0)[is_trained] - 1]
        rewards = self.scores.new_zeros(len(self.mask)) if self.penalties is None else -self.penalties
        return rewards.index_add(0, places, self.scores)

    def per_token(self, values: Tensor) -> Tensor:
        """From [episodes] to [tokens]."""
        return self._batch.per_token(values)

    def by_group(self, function: Callable[..., Tensor | float], *values: Tensor) -> Tensor:
        """Calls `function` with each group's part of `values`, each [episodes]. Returns [episodes].

        It returns a number for each member, or one for all.
        """
        sizes = self.groups.unique_consecutive(return_counts=True)[1].tolist()
        parts = zip(*(tensor.split(sizes) for tensor in values), strict=True)
        return torch.cat([torch.as_tensor(function(*part), dtype=torch.float64).expand(len(part[0])) for part in parts])

    def whiten(self, values: Tensor) -> Tensor:
        """Gives `values` [tokens] a mean of 0 and a variance of 1 over the trained tokens."""
        trained = values[self.mask]
        if len(trained) < 2:
            return torch.zeros_like(values)
        shifted = trained - trained[0]  # so that equal values give exactly 0
        return (values - trained[0] - shifted.mean()) / (shifted.var() + 1e-8).sqrt()

    def sum_to_go(self, values: Tensor, discount: float = 1.0) -> Tensor:
        """Each trained token's entry of `values` [tokens], plus the discounted ones after it in its episode."""
        sums, order = values[self.mask], self._trained_tokens.argsort(descending=True)
        lasts, lengths = (self._trained_tokens.cumsum(0) - 1)[order], self._trained_tokens[order].tolist()
        longer = len(lengths)
        for back in range(1, max(lengths, default=0)):
            while lengths[longer - 1] <= back:
                longer -= 1
            places = lasts[:longer] - back
            sums[places] += discount * sums[places + 1]
        return torch.zeros_like(values).masked_scatter(self.mask, sums)

    def following(self, values: Tensor) -> Tensor:
        """The next trained token's entry of `values` [tokens], and 0 at an episode's end."""
        shifted = values[self.mask].roll(-1)
        shifted[self._trained_tokens.cumsum(0)[self._trained_tokens > 0] - 1] = 0
        return torch.zeros_like(values).masked_scatter(self.mask, shifted)
