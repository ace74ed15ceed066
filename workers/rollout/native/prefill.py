"""Lays out one prefill pass, and computes its attention."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlcore.batching.packing import Segments, pack_prompts
from workers.model.attention import AttentionCall
from workers.model.packed_attention import PackedAttention
from workers.rollout.native.cache import LayerCache
from workers.rollout.native.scheduler import Prefill


class PrefillPass:
    """The packed row of one pass, and where its keys and values belong in the paged cache."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]

    def __init__(self, prefills: list[Prefill], page_size: int, device: torch.device) -> None:
        row, row_indices = pack_prompts([torch.from_numpy(prefill.token_ids) for prefill in prefills])
        slots = torch.cat([_slots(prefill, page_size) for prefill in prefills]).to(device)
        self._cached_tokens = sum(prefill.start for prefill in prefills)
        segments = row.segments
        if self._cached_tokens:
            (chunk,) = prefills
            segments = Segments(query_lengths=[len(chunk.token_ids)], key_lengths=[len(slots)])
        self.token_ids = row.token_ids.to(device)
        self.positions = (row.positions + self._cached_tokens).to(device)
        self._slots = slots
        # A shared prefix is in the row once, but is stored in every sequence's pages.
        self._row_indices = row_indices.to(device)
        self._attention = PackedAttention(segments, device)

    def attend(self, call: AttentionCall, cache: LayerCache) -> Tensor:
        """Stores one layer's new keys and values, and returns its attention: [tokens, heads, value dim]."""
        cache.store(self._slots[self._cached_tokens :], call.key[self._row_indices], call.value[self._row_indices])
        if self._cached_tokens:
            key, value = cache.gather(self._slots)
            call = replace(call, key=key, value=value)
        return self._attention(call)


def _slots(prefill: Prefill, page_size: int) -> Tensor:
    """The cache slot of each of the sequence's tokens, from its first to the end of this chunk: [tokens]."""
    positions = np.arange(prefill.start + len(prefill.token_ids))
    pages = np.array(prefill.pages)[positions // page_size]
    return torch.from_numpy(pages * page_size + positions % page_size)
