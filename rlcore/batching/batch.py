"""The one batch type: ragged, with nothing padded."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlcore.batching.content import content_ids
from rlcore.batching.kept_sets import KeptSets
from rlcore.types import Episode, Images, TrainingRow

# A column of token ids, [response tokens, k]. The policy then also gives its log-probs of those at each position.
EXTRA_LABELS = "extra_labels"
# A column [response tokens]: the position in its row from which the tokens before each one were penalised.
PENALTY_STARTS = "penalty_starts"


def spans(starts: Tensor, lengths: Tensor) -> Tensor:
    """The indices of the runs that begin at `starts` [n] and have `lengths` [n]: [sum of lengths]."""
    shifts = starts - (lengths.cumsum(0) - lengths)
    return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)


def offsets_of(lengths: Tensor) -> Tensor:
    """Where runs of `lengths` [n] begin when laid end to end, and where the last ends: [n + 1]."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the longest common prefix of `first` [n] and `second` [m]."""
    shortest = min(len(first), len(second))
    differences = np.flatnonzero(first[:shortest] != second[:shortest])
    return int(differences[0]) if len(differences) else shortest


def starts_new_prompt(prompts: Sequence[Sequence[int]], groups: Sequence[int]) -> list[bool]:
    """For each row, whether its prompt or its group differs from that of the row before."""
    keys = list(zip(groups, prompts, strict=True))
    return [row == 0 or keys[row] != keys[row - 1] for row in range(len(keys))]


@dataclass(frozen=True)
class Batch:
    """Rows of prompt and response, laid end to end.

    Three things relate rows, and each is kept apart. An episode is a run of neighbouring rows that has one reward.
    A group is the episodes whose rewards are compared. A prefix that its rows share is computed once.
    """

    token_ids: Tensor  # [tokens], each row's prompt and then its response
    offsets: Tensor  # [rows + 1], into token_ids
    prompt_lengths: Tensor  # [rows]
    starts_episode: Tensor  # [rows], true for the first row of each episode
    groups: Tensor  # [rows]
    loss_mask: Tensor  # [response tokens], true where a token is trained on
    columns: dict[str, Tensor] = field(default_factory=dict)  # each [response tokens] or [response tokens, k]
    # With either of these, the policy also gives each token's log-prob under the distribution that it was sampled from.
    kept_sets: KeptSets | None = None  # one for each response token
    repetition_penalty: float = 1.0
    images: tuple[Images, ...] = ()  # of each row, or empty if no row has any

    @classmethod
    def from_rows(
        cls, prompts: Sequence[Sequence[int]], responses: Sequence[Sequence[int]], groups: Sequence[int]
    ) -> Self:
        """Makes each row an episode of its own, whose whole response is trained on."""
        rows = list(zip(prompts, responses, strict=True))
        return cls(
            token_ids=torch.from_numpy(np.fromiter(chain.from_iterable(chain(*rows)), np.int64)),
            offsets=offsets_of(torch.tensor([len(p) + len(r) for p, r in rows], dtype=torch.long)),
            prompt_lengths=torch.tensor([len(prompt) for prompt in prompts], dtype=torch.long),
            starts_episode=torch.ones(len(rows), dtype=torch.bool),
            groups=torch.tensor(groups, dtype=torch.long),
            loss_mask=torch.ones(sum(map(len, responses)), dtype=torch.bool),
        )

    @classmethod
    def from_episodes(cls, episodes: Sequence[Episode]) -> Self:
        """The batch has the column `sampler_logprobs`."""
        return cls.from_training_rows([episode.rows for episode in episodes], [episode.group for episode in episodes])

    @classmethod
    def from_training_rows(cls, episodes: Sequence[Sequence[TrainingRow]], groups: Sequence[int]) -> Self:
        """Takes the rows and the group of each episode."""
        rows = list(chain.from_iterable(episodes))
        batch = cls.from_rows(
            prompts=[row.prompt_ids for row in rows],
            responses=[row.response_ids for row in rows],
            groups=[group for episode, group in zip(episodes, groups, strict=True) for _ in episode],
        )
        starts_episode = [number == 0 for episode in episodes for number in range(len(episode))]
        loss_mask = np.fromiter(chain.from_iterable(row.loss_mask for row in rows), np.bool_)
        logprobs = np.fromiter(chain.from_iterable(row.logprobs for row in rows), np.float32)
        return replace(
            batch,
            starts_episode=torch.tensor(starts_episode, dtype=torch.bool),
            loss_mask=torch.from_numpy(loss_mask),
            columns={"sampler_logprobs": torch.from_numpy(logprobs)},
            images=_if_any([row.images for row in rows]),
        )

    def with_replay(self, rows: Sequence[TrainingRow], repetition_penalty: float) -> Self:
        """Adds how the engine truncated and penalised the distribution of each token. `rows` are the batch's."""
        batch = replace(self, repetition_penalty=repetition_penalty)
        if any(row.kept_sets is not None for row in rows):
            parts = [
                KeptSets.unrecorded(len(row.loss_mask)) if row.kept_sets is None else row.kept_sets for row in rows
            ]
            batch = replace(batch, kept_sets=KeptSets.join(parts))
        if any(row.penalty_starts for row in rows):
            starts = chain.from_iterable(row.penalty_starts or [0] * len(row.loss_mask) for row in rows)
            batch = batch.with_columns(**{PENALTY_STARTS: torch.from_numpy(np.fromiter(starts, np.int32))})
        return batch

    def without_replay(self) -> Self:
        """The batch for a model that did not sample it."""
        return replace(self, kept_sets=None, repetition_penalty=1.0)

    @property
    def replays(self) -> bool:
        return self.kept_sets is not None or self.repetition_penalty != 1

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.groups)

    @property
    def response_lengths(self) -> Tensor:
        """[rows]"""
        return self.offsets.diff() - self.prompt_lengths

    @property
    def response_ids(self) -> Tensor:
        """[response tokens]"""
        return self.token_ids[spans(self.offsets[:-1] + self.prompt_lengths, self.response_lengths)]

    def content_rows(self) -> list[np.ndarray]:
        """Each row's `content_ids` [length], by which a shared prefix is found."""
        rows = np.split(self.token_ids.numpy(), self.offsets[1:-1].tolist())
        return list(map(content_ids, rows, self.images)) if self.images else rows

    @cached_property
    def repeated_lengths(self) -> Tensor:
        """How many tokens at the start of each row's prompt the row before has too: [rows].

        It is 0 for a group's first row, even if two groups have one prompt. Each row takes a copy of the keys that it
        shares, and the memory plan allows for one group's worth of copies.
        """
        rows = self.content_rows()
        groups = self.groups.tolist()
        lengths = [
            common_length(rows[row][:length], rows[row - 1]) if row and groups[row] == groups[row - 1] else 0
            for row, length in enumerate(self.prompt_lengths.tolist())
        ]
        return torch.tensor(lengths, dtype=torch.long)

    @property
    def episode_count(self) -> int:
        return int(self.starts_episode.sum())

    @property
    def episode_offsets(self) -> Tensor:
        """Each episode's first row, and then the number of rows: [episodes + 1]."""
        return torch.cat([self.starts_episode.nonzero()[:, 0], torch.tensor([len(self)])])

    @property
    def episode_lengths(self) -> Tensor:
        """The response tokens of all rows of each episode, masked or not: [episodes]."""
        return offsets_of(self.response_lengths)[self.episode_offsets].diff()

    @property
    def episode_groups(self) -> Tensor:
        """[episodes]"""
        return self.groups[self.starts_episode]

    @property
    def episode_of_token(self) -> Tensor:
        """The number of the episode that each response token is in: [response tokens]."""
        return self.per_token(torch.arange(self.episode_count))

    def with_columns(self, **columns: Tensor) -> Self:
        """Adds or replaces columns, each [response tokens]."""
        return replace(self, columns=self.columns | columns)

    def per_token(self, values: Tensor) -> Tensor:
        """Gives each response token its episode's entry of `values` [episodes]: [response tokens]."""
        return values.repeat_interleave(self.episode_lengths)

    def per_episode_sum(self, values: Tensor) -> Tensor:
        """Sums `values` [response tokens] over each episode: [episodes]."""
        return values.new_zeros(self.episode_count).index_add(0, self.episode_of_token, values)

    def select_episodes(self, episodes: Sequence[int]) -> Self:
        """A copy that has these episodes, in this order. One that is named twice becomes two episodes."""
        index = torch.tensor(episodes, dtype=torch.long)
        offsets = self.episode_offsets
        return self.select(spans(offsets[index], offsets.diff()[index]).tolist())

    def select(self, rows: Sequence[int]) -> Self:
        """A copy that has these rows, in this order. They must make up whole episodes."""
        index = torch.tensor(rows, dtype=torch.long)
        lengths = self.offsets.diff()[index]
        response_lengths = self.response_lengths
        response_offsets = offsets_of(response_lengths)
        response_tokens = spans(response_offsets[index], response_lengths[index])
        kept_sets = self.kept_sets
        if kept_sets is not None:
            bounds = zip(response_offsets[index].tolist(), response_offsets[index + 1].tolist(), strict=True)
            kept_sets = kept_sets.runs(list(bounds))
        return type(self)(
            token_ids=self.token_ids[spans(self.offsets[index], lengths)],
            offsets=offsets_of(lengths),
            prompt_lengths=self.prompt_lengths[index],
            starts_episode=self.starts_episode[index],
            groups=self.groups[index],
            loss_mask=self.loss_mask[response_tokens],
            columns={name: column[response_tokens] for name, column in self.columns.items()},
            kept_sets=kept_sets,
            repetition_penalty=self.repetition_penalty,
            images=_if_any([self.images[row] for row in rows]) if self.images else (),
        )


def _if_any(images: list[Images]) -> tuple[Images, ...]:
    return tuple(images) if any(images) else ()
