"""Runs a scheduled step through the model."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.cluster import heartbeat
from workers.model.architecture import CacheShape
from workers.model.attention import AttentionCall, route_attention
from workers.model.head import run_body
from workers.rollout.native.cache import LayerCache
from workers.rollout.native.graphs import Decode, GraphedDecode
from workers.rollout.native.paged_attention import PagedAttention, PagedRows
from workers.rollout.native.prefill import PrefillPass
from workers.rollout.native.scheduler import Prefill, Step
from workers.rollout.native.sequence import Sequence


class Runner(Protocol):
    token_bytes: int  # of cache
    notes: list[str]

    def allocate(self, pages: int) -> None:
        """Makes an empty cache. With 0 pages, frees it."""

    def drop_graphs(self) -> None:
        """Frees any CUDA graphs. They are captured again when they are next needed."""

    def run(self, step: Step) -> Tensor:
        """The hidden states that predict each decoded sequence's next token: [sequences, hidden]."""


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
        self._model, self._device, self._page_size, self._attention = (
            model,
            model.device,
            page_size,
            attention,
        )
        # A CPU attends in float32, as its trainer does. Plain attention rounds its weights to the cache's type.
        dtype = torch.float32 if model.device.type == "cpu" else model.dtype
        self._caches = [LayerCache(shape, page_size, dtype, model.device) for shape in shapes]
        self.token_bytes = dtype.itemsize * sum(shape.width for shape in shapes)
        self.notes: list[str] = []
        self._pages, self._most_pages = 1, 0
        self._decode: Decode = self._decode_eagerly
        if graph_pages_per_row is not None:
            self._use_graphs(graph_pages_per_row)

    def allocate(self, pages: int) -> None:
        self._most_pages = pages
        # A CPU's cache grows with use. Its unused part would stretch the heap, and later tensors would stray there.
        if self._device.type != "cpu":
            self._pages = pages
        for cache in self._caches:
            cache.allocate(min(self._pages, pages))

    def drop_graphs(self) -> None:
        if isinstance(self._decode, GraphedDecode):
            self._decode.drop()

    def run(self, step: Step) -> Tensor:
        if step.reach > self._pages:
            self._pages = min(step.reach * 3 // 2, self._most_pages)
            for cache in self._caches:
                cache.grow(self._pages)
        for prefills in step.prefill_passes:
            self._prefill(prefills)
        if step.copies:
            sources, targets = torch.tensor(step.copies, device=self._device).unbind(1)
            for cache in self._caches:
                cache.copy_pages(sources, targets)
        table = np.zeros((len(step.decode), max(len(s.pages) for s in step.decode)), np.int64)
        for row, sequence in zip(table, step.decode, strict=True):
            row[: len(sequence.pages)] = sequence.pages
        token_ids = torch.tensor([sequence.last_token for sequence in step.decode])
        lengths = torch.tensor([sequence.length for sequence in step.decode])
        return self._decode(token_ids, lengths, torch.from_numpy(table))

    def _use_graphs(self, pages_per_row: int) -> None:
        graphed = GraphedDecode(self._decode_eagerly, pages_per_row, self._device)
        self.allocate(1)
        if graphed.can_capture():
            self._decode = graphed
        else:
            self.notes.append("The model waits for the GPU inside a step, so it decodes without CUDA graphs.")
        self.allocate(0)

    def _prefill(self, prefills: list[Prefill]) -> None:
        heartbeat.beat()  # A long prompt may take many passes.
        row = PrefillPass(prefills, self._page_size, self._device)
        caches = iter(self._caches)

        def attend(call: AttentionCall) -> Tensor:
            return row.attend(call, next(caches))

        run_body(self._model, row.token_ids, position_ids=row.positions[None], use_cache=False, attend=attend)

    def _decode_eagerly(self, token_ids: Tensor, lengths: Tensor, table: Tensor) -> Tensor:
        token_ids, lengths, table = (tensor.to(self._device) for tensor in (token_ids, lengths, table))
        caches, rows = iter(self._caches), PagedRows(table, lengths, self._page_size)

        def attend(call: AttentionCall) -> Tensor:
            return self._attention(call, next(caches), rows)

        return run_body(self._model, token_ids, position_ids=lengths[None] - 1, use_cache=False, attend=attend)[0]


class SequentialRunner:
    """For a model that cannot be paged: one pass for each sequence, with the model's own cache.

    Prefills are not chunked. Some of these models, such as Mamba, give wrong results without an error when they get
    several tokens on top of a cache, and LongRoPE picks its frequencies by the last position of a pass.
    """

    _CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

    def __init__(self, model: PreTrainedModel, token_bytes: int) -> None:
        """`token_bytes` is an estimate, which only bounds how many sequences run at once."""
        self._model, self.token_bytes = model, token_bytes
        self.notes: list[str] = []
        self._caches: dict[Sequence, tuple[int, dict[str, Any]]] = {}  # tokens held, and the model's argument

    def allocate(self, pages: int) -> None:
        self._caches = {}

    def drop_graphs(self) -> None:
        pass

    def run(self, step: Step) -> Tensor:
        self._caches = {s: self._caches.get(s, (0, {})) for s in step.decode}
        return torch.stack([self._advance(sequence) for sequence in step.decode])

    def _advance(self, sequence: Sequence) -> Tensor:
        held, cache = self._caches[sequence]
        new_tokens = torch.from_numpy(sequence.tokens[held:]).to(self._model.device)
        hidden, outputs = run_body(self._model, new_tokens, use_cache=True, **cache)
        # A model that returns no cache reads the whole sequence again.
        if name := next((name for name in self._CACHE_NAMES if name in outputs), None):
            self._caches[sequence] = (sequence.length, {name: outputs[name]})
        return hidden[-1]
