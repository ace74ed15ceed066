"""Runs a scheduled step through the model."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.memory.transfers import upload
from workers.model.architecture import CacheShape
from workers.model.attention import AttentionCall, route_attention
from workers.model.head import run_body
from workers.rollout.native.attention.paged_attention import PagedAttention, PagedRows
from workers.rollout.native.cache import CopySlots, LayerCache, copy_slots
from workers.rollout.native.decoding.state import DecodeInputs
from workers.rollout.native.images import EngineImages
from workers.rollout.native.prefill import PrefillPass
from workers.rollout.native.recurrent import RecurrentStates
from workers.rollout.native.scheduling.step import Prefill, Step


class Runner(Protocol):
    token_bytes: int  # the KV cache that one token takes
    allocated_pages: int  # how many pages the cache takes now, or was growing to when memory ran out
    verifies_drafts: bool  # a pass may have several tokens of a sequence, and the next may go back to any of them
    states: RecurrentStates | None  # of a hybrid model, beside the pages
    images: EngineImages | None  # in a run that has any

    def allocate(self, pages: int) -> None:
        """Makes an empty cache. With 0 pages, frees it."""

    def reserve(self, pages: int) -> None:
        """Makes sure that the cache's first `pages` pages exist."""

    def prefill(self, prefills: list[Prefill], keys_at_once: int) -> None:
        """Runs one prefill pass, which writes to the cache, and reads about `keys_at_once` of its keys at a time."""

    def prepare(self, step: Step) -> None:
        """Does what lies between the step's prefills and its decode pass."""

    def decode(self, inputs: DecodeInputs) -> Tensor:
        """Feeds in a pass's tokens, and returns [tokens, hidden]."""


class PagedRunner:
    """Prefills in packed passes, and decodes all of a step's sequences in one pass, which a CUDA graph can hold."""

    def __init__(
        self,
        model: PreTrainedModel,
        shapes: tuple[CacheShape, ...],
        page_size: int,
        attention: PagedAttention,
        copy_slots: CopySlots = copy_slots,
        pads_prefills: bool = False,
        states: RecurrentStates | None = None,
        images: EngineImages | None = None,
    ) -> None:
        route_attention(model)
        self._model = model
        self._device = model.device
        self._page_size = page_size
        self._attention = attention
        self._copy_slots = copy_slots
        self._pads_prefills = pads_prefills
        self.states = states
        self.images = images
        self.verifies_drafts = states is None  # A recurrent state cannot go back.
        self._caches = [LayerCache(shape, page_size, model.dtype, model.device) for shape in shapes]
        self.token_bytes = model.dtype.itemsize * sum(shape.width for shape in shapes)
        self.allocated_pages = 0
        self._page_limit = 0
        self._grown_to = 1

    def allocate(self, pages: int) -> None:
        self._page_limit = pages
        # On a CPU the cache grows on demand. A full-size one would enlarge the heap by gigabytes, and the process
        # would come to occupy them all as later tensors reused that space.
        self.allocated_pages = min(self._grown_to, pages) if self._device.type == "cpu" else pages
        for cache in self._caches:
            cache.allocate(self.allocated_pages)

    def reserve(self, pages: int) -> None:
        if pages > self.allocated_pages:
            self._grown_to = min(pages * 3 // 2, self._page_limit)
            self.allocated_pages = self._grown_to
            for cache in self._caches:
                cache.grow(self.allocated_pages)

    def prefill(self, prefills: list[Prefill], keys_at_once: int) -> None:
        row = PrefillPass(prefills, keys_at_once, self._device, self._pads_prefills)
        caches = iter(self._caches)

        def attend(call: AttentionCall) -> Tensor:
            return row.attend(call, next(caches))

        recur = self.states.for_prefill(prefills, keys_at_once) if self.states else None
        arguments = {"position_ids": row.positions[None]}
        if self.images:
            arguments |= self.images.prefill_arguments(prefills, len(row.token_ids))
        run_body(self._model, row.token_ids, attend, recur, use_cache=False, **arguments)

    def prepare(self, step: Step) -> None:
        if step.admission.copies:
            sources, targets = upload(step.admission.copied_slots(), self._device).unbind()
            self._copy_slots(self._caches, sources, targets)
        if self.states:
            self.states.prepare(step)
        if self.images:
            self.images.prepare(step)

    def decode(self, inputs: DecodeInputs) -> Tensor:
        """Each layer stores all the new keys before it attends, so a draft token sees those before it."""
        caches = iter(self._caches)
        rows = PagedRows(inputs.table, inputs.lengths, self._page_size)

        def attend(call: AttentionCall) -> Tensor:
            return self._attention(call, next(caches), rows)

        positions = inputs.lengths[None] - 1
        if self.images:
            positions = positions + self.images.position_offsets(inputs.rows)
        recur = self.states.for_decode(inputs.rows) if self.states else None
        return run_body(self._model, inputs.token_ids, attend, recur, position_ids=positions, use_cache=False)[0]


@dataclass
class _OwnCache:
    """How far a model has read one sequence."""

    unread: Tensor  # [tokens], those before the sequence's last token that the cache lacks
    argument: dict[str, Any] = field(default_factory=dict)  # the cache, by the name under which the model takes it


class SequentialRunner:
    """For a model that cannot be paged: one pass for each sequence, with the model's own cache, and no prefix cache.

    Prefills are not chunked. Some of these models, such as Mamba, give wrong results without an error when they get
    several tokens on top of a cache, and LongRoPE picks its frequencies by the last position of a pass.
    """

    verifies_drafts = False
    states: RecurrentStates | None = None
    images: EngineImages | None = None
    _CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

    def __init__(self, model: PreTrainedModel, token_bytes: int) -> None:
        """`token_bytes` is an estimate, which only bounds how many sequences run at once."""
        self._model = model
        self.token_bytes = token_bytes
        self.allocated_pages = 0
        self._caches: dict[int, _OwnCache] = {}  # by row, in the order of the coming pass

    def allocate(self, pages: int) -> None:
        self._caches = {}
        self.allocated_pages = 0

    def reserve(self, pages: int) -> None:
        self.allocated_pages = pages

    def prefill(self, prefills: list[Prefill], keys_at_once: int) -> None:
        """Does nothing, because `decode` feeds in all the tokens that a sequence's own cache lacks."""

    def prepare(self, step: Step) -> None:
        for row, sequence in step.decode.new_rows.items():
            self._caches[row] = _OwnCache(upload(sequence.tokens[:-1], self._model.device))
        self._caches = {row: self._caches[row] for row in step.decode.rows.tolist()}

    def decode(self, inputs: DecodeInputs) -> Tensor:
        tokens = inputs.token_ids.split(1)
        return torch.stack([self._advance(*each) for each in zip(self._caches.values(), tokens, strict=True)])

    def _advance(self, cache: _OwnCache, last_token: Tensor) -> Tensor:
        """Feeds in the unread tokens and `last_token` [1], and returns the latter's hidden state [hidden]."""
        cache.unread = torch.cat([cache.unread, last_token])
        hidden, outputs = run_body(self._model, cache.unread, use_cache=True, **cache.argument)
        # A model that returns no cache reads the whole sequence again.
        name = next((name for name in self._CACHE_NAMES if name in outputs), None)
        if name:
            cache.unread = cache.unread[:0]
            cache.argument = {name: outputs[name]}
        return hidden[-1]
