"""Attention over a packed row, for training and for prefill."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlcore.batching.packing import Segments
from workers.memory.transfers import upload
from workers.model.attention import AttentionCall, ScoreRule, attend_with_autograd
from workers.model.flash import FlashRow, flash_applies
from workers.model.plain_attention import StackedSegments

# The most keys that plain attention saves for the backward pass, as a multiple of the tokens. Beyond it, it recomputes.
MOST_KEYS_KEPT = 4


class PackedAttention:
    """Uses FlashAttention where it is exact, and plain torch elsewhere. Neither builds a tokens-by-tokens mask.

    Each segment takes a copy of the keys that it shares. Where those are too many to hold at once, the segments attend
    in several parts.
    """

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self._parts = [_Part(part, device) for part in segments.parts()]
        self._key_count = sum(segments.key_lengths)
        self._shares_keys = segments.keys is not None

    def __call__(self, call: AttentionCall) -> Tensor:
        """`call` has the row's queries, and the keys and values that the segments' indices refer to."""
        if flash_applies(call):
            return attend_with_autograd(self, call)
        # The token budget does not count many copies of a shared prompt's keys, or explicit scores. So attention that
        # has either is recomputed in the backward pass.
        many_copies = len(self._parts) > 1 or self._key_count > MOST_KEYS_KEPT * len(call.query)
        recomputes = torch.is_grad_enabled() and (many_copies or call.rule.needs_explicit_scores)
        outputs = []
        for part, query in zip(self._parts, self._split(call.query), strict=True):
            arguments = (query, call.key, call.value, call.rule)
            outputs.append(
                checkpoint(part.plain, *arguments, use_reentrant=False) if recomputes else part.plain(*arguments)
            )
        return _join(outputs)

    def forward(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        """See `TrainableAttend`. `backward` computes plain attention again, so it needs nothing of the softmax."""
        if not flash_applies(call):
            tokens, heads, _ = call.query.shape
            return self(call), call.query.new_zeros(heads, tokens, dtype=torch.float32)
        results = [
            part.flash.forward(part.with_own_keys(replace(call, query=query)))
            for part, query in zip(self._parts, self._split(call.query), strict=True)
        ]
        return _join([output for output, _ in results]), _join([log_totals for _, log_totals in results], dim=1)

    def backward(self, call: AttentionCall, output: Tensor, log_totals: Tensor, output_grad: Tensor) -> list[Tensor]:
        """See `TrainableAttend`. The copies of shared keys are made again, so none is kept between the two passes."""
        if not flash_applies(call):
            return self._plain_backward(call, output_grad)
        if not self._shares_keys:
            return self._parts[0].flash.backward(call, output, log_totals, output_grad)
        query_grads = []
        key_grad = torch.zeros_like(call.key, dtype=torch.float32)
        value_grad = torch.zeros_like(call.value, dtype=torch.float32)
        pieces = (self._split(call.query), self._split(output), self._split(log_totals, 1), self._split(output_grad))
        for part, query, *results in zip(self._parts, *pieces, strict=True):
            query_grads.append(part.flash_backward(replace(call, query=query), results, key_grad, value_grad))
        return [_join(query_grads), key_grad.to(call.key.dtype), value_grad.to(call.value.dtype)]

    def _plain_backward(self, call: AttentionCall, output_grad: Tensor) -> list[Tensor]:
        # torch runs a custom operator with autograd switched off in the dispatcher, which `enable_grad` does not undo.
        with (
            torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False),
            torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False),
            torch.enable_grad(),
        ):
            inputs = [tensor.detach().requires_grad_() for tensor in call.inputs]
            return list(torch.autograd.grad(self(AttentionCall.of(inputs, call.rule)), inputs, output_grad))

    def _split(self, tensor: Tensor, dim: int = 0) -> Sequence[Tensor]:
        """Divides `tensor`, which has the row's tokens along `dim`, among the parts."""
        return [tensor] if len(self._parts) == 1 else tensor.split([part.query_count for part in self._parts], dim)


class _Part:
    """Neighbouring segments that attend in one call."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self.query_count = sum(segments.query_lengths)
        self._segments = segments
        self._device = device
        self._keys = None if segments.keys is None else upload(segments.keys, device)
        query_offsets, key_offsets = (
            upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
            for lengths in (segments.query_lengths, segments.key_lengths)
        )
        self.flash = FlashRow(query_offsets, key_offsets, max(segments.query_lengths), max(segments.key_lengths))

    @cached_property
    def _stacked(self) -> StackedSegments:
        return StackedSegments(self._segments, self._device)

    def with_own_keys(self, call: AttentionCall) -> AttentionCall:
        """Replaces the row's keys and values with each segment's, laid end to end."""
        key, value = (
            tensor if self._keys is None else tensor.index_select(0, self._keys) for tensor in (call.key, call.value)
        )
        return replace(call, key=key.to(call.query.dtype), value=value.to(call.query.dtype))

    def flash_backward(
        self, call: AttentionCall, results: list[Tensor], key_grad: Tensor, value_grad: Tensor
    ) -> Tensor:
        """Returns the query's gradient, and adds to `key_grad` and `value_grad` [tokens, kv heads, dim] in float32.

        `results` are the further arguments of `FlashRow.backward`.
        """
        assert self._keys is not None
        query_grad, own_key_grad, own_value_grad = self.flash.backward(self.with_own_keys(call), *results)
        key_grad.index_add_(0, self._keys, own_key_grad.float())
        value_grad.index_add_(0, self._keys, own_value_grad.float())
        return query_grad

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


def _join(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenates the parts' results, with no copy if there is one part."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _gather_tokens(tensor: Tensor, indices: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Selects `indices` [n] of `tensor` [tokens, heads, dim], or all of it if they are None.

    Selecting in float32 makes the backward pass sum the gradients of a repeated token in float32. Without a
    gradient, `tensor` may be a whole KV cache, which must not be converted.
    """
    if indices is not None:
        source = tensor.float() if tensor.requires_grad else tensor
        tensor = source.index_select(0, indices)
    return tensor.to(dtype)
