"""Decoding attention over the paged cache in plain torch: the CPU's path, and the kernel's reference."""

from collections.abc import Callable

import torch
from torch import Tensor

from workers.model.attention import AttentionCall, ScoreRule
from workers.model.packed_attention import masked_attention
from workers.rollout.native.cache import LayerCache

PagedAttention = Callable[[AttentionCall, LayerCache, Tensor, Tensor], Tensor]

_SLOTS_AT_ONCE = 4096


def paged_attention(call: AttentionCall, cache: LayerCache, table: Tensor, lengths: Tensor) -> Tensor:
    """Stores each row's new token, then attends to the row's tokens.

    `table` [rows, pages] lists each row's pages, and `lengths` [rows] counts the new token.
    Returns [rows, heads, value dim].
    """
    last = lengths[:, None] - 1
    positions = torch.arange(int(lengths.max()), device=lengths.device)[None]
    visible = positions <= last
    if call.rule.window is not None:
        visible &= positions > last - call.rule.window
    # Past a row's end, read its last token again: an unwritten slot may hold a NaN, which no mask removes.
    positions = positions.minimum(last)
    slots = table.gather(1, positions // cache.page_size) * cache.page_size + positions % cache.page_size
    cache.store(slots[:, -1], call.key, call.value)

    outputs = []
    rows_at_once = max(_SLOTS_AT_ONCE // slots.shape[1], 1)
    for query, part, seen in zip(*(t.split(rows_at_once) for t in (call.query, slots, visible)), strict=True):
        key, value = (t.index_select(0, part.flatten()).unflatten(0, part.shape) for t in (cache.keys, cache.values))
        outputs.append(_attend(query, key, value, seen, call.rule))
    return torch.cat(outputs)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, rule: ScoreRule) -> Tensor:
    """`query` is [rows, heads, dim], `key` and `value` [rows, keys, kv heads, dim], and `visible` [rows, keys]."""
    if rule.sinks is not None:  # each head has its own
        return masked_attention(query[:, None], key, value, visible[:, None], rule)[:, 0]
    # The heads that share keys go as several queries of one head, which reads those keys once.
    grouped = query.unflatten(1, (key.shape[2], -1)).transpose(1, 2)
    return masked_attention(grouped, key, value, visible[:, None], rule).transpose(1, 2).flatten(1, 2)
