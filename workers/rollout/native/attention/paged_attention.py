"""Decode attention over the paged KV cache in plain torch. The CPU uses it, and the Triton kernel is tested on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from workers.model.attention import AttentionCall
from workers.model.plain_attention import causal_attention
from workers.rollout.native.cache import LayerCache

# Attention reads a copy of the cached keys and values. This bounds the copy, unless one row alone is longer.
_SLOTS_AT_ONCE = 4096


@dataclass(frozen=True)
class PagedRows:
    """Where the sequences of one decode step are in every layer's cache."""

    table: Tensor  # [rows, pages], the pages of each row
    lengths: Tensor  # [rows], including the new token
    page_size: int

    @cached_property
    def slots(self) -> Tensor:
        """The cache slot of each token: [rows, longest length].

        A shorter row is padded with its last slot, because an unwritten slot may hold NaN, which no mask removes.
        """
        positions = torch.arange(int(self.lengths.max()), device=self.lengths.device)
        positions = positions.minimum(self.lengths[:, None] - 1)
        pages = self.table.gather(1, positions // self.page_size)
        return pages * self.page_size + positions % self.page_size


PagedAttention = Callable[[AttentionCall, LayerCache, PagedRows], Tensor]


def paged_attention(call: AttentionCall, cache: LayerCache, rows: PagedRows) -> Tensor:
    """Stores each row's new token, then attends to the row's tokens in float32. Returns [rows, heads, value dim]."""
    cache.store(rows.slots[:, -1], call.key, call.value)
    row_count, longest_length = rows.slots.shape
    rows_at_once = max(_SLOTS_AT_ONCE // longest_length, 1)
    outputs = []
    for start in range(0, row_count, rows_at_once):
        chunk = slice(start, start + rows_at_once)
        slots = rows.slots[chunk]
        keys, values = cache.gather(slots.flatten())
        output = causal_attention(
            query=call.query[chunk, None].float(),
            key=keys.unflatten(0, slots.shape).float(),
            value=values.unflatten(0, slots.shape).float(),
            positions=rows.lengths[chunk, None] - 1,
            rule=call.rule,
        )
        outputs.append(output[:, 0])
    return torch.cat(outputs).to(call.query.dtype)
