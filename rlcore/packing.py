"""Lays sequences end to end as one row of tokens, with each group's prompt present once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from rlcore.batch import Batch


@dataclass(frozen=True)
class Segments:
    """Who attends to whom in a packed row.

    The row is cut into segments. Each sees its own tokens causally, after any prompt that it shares.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    keys: Tensor | None = None  # [sum of key_lengths], each segment's keys in the row; None if none is shared

    @classmethod
    def separate(cls, lengths: Sequence[int]) -> "Segments":
        return cls(list(lengths), list(lengths))


@dataclass(frozen=True)
class Packed:
    """A batch as a model takes it. A response's last token predicts nothing, and is left out of the row."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Segments
    predictors: Tensor  # [response tokens], the place in the row whose output predicts each label
    labels: Tensor  # [response tokens]


def pack(batch: Batch) -> Packed:
    """Packs a batch that has at least one row, each with a prompt and a response."""
    rows = batch.token_ids.split(batch.offsets.diff().tolist())
    groups, prompt_lengths = batch.groups.tolist(), batch.prompt_lengths.tolist()
    tokens: list[Tensor] = []
    positions: list[Tensor] = []
    keys: list[Tensor] = []
    predictors, labels = [], []
    nothing = torch.arange(0)
    size = 0

    def add_segment(token_ids: Tensor, shared: Tensor) -> Tensor:
        """Appends `token_ids` [n], which follow the places `shared` [m]. Returns all m + n places."""
        nonlocal size
        places = torch.cat([shared, torch.arange(size, size + len(token_ids))])
        if len(token_ids):
            tokens.append(token_ids)
            positions.append(torch.arange(len(shared), len(places)))
            keys.append(places)
            size += len(token_ids)
        return places

    for _, run in groupby(range(len(batch)), groups.__getitem__):
        members = list(run)
        prompt_length = prompt_lengths[members[0]]
        shared = add_segment(rows[members[0]][:prompt_length], nothing) if len(members) > 1 else nothing
        for row in members:
            places = add_segment(rows[row][len(shared) : -1], shared)
            predictors.append(places[prompt_length - 1 :])
            labels.append(rows[row][prompt_length:])

    query_lengths, key_lengths = [len(t) for t in tokens], [len(k) for k in keys]
    segments = Segments(query_lengths, key_lengths, None if key_lengths == query_lengths else torch.cat(keys))
    return Packed(torch.cat(tokens), torch.cat(positions), segments, torch.cat(predictors), torch.cat(labels))
