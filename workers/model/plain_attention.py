"""Attention in plain torch: the CPU's path, and the reference for every kernel."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.batching.packing import Segments
from workers.model.attention import AttentionCall, ScoreRule

QUERY_BLOCK = 512
_STACKED_QUERIES = 2048
_KEYS_A_VECTOR = 16
_SIZES_AN_OCTAVE = 3  # so that padding adds at most about a quarter


@dataclass(frozen=True)
class _Stack:
    """Segments of about one size, padded by repeating their last token."""

    positions: Tensor  # [segments, queries], of each query among its segment's keys
    keys: int  # for each segment
    in_blocks: bool  # of queries, for one long segment


class StackedSegments:
    """A packed row's attention. Short segments go in stacks, since a call for each costs more than its arithmetic."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        lengths = torch.tensor([segments.query_lengths, segments.key_lengths])
        starts, self._stacks = lengths.cumsum(1) - lengths, []
        places: tuple[list[Tensor], list[Tensor]] = [], []
        for members in _similar(segments):
            most_queries, most_keys = lengths[:, members].amax(1).tolist()
            in_blocks = most_keys > QUERY_BLOCK
            sizes = most_queries, most_keys if in_blocks else in_whole_vectors(most_keys)
            queries, keys = (
                torch.arange(size).minimum(n[:, None] - 1) for size, n in zip(sizes, lengths[:, members], strict=True)
            )
            earlier = lengths[1, members] - lengths[0, members]
            self._stacks.append(_Stack((earlier[:, None] + queries).to(device), keys.shape[1], in_blocks))
            for found, first, own in zip(places, starts[:, members], (queries, keys), strict=True):
                found.append((first[:, None] + own).flatten())
        queries, keys = map(torch.cat, places)
        self.queries = queries.to(device)  # the stacks' places in the row, end to end
        self.keys = (keys if segments.keys is None else segments.keys[keys]).to(device)
        # A token's first copy is the real one, and any others pad.
        self._outputs = torch.from_numpy(np.unique(queries.numpy(), return_index=True)[1]).to(device)

    def __call__(self, call: AttentionCall) -> Tensor:
        """`call` has the row's tokens at `queries` and `keys`. Returns the row's own [tokens, heads, value dim]."""
        queries = call.query.split([stack.positions.numel() for stack in self._stacks])
        sizes = [len(stack.positions) * stack.keys for stack in self._stacks]
        outputs = []
        for stack, *parts in zip(self._stacks, queries, call.key.split(sizes), call.value.split(sizes), strict=True):
            query, key, value = (part.unflatten(0, (len(stack.positions), -1)) for part in parts)
            if not stack.in_blocks:
                outputs.append(_attend(query, key, value, stack.positions, call.rule))
                continue
            end = stack.keys - query.shape[1]
            for block, at in zip(query.split(QUERY_BLOCK, 1), stack.positions.split(QUERY_BLOCK, 1), strict=True):
                start = 0 if call.rule.window is None else max(end - call.rule.window + 1, 0)
                end += block.shape[1]
                # Recomputed, or the blocks' saved masks would add up to a tokens-by-tokens one.
                arguments = (block, key[:, start:end], value[:, start:end], at - start, call.rule)
                outputs.append(checkpoint(_attend, *arguments, use_reentrant=False))
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._outputs)


def attention_weights(query: Tensor, key: Tensor, visible: Tensor, rule: ScoreRule) -> Tensor:
    """The window is the caller's to put into `visible` [rows, queries, keys].

    `query` is [rows, kv heads, queries, heads that share them, dim], and `key` is [rows, kv heads, keys, dim].
    Returns [rows, kv heads, queries, heads that share them, keys], in float32.
    """
    scores = (query.flatten(2, 3) @ key.mT).float().unflatten(2, query.shape[2:4]) * rule.scale
    if rule.softcap is not None:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    scores = torch.where(visible[:, None, :, None], scores, -torch.inf)
    if rule.sinks is None:
        return scores.softmax(4)
    sinks = rule.sinks.float().view(key.shape[1], 1, -1, 1).expand(*scores.shape[:4], 1)
    return torch.cat([scores, sinks], 4).softmax(4)[..., :-1]


def in_whole_vectors(keys: int) -> int:
    """A CPU attends to so many faster than to a few less."""
    return keys + -keys % _KEYS_A_VECTOR


def visible_keys(positions: Tensor, keys: int, window: int | None) -> Tensor:
    """Which of `keys` the queries at `positions` [rows, queries] see: [rows, queries, keys]."""
    at, last = torch.arange(keys, device=positions.device), positions[:, :, None]
    return at <= last if window is None else (at <= last) & (at > last - window)


def _attend(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, rule: ScoreRule) -> Tensor:
    """Returns [rows, queries, heads, value dim].

    `query` is [rows, queries, heads, dim], `key` and `value` are [rows, keys, kv heads, dim], and `positions` is
    [rows, queries].
    """
    (rows, queries, heads, _), (keys, kv_heads) = query.shape, key.shape[1:3]
    visible = visible_keys(positions, keys, rule.window)
    # The heads that share keys go as more queries of one head, which reads those keys once.
    query, key, value = (tensor.transpose(1, 2) for tensor in (query.unflatten(2, (kv_heads, -1)), key, value))
    if rule.needs_explicit_scores:
        output = attention_weights(query, key, visible, rule).flatten(2, 3).to(value.dtype) @ value
    else:
        visible = visible[:, None].repeat_interleave(heads // kv_heads, 2)
        output = F.scaled_dot_product_attention(query.flatten(2, 3), key, value, visible, scale=rule.scale)
    return output.unflatten(2, (queries, -1)).transpose(1, 2).reshape(rows, queries, heads, -1)


def _similar(segments: Segments) -> list[list[int]]:
    """The segments' numbers, stack by stack. One with more than a block of keys is alone."""
    by_size = defaultdict[tuple[int, ...], list[int]](list)
    for number, lengths in enumerate(zip(segments.query_lengths, segments.key_lengths, strict=True)):
        size = tuple(math.ceil(_SIZES_AN_OCTAVE * math.log2(length)) for length in lengths)
        by_size[size if lengths[1] <= QUERY_BLOCK else (number,)].append(number)
    stacks = []
    for members in by_size.values():
        most = max(_STACKED_QUERIES // segments.query_lengths[members[0]], 1)
        stacks += [members[at : at + most] for at in range(0, len(members), most)]
    return stacks
