"""Packs sequences into one row of tokens, with no padding.

Shared tokens are stored once: the prefix that all prompts share, and every prefix that rows of one group share. That
is a prompt, responses that begin alike, and the history that an episode's later rows repeat.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import torch
from torch import Tensor

from rlcore.batching.batch import Batch, common_length

SHORTEST_SHARED_PREFIX = 16  # for a shorter prefix, gathering its keys costs more than sharing it saves
PADDING = -1


@dataclass(frozen=True)
class Segments:
    """The attention pattern of a packed row.

    The row is divided into segments. Each attends to the shared tokens that precede it, and causally to its own.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    keys: Tensor | None = None  # [sum of key_lengths], each segment's keys in the row; None if none is shared
    keys_at_once: int | None = None  # the most copies of keys that attention may hold, or None for no limit

    def parts(self) -> Iterator["Segments"]:
        """Runs of neighbouring segments, each with at most `keys_at_once` keys or with a single segment."""
        if self.keys is None or self.keys_at_once is None:
            yield self
            return
        offsets = [0, *accumulate(self.key_lengths)]
        start = 0
        for end in range(1, len(offsets)):
            if end + 1 == len(offsets) or offsets[end + 1] - offsets[start] > self.keys_at_once:
                keys = self.keys[offsets[start] : offsets[end]]
                yield Segments(self.query_lengths[start:end], self.key_lengths[start:end], keys)
                start = end


@dataclass(frozen=True)
class Packed:
    """A batch packed into one row, with the position ids and attention pattern that keep its sequences apart.

    A response's last token predicts nothing, so it is left out of the row.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    sources: Tensor  # [tokens], each token's index in the batch's `token_ids`, or `PADDING`
    segments: Segments
    predictors: Tensor  # [response tokens], the index in the row whose output predicts each label
    labels: Tensor  # [response tokens]

    def padded(self, token_count: int) -> "Packed":
        """Fills the row up to `token_count` with a further segment, which no other attends to."""
        extra = token_count - len(self.token_ids)
        if not extra:
            return self
        zeros = self.token_ids.new_zeros(extra)
        own_keys = torch.arange(len(self.token_ids), token_count)
        old = self.segments
        segments = Segments(
            query_lengths=[*old.query_lengths, extra],
            key_lengths=[*old.key_lengths, extra],
            keys=None if old.keys is None else torch.cat([old.keys, own_keys]),
            keys_at_once=old.keys_at_once and old.keys_at_once + extra,
        )
        return replace(
            self,
            token_ids=torch.cat([self.token_ids, zeros]),
            positions=torch.cat([self.positions, zeros]),
            sources=torch.cat([self.sources, torch.full_like(zeros, PADDING)]),
            segments=segments,
        )


def pack(batch: Batch) -> Packed:
    """Packs a batch that has at least one row, each with a prompt and a response."""
    rows = list(map(torch.from_numpy, batch.content_rows()))
    offsets = batch.offsets.tolist()
    prompt_lengths = batch.prompt_lengths.tolist()
    groups = batch.groups.tolist()
    starts_episode = batch.starts_episode.tolist()
    rows_by_group = [list(run) for _, run in groupby(range(len(batch)), key=lambda row: groups[row])]
    common_prompts = [_common_prefix([rows[row][: prompt_lengths[row]] for row in run]) for run in rows_by_group]

    layout = _Layout()
    prefix_indices = layout.add(0, len(shared_prefix(common_prompts)), torch.arange(0))
    predictors = {}
    keys_at_once = 0
    for common_prompt, members in zip(common_prompts, rows_by_group, strict=True):
        size_before = layout.size
        indices = prefix_indices
        if len(members) > 1:
            indices = layout.add(offsets[members[0]], len(common_prompt), indices)
        previous = common_prompt[: len(indices)]
        inputs = {member: rows[member][:-1] for member in members}
        # After sorting, each row shares its longest prefix with the row just before it.
        for member, tokens in sorted(inputs.items(), key=lambda entry: entry[1].numpy().tobytes()):
            shared = indices[: common_length(previous.numpy(), tokens.numpy())]
            indices = layout.add(offsets[member], len(tokens), shared)
            previous = tokens
            predictors[member] = indices[prompt_lengths[member] - 1 :]
        # The memory plan allows for a group's keys, and for one copy of them for each episode, whatever its rows.
        episodes = sum(starts_episode[member] for member in members)
        keys_at_once += (episodes + 1) * (len(prefix_indices) + layout.size - size_before)

    sources = torch.cat(layout.sources)
    return Packed(
        token_ids=batch.token_ids[sources],
        positions=torch.cat(layout.positions),
        sources=sources,
        segments=layout.segments(keys_at_once),
        predictors=torch.cat([predictors[member] for member in range(len(batch))]),
        labels=batch.response_ids,
    )


class _Layout:
    """Builds a packed row, one segment at a time."""

    def __init__(self) -> None:
        self.sources: list[Tensor] = []
        self.positions: list[Tensor] = []
        self.size = 0
        self._keys: list[Tensor] = []

    def add(self, offset: int, length: int, shared: Tensor) -> Tensor:
        """Appends `length` tokens from the batch's `offset`, except the first m, which are in the row at `shared` [m].

        Returns the index in the row of each of the tokens: [length].
        """
        positions = torch.arange(len(shared), length)
        indices = torch.cat([shared, torch.arange(self.size, self.size + len(positions))])
        if len(positions):
            self.sources.append(offset + positions)
            self.positions.append(positions)
            self._keys.append(indices)
            self.size += len(positions)
        return indices

    def segments(self, keys_at_once: int) -> Segments:
        query_lengths = [len(positions) for positions in self.positions]
        key_lengths = [len(keys) for keys in self._keys]
        keys = None if key_lengths == query_lengths else torch.cat(self._keys)
        return Segments(query_lengths, key_lengths, keys, keys_at_once)


def shared_prefix(prompts: Sequence[Tensor]) -> Tensor:
    """Returns the common prefix of `prompts`, each [tokens], or nothing if it is too short to share: [tokens]."""
    prefix = _common_prefix(prompts)
    is_worth_sharing = len(prompts) > 1 and len(prefix) >= SHORTEST_SHARED_PREFIX
    return prefix if is_worth_sharing else prefix[:0]


def _common_prefix(sequences: Sequence[Tensor]) -> Tensor:
    """Returns the longest common prefix of `sequences`, each [tokens]: [tokens]."""
    first = sequences[0].numpy()
    return sequences[0][: min(common_length(first, sequence.numpy()) for sequence in sequences)]
