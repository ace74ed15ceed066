"""Attention over a packed row, for training and for prefill."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.packing import Segments
from workers.model.attention import AttentionCall, ScoreRule
from workers.model.flash import flash_applies, flash_attention

QUERY_BLOCK = 512
_MOST_KEYS_KEPT = 4  # for the backward pass, as a multiple of the tokens


class PackedAttention:
    """FlashAttention where it is exact, and plain torch elsewhere. Neither builds a tokens-by-tokens mask."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self._segments = segments
        self._keys = None if segments.keys is None else segments.keys.to(device)
        self._offsets = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (segments.query_lengths, segments.key_lengths)
        ]

    def __call__(self, call: AttentionCall) -> Tensor:
        # The token budget counts neither a long prompt's many copies nor explicit scores, so they are not kept.
        many_copies = sum(self._segments.key_lengths) > _MOST_KEYS_KEPT * len(call.query)
        if many_copies or call.rule.needs_explicit_scores:
            return checkpoint(self._attend, call.query, call.key, call.value, call.rule, use_reentrant=False)
        return self._attend(call.query, call.key, call.value, call.rule)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, rule: ScoreRule) -> Tensor:
        """The tensors are [tokens, heads, dim]."""
        if self._keys is not None:
            # In float32, since the backward pass adds up the gradients of a shared key's many copies.
            key, value = (tensor.float().index_select(0, self._keys) for tensor in (key, value))
        # On a CPU, float32 attention is faster than bfloat16 over short segments, and as fast over long ones.
        dtype = torch.float32 if query.is_cpu else query.dtype
        call = AttentionCall(query.to(dtype), key.to(dtype), value.to(dtype), rule)
        if not flash_applies(call):
            return self._plain(call).to(query.dtype)
        longest = max(self._segments.query_lengths), max(self._segments.key_lengths)
        return flash_attention(call, self._offsets, longest)

    def _plain(self, call: AttentionCall) -> Tensor:
        queries = call.query.split(self._segments.query_lengths)
        keys, values = (tensor.split(self._segments.key_lengths) for tensor in (call.key, call.value))
        outputs = []
        for query, key, value in zip(queries, keys, values, strict=True):
            if len(key) <= QUERY_BLOCK:
                outputs.append(_attend_to_end(query, key, value, call.rule))
                continue
            end = len(key) - len(query)
            for block in query.split(QUERY_BLOCK):
                start = 0 if call.rule.window is None else max(end - call.rule.window + 1, 0)
                end += len(block)
                # Recomputed, or the blocks' saved masks would add up to a tokens-by-tokens one.
                arguments = (block, key[start:end], value[start:end], call.rule)
                outputs.append(checkpoint(_attend_to_end, *arguments, use_reentrant=False))
        return torch.cat(outputs)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, rule: ScoreRule) -> Tensor:
    """Plain attention. The window is the caller's to put into `visible`.

    `query` is [rows, queries, heads, dim], `key` and `value` are [rows, keys, kv heads, dim], and `visible` is
    [rows, queries, keys]. Returns [rows, queries, heads, value dim].
    """
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if not rule.needs_explicit_scores:
        output = F.scaled_dot_product_attention(query, key, value, visible[:, None], scale=rule.scale, enable_gqa=True)
        return output.transpose(1, 2)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = (query @ key.mT).float() * rule.scale
    if rule.softcap is not None:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    scores = scores.masked_fill(~visible[:, None], -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if rule.sinks is not None:
        total = torch.logaddexp(total, rule.sinks.float()[:, None, None])
    return ((scores - total).exp().to(value.dtype) @ value).transpose(1, 2)


def _attend_to_end(query: Tensor, key: Tensor, value: Tensor, rule: ScoreRule) -> Tensor:
    """Causal attention of `query` [n, heads, dim], the last n of the tokens in `key` and `value` [m, ...]."""
    earlier = len(key) - len(query)
    visible = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril_(earlier)
    if rule.window is not None:
        visible.triu_(earlier - rule.window + 1)
    return masked_attention(query[None], key[None], value[None], visible[None], rule).squeeze(0)
