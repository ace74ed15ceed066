"""Lays out one prefill pass, and computes its attention."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.batching.packing import Segments
from workers.memory.transfers import upload
from workers.model.attention import AttentionCall
from workers.model.compiling import padded_token_count
from workers.model.packed_attention import PackedAttention
from workers.rollout.native.cache import LayerCache
from workers.rollout.native.scheduling.step import Prefill


class PrefillPass:
    """The packed row of one pass, and where its keys and values belong in the paged cache."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]

    def __init__(self, prefills: list[Prefill], keys_at_once: int, device: torch.device, pads: bool) -> None:
        """Attention copies at most `keys_at_once` keys out of the cache at a time, unless one sequence has more.

        With `pads`, the row is padded to one of a few sizes. The padding takes no part in attention.
        """
        token_ids = _concatenate([prefill.token_ids for prefill in prefills])
        positions = _concatenate([np.arange(prefill.start, len(prefill.slots)) for prefill in prefills])
        self._padding = padded_token_count(len(token_ids)) - len(token_ids) if pads else 0
        self.token_ids = upload(F.pad(token_ids, (0, self._padding)), device)
        self.positions = upload(F.pad(positions, (0, self._padding)), device)
        self._new_slots = upload(_concatenate([prefill.slots[prefill.start :] for prefill in prefills]), device)
        segments = Segments(
            query_lengths=[len(prefill.token_ids) for prefill in prefills],
            key_lengths=[len(prefill.slots) for prefill in prefills],
            keys=_concatenate([prefill.slots for prefill in prefills]),
            keys_at_once=keys_at_once,
        )
        self._attention = PackedAttention(segments, device)

    def attend(self, call: AttentionCall, cache: LayerCache) -> Tensor:
        """Stores one layer's new keys and values, and returns its attention: [tokens, heads, value dim].

        All keys are then read from the cache, so a sequence can attend to a prefix that another writes in this pass.
        """
        count = len(self._new_slots)
        cache.store(self._new_slots, call.key[:count], call.value[:count])
        output = self._attention(replace(call, query=call.query[:count], key=cache.keys, value=cache.values))
        return F.pad(output, (0, 0, 0, 0, 0, self._padding)) if self._padding else output


def _concatenate(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))
