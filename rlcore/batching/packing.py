"""Lays sequences end to end as one row of tokens.

Shared tokens are present once: the prefix that all prompts have, a prompt that neighbouring rows have, and whatever
their responses begin with.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from rlcore.batching.batch import Batch

SHORTEST_SHARED_PREFIX = 16  # a shorter one saves less than gathering its keys costs


@dataclass(frozen=True)
class Segments:
    """Who attends to whom in a packed row.

    The row is cut into segments. Each sees its own tokens causally, after any that it shares.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    keys: Tensor | None = None  # [sum of key_lengths], each segment's keys in the row; None if none is shared


@dataclass(frozen=True)
class Row:
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    segments: Segments


@dataclass(frozen=True)
class Packed(Row):
    """A batch as a model takes it. A response's last token predicts nothing, and is left out of the row."""

    predictors: Tensor  # [response tokens], the place in the row whose output predicts each label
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
        places = layout.shared_prefix_places
        if len(members) > 1:
            places = layout.add(prompt, places)
        previous = prompt[: len(places)]
        inputs = {member: rows[member][:-1] for member in members}
        # In this order, a row has the most in common with the one just before it.
        for member, tokens in sorted(inputs.items(), key=lambda entry: entry[1].numpy().tobytes()):
            places = layout.add(tokens, places[: _common_length([previous, tokens])])
            previous = tokens
            predictors[member] = places[len(prompt) - 1 :]

    row = layout.row()
    return Packed(
        token_ids=row.token_ids,
        positions=row.positions,
        segments=row.segments,
        predictors=torch.cat([predictors[member] for member in range(len(batch))]),
        labels=torch.cat([tokens[length:] for tokens, length in zip(rows, prompt_lengths, strict=True)]),
    )


def pack_prompts(prompts: Sequence[Tensor]) -> tuple[Row, Tensor]:
    """Of `prompts`, each [tokens]. Also returns the place in the row of each of their tokens: [all tokens]."""
    layout = _Layout(prompts)
    places = torch.cat([layout.add(prompt, layout.shared_prefix_places) for prompt in prompts])
    return layout.row(), places


class _Layout:
    """A row in the making. It begins with what all `prompts` begin with, such as a system prompt."""

    def __init__(self, prompts: Sequence[Tensor]) -> None:
        self._tokens: list[Tensor] = []
        self._positions: list[Tensor] = []
        self._keys: list[Tensor] = []
        self._size = 0
        self.shared_prefix_places = self.add(shared_prefix(prompts), torch.arange(0))

    def add(self, sequence: Tensor, shared: Tensor) -> Tensor:
        """Appends `sequence` [n] but for its first m tokens, whose places are `shared` [m]. Returns all n places."""
        token_ids = sequence[len(shared) :]
        places = torch.cat([shared, torch.arange(self._size, self._size + len(token_ids))])
        if len(token_ids):
            self._tokens.append(token_ids)
            self._positions.append(torch.arange(len(shared), len(places)))
            self._keys.append(places)
            self._size += len(token_ids)
        return places

    def row(self) -> Row:
        queries, keys = [len(t) for t in self._tokens], [len(k) for k in self._keys]
        segments = Segments(queries, keys, None if keys == queries else torch.cat(self._keys))
        return Row(torch.cat(self._tokens), torch.cat(self._positions), segments)


def shared_prefix(prompts: Sequence[Tensor]) -> Tensor:
    """What all `prompts`, each [tokens], begin with, if that is long enough to share: [tokens]."""
    length = _common_length(prompts)
    return prompts[0][: length if len(prompts) > 1 and length >= SHORTEST_SHARED_PREFIX else 0]


def _common_length(sequences: Sequence[Tensor]) -> int:
    """Of what all `sequences`, each [tokens], begin with."""
    shortest = min(map(len, sequences))
    starts = torch.stack([sequence[:shortest] for sequence in sequences])
    return int((starts == starts[0]).all(0).cumprod(0).sum())
