"""Packs sequences into one row of tokens, with no padding.

Shared tokens are stored once: the prefix that all prompts share, a prompt that adjacent rows share, and any common
prefix of their responses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from rlcore.batching.batch import Batch

SHORTEST_SHARED_PREFIX = 16  # for a shorter prefix, gathering its keys costs more than sharing it saves


@dataclass(frozen=True)
class Segments:
    """The attention pattern of a packed row.

    The row is divided into segments. Each attends to the shared tokens that precede it, and causally to its own.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    keys: Tensor | None = None  # [sum of key_lengths], each segment's keys in the row; None if none is shared


@dataclass(frozen=True)
class Row:
    """Several sequences packed into one, with the position ids and attention pattern that keep them apart."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Segments


@dataclass(frozen=True)
class Packed(Row):
    """A batch packed for a forward pass. A response's last token predicts nothing, so it is left out of the row."""

    predictors: Tensor  # [response tokens], the index in the row whose output predicts each label
    labels: Tensor  # [response tokens]


def pack(batch: Batch) -> Packed:
    """Packs a batch that has at least one row, each with a prompt and a response."""
    rows = batch.token_ids.split(batch.offsets.diff().tolist())
    prompt_lengths = batch.prompt_lengths.tolist()
    prompt_numbers = batch.prompt_numbers.tolist()
    rows_by_prompt = [list(run) for _, run in groupby(range(len(batch)), key=lambda row: prompt_numbers[row])]
    prompts = [rows[members[0]][: prompt_lengths[members[0]]] for members in rows_by_prompt]

    layout = _Layout(prompts)
    predictors = {}
    for prompt, members in zip(prompts, rows_by_prompt, strict=True):
        indices = layout.shared_prefix_indices
        if len(members) > 1:
            indices = layout.add(prompt, indices)
        previous = prompt[: len(indices)]
        inputs = {member: rows[member][:-1] for member in members}
        # After sorting, each row shares its longest prefix with the row just before it.
        for member, tokens in sorted(inputs.items(), key=lambda entry: entry[1].numpy().tobytes()):
            indices = layout.add(tokens, indices[: _common_length([previous, tokens])])
            previous = tokens
            predictors[member] = indices[len(prompt) - 1 :]

    row = layout.row()
    return Packed(
        token_ids=row.token_ids,
        positions=row.positions,
        segments=row.segments,
        predictors=torch.cat([predictors[member] for member in range(len(batch))]),
        labels=torch.cat([tokens[length:] for tokens, length in zip(rows, prompt_lengths, strict=True)]),
    )


def pack_prompts(prompts: Sequence[Tensor]) -> tuple[Row, Tensor]:
    """Packs `prompts`, each [tokens]. Returns the row, and the index in it of every prompt token: [all tokens]."""
    layout = _Layout(prompts)
    indices = torch.cat([layout.add(prompt, layout.shared_prefix_indices) for prompt in prompts])
    return layout.row(), indices


class _Layout:
    """Builds a packed row. The row begins with the shared prefix of all `prompts`, such as a system prompt."""

    def __init__(self, prompts: Sequence[Tensor]) -> None:
        self._tokens: list[Tensor] = []
        self._positions: list[Tensor] = []
        self._keys: list[Tensor] = []
        self._size = 0
        self.shared_prefix_indices = self.add(shared_prefix(prompts), torch.arange(0))

    def add(self, sequence: Tensor, shared: Tensor) -> Tensor:
        """Appends `sequence` [n], except for its first m tokens, which are already in the row at `shared` [m].

        Returns the index in the row of each of its tokens: [n].
        """
        token_ids = sequence[len(shared) :]
        indices = torch.cat([shared, torch.arange(self._size, self._size + len(token_ids))])
        if len(token_ids):
            self._tokens.append(token_ids)
            self._positions.append(torch.arange(len(shared), len(indices)))
            self._keys.append(indices)
            self._size += len(token_ids)
        return indices

    def row(self) -> Row:
        query_lengths = [len(tokens) for tokens in self._tokens]
        key_lengths = [len(keys) for keys in self._keys]
        keys = None if key_lengths == query_lengths else torch.cat(self._keys)
        return Row(torch.cat(self._tokens), torch.cat(self._positions), Segments(query_lengths, key_lengths, keys))


def shared_prefix(prompts: Sequence[Tensor]) -> Tensor:
    """Returns the common prefix of `prompts`, each [tokens], or nothing if it is too short to share: [tokens]."""
    length = _common_length(prompts)
    is_worth_sharing = len(prompts) > 1 and length >= SHORTEST_SHARED_PREFIX
    return prompts[0][: length if is_worth_sharing else 0]


def _common_length(sequences: Sequence[Tensor]) -> int:
    """Returns the length of the longest common prefix of `sequences`, each [tokens]."""
    shortest = min(map(len, sequences))
    starts = torch.stack([sequence[:shortest] for sequence in sequences])
    return int((starts == starts[0]).all(0).cumprod(0).sum())
