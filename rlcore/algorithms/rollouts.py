"""The input of an advantage estimator, with helpers for sums over groups and episodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from rlcore.batching.batch import Batch


@dataclass(frozen=True)
class Rollouts:
    """One step's episodes, with the response tokens of all their rows concatenated. Numbers are float64."""

    _batch: Batch
    scores: Tensor  # [episodes], before any KL penalty
    penalties: Tensor | None = None  # [tokens], the KL penalty
    greedy_rewards: Tensor | None = None  # [episodes], the reward of the greedy response to the same prompt
    values: Tensor | None = None  # [tokens], the critic's predictions
    sampled_lengths: Tensor | None = None  # [episodes], sampled tokens only, if that differs from `lengths`
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # of the reward, each [episodes], NaN where absent
    squared_gradients: Tensor | None = None  # [tokens], the squared norm of the log-prob's gradient in the logits

    @property
    def groups(self) -> Tensor:
        """Each episode's group number: [episodes]. The episodes of one prompt share a number and are adjacent."""
        return self._batch.episode_groups

    @property
    def mask(self) -> Tensor:
        """True where a token is trained on: [tokens]."""
        return self._batch.loss_mask

    @property
    def lengths(self) -> Tensor:
        """The number of response tokens in each episode, masked or not: [episodes]."""
        return self._batch.episode_lengths

    @cached_property
    def _trained_tokens(self) -> Tensor:
        """The number of trained tokens in each episode: [episodes]."""
        return self._batch.per_episode_sum(self.mask.long())

    @cached_property
    def rewards(self) -> Tensor:
        """Each episode's score minus its KL penalty: [episodes]."""
        return self.scores if self.penalties is None else self.scores - self._batch.per_episode_sum(self.penalties)

    @cached_property
    def token_rewards(self) -> Tensor:
        """The score at each episode's last trained token, minus each token's KL penalty: [tokens].

        Returns skip masked tokens, so a score placed on one would be lost. If an episode has no trained token, its
        score goes on its last token.
        """
        indices = self.lengths.cumsum(0) - 1
        is_trained = self._trained_tokens > 0
        trained_indices = self.mask.nonzero()[:, 0]
        indices[is_trained] = trained_indices[self._trained_tokens.cumsum(0)[is_trained] - 1]
        rewards = self.scores.new_zeros(len(self.mask)) if self.penalties is None else -self.penalties
        return rewards.index_add(0, indices, self.scores)

    def per_token(self, values: Tensor) -> Tensor:
        """Gives each token its episode's entry of `values` [episodes]: [tokens]."""
        return self._batch.per_token(values)

    def per_episode(self, values: Tensor) -> tuple[Tensor, ...]:
        """Splits `values` [tokens] into a tensor for each episode."""
        return values.split(self.lengths.tolist())

    def by_group(self, function: Callable[..., Tensor | float], *values: Tensor) -> Tensor:
        """Calls `function` with each group's slice of `values`, each [episodes], and joins the results: [episodes].

        `function` returns a number for each member of the group, or one number for all of them.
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
        """Returns, for each trained token, the discounted sum of `values` [tokens] to its episode's end: [tokens]."""
        sums = values[self.mask]
        longest_first = self._trained_tokens.argsort(descending=True)
        last_indices = (self._trained_tokens.cumsum(0) - 1)[longest_first]
        lengths = self._trained_tokens[longest_first].tolist()
        # Walk backwards through all episodes at once. The first `active` of them are long enough to go on.
        active = len(lengths)
        for distance_from_end in range(1, max(lengths, default=0)):
            while lengths[active - 1] <= distance_from_end:
                active -= 1
            indices = last_indices[:active] - distance_from_end
            sums[indices] += discount * sums[indices + 1]
        return torch.zeros_like(values).masked_scatter(self.mask, sums)

    def following(self, values: Tensor) -> Tensor:
        """Gives each trained token the next one's entry of `values` [tokens], or 0 at an episode's end: [tokens]."""
        shifted = values[self.mask].roll(-1)
        shifted[self._trained_tokens.cumsum(0)[self._trained_tokens > 0] - 1] = 0
        return torch.zeros_like(values).masked_scatter(self.mask, shifted)
