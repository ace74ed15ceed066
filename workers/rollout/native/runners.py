"""Runs a scheduled step through the model."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.model.architecture import CacheShape
from workers.model.attention import AttentionCall, route_attention
from workers.model.head import run_body
from workers.rollout.native.attention.paged_attention import PagedAttention, PagedRows
from workers.rollout.native.cache import LayerCache
from workers.rollout.native.graphs import Decode, GraphedDecode
from workers.rollout.native.prefill import PrefillPass
from workers.rollout.native.scheduler import Prefill
from workers.rollout.native.sequence import Sequence


class Runner(Protocol):
    token_bytes: int  # the KV cache that one token takes
    allocated_pages: int  # how many pages the cache takes now, or was growing to when memory ran out
    notes: list[str]

    def allocate(self, pages: int) -> None:
        """Makes an empty cache. With 0 pages, frees it."""

    def drop_graphs(self) -> None:
        """Frees any CUDA graphs. They are captured again when they are next needed."""

    def reserve(self, pages: int) -> None:
        """Makes sure that the cache's first `pages` pages exist."""

    def prefill(self, prefills: list[Prefill], keys_at_once: int) -> None:
        """Runs one prefill pass, which writes to the cache, and reads about `keys_at_once` of its keys at a time."""

    def decode(self, sequences: list[Sequence], copies: np.ndarray) -> Tensor:
        """Feeds in each sequence's last token, and returns [sequences, hidden].

        First it copies tokens within the cache. `copies` [2, tokens] has the slots that they come from and go to.
        """


class PagedRunner:
    """Prefills in packed passes, and decodes all of a step's sequences in one pass."""

    def __init__(
        self,
        model: PreTrainedModel,
        shapes: tuple[CacheShape, ...],
        page_size: int,
        attention: PagedAttention,
        graph_pages_per_row: int | None = None,
    ) -> None:
        """With `graph_pages_per_row`, the most pages that a sequence can have, it decodes under CUDA graphs."""
        route_attention(model)
        self._model = model
        self._device = model.device
        self._page_size = page_size
        self._attention = attention
        self._caches = [LayerCache(shape, page_size, model.dtype, model.device) for shape in shapes]
        self.token_bytes = model.dtype.itemsize * sum(shape.width for shape in shapes)
        self.notes: list[str] = []
        self.allocated_pages = 0
        self._page_limit = 0
        self._grown_to = 1
        self._decode: Decode = self._decode_eagerly
        if graph_pages_per_row is not None:
            self._use_graphs(graph_pages_per_row)

    def allocate(self, pages: int) -> None:
        self._page_limit = pages
        # On a CPU the cache grows on demand. A full-size one would enlarge the heap by gigabytes, and the process
        # would come to occupy them all as later tensors reused that space.
        self.allocated_pages = min(self._grown_to, pages) if self._device.type == "cpu" else pages
        for cache in self._caches:
            cache.allocate(self.allocated_pages)

    def drop_graphs(self) -> None:
        if isinstance(self._decode, GraphedDecode):
            self._decode.drop()

    def reserve(self, pages: int) -> None:
        if pages > self.allocated_pages:
            self._grown_to = min(pages * 3 // 2, self._page_limit)
            self.allocated_pages = self._grown_to
            for cache in self._caches:
                cache.grow(self.allocated_pages)

    def prefill(self, prefills: list[Prefill], keys_at_once: int) -> None:
        row = PrefillPass(prefills, keys_at_once, self._device)
        caches = iter(self._caches)

        def attend(call: AttentionCall) -> Tensor:
            return row.attend(call, next(caches))

        run_body(self._model, row.token_ids, position_ids=row.positions[None], use_cache=False, attend=attend)

    def decode(self, sequences: list[Sequence], copies: np.ndarray) -> Tensor:
        if copies.size:
            sources, targets = torch.from_numpy(copies).to(self._device).unbind()
            for cache in self._caches:
                cache.copy_slots(sources, targets)
        table = np.zeros((len(sequences), max(len(s.pages) for s in sequences)), np.int64)
        for row, sequence in zip(table, sequences, strict=True):
            row[: len(sequence.pages)] = sequence.pages
        token_ids = torch.tensor([sequence.last_token for sequence in sequences])
        lengths = torch.tensor([sequence.length for sequence in sequences])
        return self._decode(token_ids, lengths, torch.from_numpy(table))

    def _use_graphs(self, pages_per_row: int) -> None:
        graphed = GraphedDecode(self._decode_eagerly, pages_per_row, self._device)
        self.allocate(1)
        if graphed.can_capture():
            self._decode = graphed
        else:
            self.notes.append("The model waits for the GPU inside a step, so it decodes without CUDA graphs.")
        self.allocate(0)

    def _decode_eagerly(self, token_ids: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
        token_ids, lengths, table = (tensor.to(self._device) for tensor in (token_ids, lengths, table))
        caches = iter(self._caches)
        rows = PagedRows(table, lengths, self._page_size)

        def attend(call: AttentionCall) -> Tensor:
            return self._attention(call, next(caches), rows)

        return run_body(self._model, token_ids, position_ids=lengths[None] - 1, use_cache=False, attend=attend)[0]


class SequentialRunner:
    """For a model that cannot be paged: one pass for each sequence, with the model's own cache, and no prefix cache.

    Prefills are not chunked. Some of these models, such as Mamba, give wrong results without an error when they get
    several tokens on top of a cache, and LongRoPE picks its frequencies by the last position of a pass.
    """

    _CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

    def __init__(self, model: PreTrainedModel, token_bytes: int) -> None:
        """`token_bytes` is an estimate, which only bounds how many sequences run at once."""
        self._model = model
        self.token_bytes = token_bytes
        self.allocated_pages = 0
        self.notes: list[str] = []
        self._caches: dict[Sequence, tuple[int, dict[str, Any]]] = {}  # tokens held, and the model's argument

    def allocate(self, pages: int) -> None:
        self._caches = {}
        self.allocated_pages = 0

    def drop_graphs(self) -> None:
        pass

    def reserve(self, pages: int) -> None:
        self.allocated_pages = pages

    def prefill(self, prefills: list[Prefill], keys_at_once: int) -> None:
        """Does nothing, because `decode` feeds in all the tokens that a sequence's own cache lacks."""

    def decode(self, sequences: list[Sequence], copies: np.ndarray) -> Tensor:
        self._caches = {s: self._caches.get(s, (0, {})) for s in sequences}
        return torch.stack([self._advance(sequence) for sequence in sequences])

    def _advance(self, sequence: Sequence) -> Tensor:
        held, cache = self._caches[sequence]
        new_tokens = torch.from_numpy(sequence.tokens[held:]).to(self._model.device)
        hidden, outputs = run_body(self._model, new_tokens, use_cache=True, **cache)
        # A model that returns no cache reads the whole sequence again.
        name = next((name for name in self._CACHE_NAMES if name in outputs), None)
        if name:
            self._caches[sequence] = (sequence.length, {name: outputs[name]})
        return hidden[-1]
