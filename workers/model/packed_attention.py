"""Attention over a packed row, for training and for prefill."""

from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.batching.packing import Segments
from workers.model.attention import AttentionCall, ScoreRule
from workers.model.flash import flash_applies, flash_attention
from workers.model.plain_attention import StackedSegments

MOST_KEYS_KEPT = 4  # for the backward pass, as a multiple of the tokens


class PackedAttention:
    """FlashAttention where it is exact, and plain torch elsewhere. Neither builds a tokens-by-tokens mask."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._keys = None if segments.keys is None else segments.keys.to(device)
        self._offsets = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (segments.query_lengths, segments.key_lengths)
        ]

    def __call__(self, call: AttentionCall) -> Tensor:
        attend = self._flash if flash_applies(call) else self._plain
        # The token budget counts neither a long prompt's many copies nor explicit scores, so they are not kept.
        many_copies = sum(self._segments.key_lengths) > MOST_KEYS_KEPT * len(call.query)
        if many_copies or call.rule.needs_explicit_scores:
            return checkpoint(attend, call.query, call.key, call.value, call.rule, use_reentrant=False)
        return attend(call.query, call.key, call.value, call.rule)

    @cached_property
    def _stacked(self) -> StackedSegments:
        return StackedSegments(self._segments, self._device)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, rule: ScoreRule) -> Tensor:
        """The tensors are [tokens, heads, dim]."""
        key, value = (_copies(tensor, self._keys, query.dtype) for tensor in (key, value))
        longest = max(self._segments.query_lengths), max(self._segments.key_lengths)
        return flash_attention(AttentionCall(query, key, value, rule), self._offsets, longest)

    def _plain(self, query: Tensor, key: Tensor, value: Tensor, rule: ScoreRule) -> Tensor:
        """The tensors are [tokens, heads, dim]."""
        # On a CPU, float32 attention is faster than bfloat16 over short segments, and as fast over long ones.
        dtype, stacked = torch.float32 if query.is_cpu else query.dtype, self._stacked
        key, value = (_copies(tensor, stacked.key_indices, dtype) for tensor in (key, value))
        return stacked(AttentionCall(_copies(query, stacked.query_indices, dtype), key, value, rule)).to(query.dtype)


def _copies(tensor: Tensor, places: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`tensor` [tokens, heads, dim] at `places` [n]. The backward pass adds up a token's copies in float32."""
    return (tensor if places is None else tensor.float().index_select(0, places)).to(dtype)
