"""The one batch type: ragged, with nothing padded."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlcore.types import Trajectory


def spans(starts: Tensor, lengths: Tensor) -> Tensor:
    """The indices of the runs that begin at `starts` [n] and have `lengths` [n]: [sum of lengths]."""
    shifts = starts - (lengths.cumsum(0) - lengths)
    return torch.arange(int(lengths.sum())) + shifts.repeat_interleave(lengths)


def offsets_of(lengths: Tensor) -> Tensor:
    """Where runs of `lengths` [n] begin when laid end to end, and where the last ends: [n + 1]."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


@dataclass(frozen=True)
class Batch:
    """Rows of prompt and response. Neighbouring rows of one group have the same prompt."""

    token_ids: Tensor  # [tokens], each row's prompt and then its response
    offsets: Tensor  # [rows + 1], into token_ids
    prompt_lengths: Tensor  # [rows]
    groups: Tensor  # [rows]
    loss_mask: Tensor  # [response tokens], true where a token is trained on
    columns: dict[str, Tensor] = field(default_factory=dict)  # each [response tokens]

    @classmethod
    def from_rows(
        cls, prompts: Sequence[Sequence[int]], responses: Sequence[Sequence[int]], groups: Sequence[int]
    ) -> Self:
        rows = list(zip(prompts, responses, strict=True))
        return cls(
            token_ids=torch.from_numpy(np.fromiter(chain.from_iterable(chain(*rows)), np.int64)),
            offsets=offsets_of(torch.tensor([len(p) + len(r) for p, r in rows], dtype=torch.long)),
            prompt_lengths=torch.tensor([len(prompt) for prompt in prompts], dtype=torch.long),
            groups=torch.tensor(groups, dtype=torch.long),
            loss_mask=torch.ones(sum(map(len, responses)), dtype=torch.bool),
        )

    @classmethod
    def from_trajectories(cls, trajectories: Sequence[Trajectory]) -> Self:
        logprobs = chain.from_iterable(t.completion.logprobs for t in trajectories)
        return cls.from_rows(
            [t.prompt.token_ids for t in trajectories],
            [t.completion.token_ids for t in trajectories],
            [t.group for t in trajectories],
        ).with_columns(sampler_logprobs=torch.from_numpy(np.fromiter(logprobs, np.float32)))

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def response_lengths(self) -> Tensor:
        """[rows]"""
        return self.offsets.diff() - self.prompt_lengths

    def with_columns(self, **columns: Tensor) -> Self:
        """Adds or replaces columns, each [response tokens]."""
        return replace(self, columns=self.columns | columns)

    def per_token(self, values: Tensor) -> Tensor:
        """Gives each response token its row's entry of `values` [rows]: [response tokens]."""
        return values.repeat_interleave(self.response_lengths)

    def per_row_sum(self, values: Tensor) -> Tensor:
        """Sums `values` [response tokens] over each row: [rows]."""
        return values.new_zeros(len(self)).index_add(0, self.per_token(torch.arange(len(self))), values)

    def select(self, rows: Sequence[int]) -> Self:
        """A copy that has these rows, in this order."""
        index = torch.tensor(rows, dtype=torch.long)
        lengths, response_lengths = self.offsets.diff()[index], self.response_lengths
        response_tokens = spans(offsets_of(response_lengths)[index], response_lengths[index])
        return type(self)(
            token_ids=self.token_ids[spans(self.offsets[index], lengths)],
            offsets=offsets_of(lengths),
            prompt_lengths=self.prompt_lengths[index],
            groups=self.groups[index],
            loss_mask=self.loss_mask[response_tokens],
            columns={name: column[response_tokens] for name, column in self.columns.items()},
        )
