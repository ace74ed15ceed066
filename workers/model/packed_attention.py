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

# The most keys that are saved for the backward pass, as a multiple of the tokens. Beyond it, attention is recomputed.
MOST_KEYS_KEPT = 4


class PackedAttention:
    """Uses FlashAttention where it is exact, and plain torch elsewhere. Neither builds a tokens-by-tokens mask.

    Each segment takes a copy of the keys that it shares. Where those are too many to hold at once, the segments attend
    in several parts.
    """

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self._parts = [_Part(part, device) for part in segments.parts()]
        self._key_count = sum(segments.key_lengths)

    def __call__(self, call: AttentionCall) -> Tensor:
        """`call` has the row's queries, and the keys and values that the segments' indices refer to."""
        # The token budget does not count many copies of a shared prompt's keys, or explicit scores. So attention that
        # has either is recomputed in the backward pass.
        many_copies = len(self._parts) > 1 or self._key_count > MOST_KEYS_KEPT * len(call.query)
        recomputes = torch.is_grad_enabled() and (many_copies or call.rule.needs_explicit_scores)

        def attend(part: _Part, query: Tensor) -> Tensor:
            kernel = part.flash if flash_applies(call) else part.plain
            arguments = (query, call.key, call.value, call.rule)
            return checkpoint(kernel, *arguments, use_reentrant=False) if recomputes else kernel(*arguments)

        if len(self._parts) == 1:
            return attend(self._parts[0], call.query)
        queries = call.query.split([part.query_count for part in self._parts])
        return torch.cat([attend(part, query) for part, query in zip(self._parts, queries, strict=True)])


class _Part:
    """Neighbouring segments that attend in one call."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self.query_count = sum(segments.query_lengths)
        self._segments = segments
        self._device = device
        self._keys = None if segments.keys is None else segments.keys.to(device)
        self._offsets = [
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (segments.query_lengths, segments.key_lengths)
        ]

    @cached_property
    def _stacked(self) -> StackedSegments:
        return StackedSegments(self._segments, self._device)

    def flash(self, query: Tensor, key: Tensor, value: Tensor, rule: ScoreRule) -> Tensor:
        """Attends with FlashAttention. The tensors are [tokens, heads, dim]."""
        key = _gather_tokens(key, self._keys, query.dtype)
        value = _gather_tokens(value, self._keys, query.dtype)
        longest = (max(self._segments.query_lengths), max(self._segments.key_lengths))
        return flash_attention(AttentionCall(query, key, value, rule), self._offsets, longest)

    def plain(self, query: Tensor, key: Tensor, value: Tensor, rule: ScoreRule) -> Tensor:
        """Attends in plain torch. The tensors are [tokens, heads, dim]."""
        # On a CPU, bfloat16 attention over short segments takes twice as long as float32.
        dtype = torch.float32 if query.is_cpu else query.dtype
        call = AttentionCall(
            query=_gather_tokens(query, self._stacked.query_indices, dtype),
            key=_gather_tokens(key, self._stacked.key_indices, dtype),
            value=_gather_tokens(value, self._stacked.key_indices, dtype),
            rule=rule,
        )
        return self._stacked(call).to(query.dtype)


def _gather_tokens(tensor: Tensor, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Selects `indices` [n] of `tensor` [tokens, heads, dim], or all of it if they are None.

    Selecting in float32 makes the backward pass sum the gradients of a repeated token in float32. Without a
    gradient, `tensor` may be a whole KV cache, which must not be converted.
    """
    if indices is not None:
        source = tensor.float() if tensor.requires_grad else tensor
        tensor = source.index_select(0, indices)
    return tensor.to(dtype)
