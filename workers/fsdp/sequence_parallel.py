"""Ulysses sequence parallelism: several ranks share each micro-batch's packed row.

Outside attention, a rank has its own run of the tokens. In attention it has all tokens, and its own run of the heads.
An all-to-all turns the one into the other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from workers.fsdp.catch_up import CollectiveLog
from workers.model.attention import AttentionCall, TrainableAttend, attend_with_autograd


@dataclass(frozen=True)
class SequenceGroup:
    """The ranks that share a row."""

    ranks: dist.ProcessGroup
    log: CollectiveLog

    @property
    def size(self) -> int:
        return self.ranks.size()

    @property
    def rank(self) -> int:
        return self.ranks.rank()

    def exchange(self, chunks: Tensor) -> Tensor:
        """Sends chunk i of `chunks` [size, any...] to rank i. Chunk i of the result came from rank i."""
        received = chunks.new_empty(chunks.shape)
        self.log.issue(partial(dist.all_to_all_single, received, chunks.contiguous(), group=self.ranks), received)
        return received


class RowSplit:
    """How one packed row is divided among a group. A label is scored by the rank that has the token before it."""

    own_tokens: slice  # of the row
    own_labels: Tensor  # [own labels], indices among the row's labels, in order
    own_predictors: Tensor  # [own labels], indices among this rank's tokens

    def __init__(
        self, group: SequenceGroup, token_count: int, predictors: Tensor, in_place_of: "RowSplit | None" = None
    ) -> None:
        """`token_count` is a multiple of the group's size. `predictors` [labels] are indices into the row.

        A rank that catches up runs a short row `in_place_of` the real one. It then sends zeros, of the sizes that the
        other ranks expect.
        """
        self.group = group
        self._in_place_of = in_place_of
        self._tokens_each = token_count // group.size
        start = group.rank * self._tokens_each
        self.own_tokens = slice(start, start + self._tokens_each)

        owners = predictors // self._tokens_each
        labels_of_ranks = [(owners == rank).nonzero()[:, 0] for rank in range(group.size)]
        self._most_labels = max(map(len, labels_of_ranks))
        self._slots = torch.empty_like(owners)  # of each label, when every rank's are padded to the most
        for rank, labels in enumerate(labels_of_ranks):
            self._slots[labels] = rank * self._most_labels + torch.arange(len(labels))
        self.own_labels = labels_of_ranks[group.rank]
        self.own_predictors = predictors[self.own_labels] - start
        if not len(self.own_labels):  # its result is not used, but without one this rank would have no backward pass
            self.own_labels = owners.new_zeros(1)
            self.own_predictors = owners.new_zeros(1)

    def exchange_tokens(self, chunks: Tensor) -> Tensor:
        """An all-to-all of `chunks` [size, own tokens, any]."""
        return self._exchange(chunks, (self._in_place_of or self)._tokens_each)

    def exchange_labels(self, chunks: Tensor) -> Tensor:
        """An all-to-all of `chunks` [size, the most labels of any rank, any...]."""
        return self._exchange(chunks, (self._in_place_of or self)._most_labels)

    def gather(self, output: Tensor) -> Tensor:
        """From each rank's `output` [own labels, any...] to that of all the row's labels: [labels, any...]."""
        padding = output.new_zeros(self._most_labels - len(output), *output.shape[1:])
        gathered = _Gather.apply(torch.cat([output, padding]), self)
        return gathered.flatten(0, 1).index_select(0, self._slots.to(output.device))

    def _exchange(self, chunks: Tensor, expected_length: int) -> Tensor:
        if self._in_place_of is None:
            return self.group.exchange(chunks)
        self.group.exchange(chunks.new_zeros(len(chunks), expected_length, *chunks.shape[2:]))
        return chunks.new_zeros(chunks.shape)


class _Gather(torch.autograd.Function):
    """Every rank computes the whole loss from the gathered outputs, so each already has the gradient of its own."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, split: RowSplit) -> Tensor:
        ctx.rank = split.group.rank
        return split.exchange_labels(output.expand(split.group.size, *output.shape))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[ctx.rank], None


class SplitAttention:
    """A `TrainableAttend` for one rank's tokens, from that of the whole row.

    The backward pass exchanges its inputs again, so a layer keeps no more for each token than without a split.
    """

    def __init__(self, whole: TrainableAttend, split: RowSplit) -> None:
        self._whole = whole
        self._split = split
        self._size = split.group.size

    def __call__(self, call: AttentionCall) -> Tensor:
        return attend_with_autograd(self, call)

    def forward(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        own_heads, _ = self._to_own_heads(call)
        output, log_totals = self._whole.forward(own_heads)
        del own_heads
        (output,) = self._to_own_tokens([output])
        # Only `backward` reads these, so they stay by head, and only take the shape that the protocol asks for.
        return output, log_totals.reshape(-1, len(output))

    def backward(self, call: AttentionCall, output: Tensor, log_totals: Tensor, output_grad: Tensor) -> list[Tensor]:
        own_heads, (output, output_grad) = self._to_own_heads(call, output, output_grad)
        gradients = self._whole.backward(own_heads, output, log_totals.reshape(-1, len(output)), output_grad)
        del own_heads, output, output_grad
        query_grad, *copies_grads = self._to_own_tokens(gradients[:3])
        kv_heads = call.key.shape[1]
        results = [query_grad, *(gradient.unflatten(1, (kv_heads, -1)).sum(2) for gradient in copies_grads)]
        if call.rule.sinks is not None:  # FSDP adds the other ranks' heads
            rank = self._split.group.rank
            own_count = len(gradients[3])
            results.append(F.pad(gradients[3], (rank * own_count, (self._size - 1 - rank) * own_count)))
        return results

    def _to_own_heads(self, call: AttentionCall, *others: Tensor) -> tuple[AttentionCall, list[Tensor]]:
        """Turns the call, and any `others` [own tokens, heads, dim], into [tokens, own heads, dim]."""
        copies = kv_copies(call.key.shape[1], self._size)
        keys_and_values = [
            tensor.repeat_interleave(copies, 1) if copies > 1 else tensor for tensor in (call.key, call.value)
        ]
        tensors = [call.query, *keys_and_values, *others]
        chunks = self._exchange([tensor.unflatten(1, (self._size, -1)).transpose(0, 1) for tensor in tensors])
        query, key, value, *exchanged = (chunk.flatten(0, 1) for chunk in chunks)
        rule = call.rule
        if rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks.chunk(self._size)[self._split.group.rank])
        return AttentionCall(query, key, value, rule), exchanged

    def _to_own_tokens(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Turns each of `tensors` [tokens, own heads, dim] into [own tokens, heads, dim]."""
        chunks = self._exchange([tensor.unflatten(0, (self._size, -1)) for tensor in tensors])
        return [chunk.transpose(0, 1).flatten(1, 2) for chunk in chunks]

    def _exchange(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Exchanges all of `tensors`, each [size, own tokens, own heads, dim], in one collective."""
        received = self._split.exchange_tokens(torch.cat([tensor.flatten(2) for tensor in tensors], dim=2))
        pieces = received.split([tensor.shape[2] * tensor.shape[3] for tensor in tensors], dim=2)
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def kv_copies(kv_heads: int, size: int) -> int:
    """How often each KV head is repeated, so that `size` ranks get equally many."""
    return size // math.gcd(kv_heads, size)
