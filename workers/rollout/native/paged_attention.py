"""Decoding attention over the paged cache in plain torch: the CPU's path, and the kernel's reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.model.attention import AttentionCall
from workers.model.plain_attention import attention_weights, in_whole_vectors, visible_keys
from workers.rollout.native.cache import LayerCache

_SLOTS_AT_ONCE = 4096
_FEWEST_KEYS = 64  # MKL takes up to twice as long over fewer


@dataclass(frozen=True)
class _Reads:
    """What some rows read of a cache whose slots and heads are flattened."""

    keys: Tensor  # [rows, kv heads, keys]
    values: Tensor  # [rows * heads, keys]
    visible: Tensor  # [rows, 1, keys]


@dataclass(frozen=True)
class PagedRows:
    """Where the sequences of one decode step are in every layer's cache."""

    table: Tensor  # [rows, pages], each row's pages
    lengths: Tensor  # [rows], with the new token
    page_size: int
    _reads: dict[tuple[int, int, int | None], list[_Reads]] = field(default_factory=dict, init=False)

    @cached_property
    def slots(self) -> Tensor:
        """[rows, keys]. A row is padded with its last: an unwritten one's NaN would get past any mask."""
        keys = max(in_whole_vectors(int(self.lengths.max())), _FEWEST_KEYS)
        at = torch.arange(keys, device=self.lengths.device).minimum(self.lengths[:, None] - 1)
        return self.table.gather(1, at // self.page_size) * self.page_size + at % self.page_size

    def reads(self, heads: int, kv_heads: int, window: int | None) -> list[_Reads]:
        """A few rows at a time. Layers of one kind share them."""
        if (kind := (heads, kv_heads, window)) not in self._reads:
            places = self.slots[:, None] * kv_heads + torch.arange(kv_heads, device=self.slots.device)[:, None]
            visible = visible_keys(self.lengths[:, None] - 1, places.shape[2], window)
            size = max(_SLOTS_AT_ONCE // places.shape[2], 1)
            self._reads[kind] = [
                _Reads(keys, keys.flatten(0, 1).repeat_interleave(heads // kv_heads, 0), seen)
                for keys, seen in zip(places.split(size), visible.split(size), strict=True)
            ]
        return self._reads[kind]


PagedAttention = Callable[[AttentionCall, LayerCache, PagedRows], Tensor]


def paged_attention(call: AttentionCall, cache: LayerCache, rows: PagedRows) -> Tensor:
    """Stores each row's new token, then attends to the row's tokens. Returns [rows, heads, value dim]."""
    cache.store(rows.slots[:, -1], call.key, call.value)
    (count, heads, _), kv_heads = call.query.shape, cache.shape.kv_heads
    keys, values = cache.keys.flatten(0, 1), cache.values.flatten(0, 1)
    parts, sums = rows.reads(heads, kv_heads, call.rule.window), []
    queries = call.query.float().unflatten(1, (kv_heads, 1, -1)).split(len(parts[0].keys))
    for query, reads in zip(queries, parts, strict=True):
        weights = attention_weights(query, F.embedding(reads.keys, keys).float(), reads.visible, call.rule)
        # A weighted sum of the cache's rows where they lie, which takes a third of the time of a copy and a product.
        weights = weights.flatten(0, 3).to(values.dtype)
        sums.append(F.embedding_bag(reads.values, values, mode="sum", per_sample_weights=weights))
    return torch.cat(sums).unflatten(0, (count, heads)).to(call.query.dtype)
