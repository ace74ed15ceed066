"""Decoding attention over the paged cache in plain torch: the CPU's path, and the kernel's reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.attention import AttentionCall
from workers.model.plain_attention import masked_attention, visible_keys
from workers.rollout.native.cache import LayerCache

_SLOTS_AT_ONCE = 4096


@dataclass(frozen=True)
class PagedRows:
    """Where the sequences of one decode step are in every layer's cache."""

    table: Tensor  # [rows, pages], each row's pages
    lengths: Tensor  # [rows], with the new token
    page_size: int

    @cached_property
    def slots(self) -> Tensor:
        """[rows, longest length]. A row is padded with its last: an unwritten one's NaN would get past any mask."""
        at = torch.arange(int(self.lengths.max()), device=self.lengths.device).minimum(self.lengths[:, None] - 1)
        return self.table.gather(1, at // self.page_size) * self.page_size + at % self.page_size


PagedAttention = Callable[[AttentionCall, LayerCache, PagedRows], Tensor]


def paged_attention(call: AttentionCall, cache: LayerCache, rows: PagedRows) -> Tensor:
    """Stores each row's new token, then attends to the row's tokens. Returns [rows, heads, value dim]."""
    slots = rows.slots
    cache.store(slots[:, -1], call.key, call.value)
    visible = visible_keys(rows.lengths[:, None] - 1, slots.shape[1], call.rule.window)
    outputs, rows_at_once = [], max(_SLOTS_AT_ONCE // slots.shape[1], 1)
    for query, part, seen in zip(*(t.split(rows_at_once) for t in (call.query[:, None], slots, visible)), strict=True):
        key, value = (_gather(tensor, part) for tensor in (cache.keys, cache.values))
        outputs.append(masked_attention(query.float(), key, value, seen, call.rule))
    return torch.cat(outputs)[:, 0].to(call.query.dtype)


def _gather(tensor: Tensor, slots: Tensor) -> Tensor:
    """`tensor` [slots, kv heads, dim] at `slots` [rows, keys]: [rows, keys, kv heads, dim], in float32.

    In memory each head's keys are together, as the products want them.
    """
    heads = tensor.shape[1]
    places = slots[:, None] * heads + torch.arange(heads, device=slots.device)[:, None]
    return F.embedding(places, tensor.flatten(0, 1)).float().transpose(1, 2)
