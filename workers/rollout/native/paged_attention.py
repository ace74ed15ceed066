"""Decoding attention over the paged cache in plain torch: the CPU's path, and the kernel's reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.attention import AttentionCall, ScoreRule
from workers.model.plain_attention import attention_weights, visible_keys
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
    query = call.query.float().unflatten(1, (cache.shape.kv_heads, 1, -1))
    parts = (tensor.split(max(_SLOTS_AT_ONCE // slots.shape[1], 1)) for tensor in (query, slots, visible))
    return torch.cat([_attend(cache, call.rule, *part) for part in zip(*parts, strict=True)]).to(call.query.dtype)


def _attend(cache: LayerCache, rule: ScoreRule, query: Tensor, slots: Tensor, visible: Tensor) -> Tensor:
    """`slots` is [rows, keys], and the other shapes are `attention_weights`'s. Returns [rows, heads, value dim]."""
    heads = cache.shape.kv_heads
    places = slots[:, None] * heads + torch.arange(heads, device=slots.device)[:, None]  # [rows, kv heads, keys]
    weights = attention_weights(query, F.embedding(places, cache.keys.flatten(0, 1)).float(), visible, rule)
    # A weighted sum of the cache's rows where they lie, which takes a third of the time of a copy and a product.
    bags, values = places[:, :, None, None].expand_as(weights).flatten(0, 3), cache.values.flatten(0, 1)
    sums = F.embedding_bag(bags, values, mode="sum", per_sample_weights=weights.flatten(0, 3).to(values.dtype))
    return sums.unflatten(0, (len(slots), -1))
