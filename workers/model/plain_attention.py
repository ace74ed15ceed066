"""Attention in plain torch. It runs wherever FlashAttention cannot, and every kernel is tested against it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.batching.packing import Segments
from workers.memory.transfers import upload
from workers.model.attention import AttentionCall, ScoreRule

QUERY_BLOCK = 512  # A segment with more keys than this attends in blocks of this many queries.
_STACKED_QUERIES = 2048  # Bounds the queries of one stack, and so its mask and scores.
_SIZES_PER_DOUBLING = 3  # Lengths in a stack then differ by at most about a quarter, which bounds the padding.


def causal_attention(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, rule: ScoreRule) -> Tensor:
    """Each query attends to the keys of its row up to its own position. Returns [rows, queries, heads, value dim].

    `query` is [rows, queries, heads, dim], `key` and `value` are [rows, keys, kv heads, dim], and `positions` is
    [rows, queries].
    """
    rows, query_count, heads, _ = query.shape
    key_count, kv_heads = key.shape[1:3]
    visible = _visible_keys(positions, key_count, rule.window)
    # The heads that share a kv head are treated as extra queries of that head, so its keys are never repeated.
    query = query.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    if rule.needs_explicit_scores:
        weights = _attention_weights(query, key, visible, rule)
        output = weights.flatten(2, 3).to(value.dtype) @ value
    else:
        mask = visible[:, None].repeat_interleave(heads // kv_heads, 2)
        output = F.scaled_dot_product_attention(query.flatten(2, 3), key, value, mask, scale=rule.scale)
    return output.unflatten(2, (query_count, -1)).transpose(1, 2).reshape(rows, query_count, heads, -1)


def _visible_keys(positions: Tensor, key_count: int, window: int | None) -> Tensor:
    """The causal mask [rows, queries, keys] for queries at `positions` [rows, queries]."""
    key_positions = torch.arange(key_count, device=positions.device)
    query_positions = positions[:, :, None]
    visible = key_positions <= query_positions
    if window is not None:
        visible &= key_positions > query_positions - window
    return visible


def _attention_weights(query: Tensor, key: Tensor, visible: Tensor, rule: ScoreRule) -> Tensor:
    """The softmax of the scores, with any soft cap and sinks: [rows, kv heads, queries, group, keys] in float32.

    `query` is [rows, kv heads, queries, group, dim], where a group is the heads that share a kv head. `key` is
    [rows, kv heads, keys, dim], and `visible` is [rows, queries, keys].
    """
    scores = (query.flatten(2, 3) @ key.mT).float().unflatten(2, query.shape[2:4]) * rule.scale
    if rule.softcap is not None:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    scores = torch.where(visible[:, None, :, None], scores, -torch.inf)
    if rule.sinks is None:
        return scores.softmax(4)
    sinks = rule.sinks.float().view(key.shape[1], 1, -1, 1).expand(*scores.shape[:4], 1)
    return torch.cat([scores, sinks], 4).softmax(4)[..., :-1]


@dataclass(frozen=True)
class _Stack:
    """Segments of similar length that attend as one batch. Each is padded by repeating its last token."""

    positions: Tensor  # [segments, queries], the position of each query among its segment's keys
    key_count: int  # per segment, with padding


class StackedSegments:
    """Attention over a packed row, with no tokens-by-tokens mask.

    Short segments are batched into stacks, because one call for each would spend most of its time on overhead.
    A long segment is a stack of its own, and attends one block of queries at a time.
    """

    query_indices: Tensor  # the index in the packed row of every stack's queries, concatenated
    key_indices: Tensor  # the same for the keys

    def __init__(self, segments: Segments, device: torch.device) -> None:
        query_lengths = torch.tensor(segments.query_lengths)
        key_lengths = torch.tensor(segments.key_lengths)
        query_starts = query_lengths.cumsum(0) - query_lengths
        key_starts = key_lengths.cumsum(0) - key_lengths
        prefix_lengths = key_lengths - query_lengths

        self._stacks: list[_Stack] = []
        query_parts = []
        key_parts = []
        for members in _group_by_length(segments):
            query_offsets = _padded_offsets(query_lengths[members])
            key_offsets = _padded_offsets(key_lengths[members])
            positions = prefix_lengths[members, None] + query_offsets
            self._stacks.append(_Stack(upload(positions, device), key_count=key_offsets.shape[1]))
            query_parts.append((query_starts[members, None] + query_offsets).flatten())
            key_parts.append((key_starts[members, None] + key_offsets).flatten())

        query_indices = torch.cat(query_parts)
        key_indices = torch.cat(key_parts)
        if segments.keys is not None:
            key_indices = segments.keys[key_indices]
        self.query_indices = upload(query_indices, device)
        self.key_indices = upload(key_indices, device)
        # The first occurrence of a token is the real one. Any later ones are padding.
        _, first_occurrences = np.unique(query_indices.numpy(), return_index=True)
        self._output_indices = upload(first_occurrences, device)

    def __call__(self, call: AttentionCall) -> Tensor:
        """Returns the packed row's attention: [tokens, heads, value dim].

        `call` holds the row's queries gathered at `query_indices`, and its keys and values at `key_indices`.
        """
        query_sizes = [stack.positions.numel() for stack in self._stacks]
        key_sizes = [len(stack.positions) * stack.key_count for stack in self._stacks]
        queries = call.query.split(query_sizes)
        keys = call.key.split(key_sizes)
        values = call.value.split(key_sizes)
        outputs = []
        for stack, *tensors in zip(self._stacks, queries, keys, values, strict=True):
            query, key, value = (tensor.unflatten(0, (len(stack.positions), -1)) for tensor in tensors)
            if stack.key_count > QUERY_BLOCK:
                outputs += _attend_in_blocks(query, key, value, stack.positions, call.rule)
            else:
                outputs.append(causal_attention(query, key, value, stack.positions, call.rule))
        padded_output = torch.cat([output.flatten(0, 1) for output in outputs])
        return padded_output.index_select(0, self._output_indices)


def _attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, rule: ScoreRule) -> list[Tensor]:
    """Runs `causal_attention` on one long segment, and returns the output of each block of queries."""
    outputs = []
    end = key.shape[1] - query.shape[1]
    for block, block_positions in zip(query.split(QUERY_BLOCK, 1), positions.split(QUERY_BLOCK, 1), strict=True):
        start = 0 if rule.window is None else max(end - rule.window + 1, 0)
        end += block.shape[1]
        arguments = (block, key[:, start:end], value[:, start:end], block_positions - start, rule)
        # Each block is recomputed in the backward pass. Otherwise the saved masks would add up to tokens by tokens.
        outputs.append(checkpoint(causal_attention, *arguments, use_reentrant=False))
    return outputs


def _padded_offsets(lengths: Tensor) -> Tensor:
    """For each of `lengths` [segments], counts from 0 and then repeats the last offset: [segments, longest]."""
    return torch.arange(int(lengths.max())).minimum(lengths[:, None] - 1)


def _group_by_length(segments: Segments) -> list[list[int]]:
    """The segment indices of each stack. A segment with more than `QUERY_BLOCK` keys gets a stack to itself."""
    buckets: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, (query_length, key_length) in enumerate(zip(segments.query_lengths, segments.key_lengths, strict=True)):
        if key_length > QUERY_BLOCK:
            buckets[(index,)].append(index)
        else:
            buckets[_size_class(query_length), _size_class(key_length)].append(index)
    stacks = []
    for members in buckets.values():
        stack_size = max(_STACKED_QUERIES // segments.query_lengths[members[0]], 1)
        stacks += [members[start : start + stack_size] for start in range(0, len(members), stack_size)]
    return stacks


def _size_class(length: int) -> int:
    return math.ceil(_SIZES_PER_DOUBLING * math.log2(length))
