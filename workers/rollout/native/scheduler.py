"""Decides what each step runs: which sequences are admitted or preempted, and which of their tokens are prefilled."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from workers.rollout.native.limits import Limits
from workers.rollout.native.pages import PagePool
from workers.rollout.native.sequence import Sequence


@dataclass(frozen=True)
class Prefill:
    """Consecutive tokens of one sequence, to be written to the cache."""

    token_ids: np.ndarray  # [tokens]
    slots: np.ndarray  # [start + tokens], the cache slots of the sequence's earlier tokens and then of these

    @property
    def start(self) -> int:
        """The position of the first token. Those before it are cached, or this pass or an earlier one writes them."""
        return len(self.slots) - len(self.token_ids)


@dataclass
class Step:
    """Run in this order: the prefill passes, the copies, then one decode pass over all running sequences."""

    page_size: int
    prefill_passes: list[list[Prefill]] = field(default_factory=list)
    prefill_tokens: int = 0  # in all passes
    # For each page that begins with copied tokens, the slots [tokens] that they come from. No copy writes to those.
    copies: dict[int, np.ndarray] = field(default_factory=dict)
    decode: list[Sequence] = field(default_factory=list)
    pages_needed: int = 0  # every page that the step uses has a lower number

    def slots(self, pages: list[int]) -> np.ndarray:
        """Where the tokens of `pages` are before the copies are made: [pages * page size]."""
        slots = np.array(pages)[:, None] * self.page_size + np.arange(self.page_size)
        for row, page in enumerate(pages):
            if page in self.copies:
                slots[row, : len(self.copies[page])] = self.copies[page]
        return slots.ravel()

    def copied_slots(self) -> np.ndarray:
        """The slot that each copied token comes from, and the one that it goes to: [2, tokens]."""
        if not self.copies:
            return np.empty((2, 0), np.int64)
        lengths = np.array([len(sources) for sources in self.copies.values()])
        slots = np.array(list(self.copies))[:, None] * self.page_size + np.arange(self.page_size)
        targets = slots[np.arange(self.page_size) < lengths[:, None]]
        return np.stack([np.concatenate(list(self.copies.values())), targets])


class Scheduler:
    """First come, first served; when the cache is full the youngest sequence gives its pages back.

    A sequence prefills only the tokens that follow its longest cached prefix. It shares that prefix's full pages, and
    copies the rest. Its own tokens enter the prefix cache as soon as their prefill is scheduled, so others in the
    same step reuse them, and its generated tokens when it stops running.

    A step prefills as many sequences as fit in one pass, or else one longer sequence in several passes.
    """

    def __init__(self, limits: Limits, caches_prefixes: bool = True) -> None:
        self.limits = limits
        self._caches_prefixes = caches_prefixes
        self._pool = PagePool(0, 1)
        self._waiting: deque[Sequence] = deque()
        self._running: dict[int, Sequence] = {}  # by request id, oldest first
        self._cacheable: set[int] = set()  # the running requests whose keys may enter the prefix cache
        self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, request_id: int) -> Sequence | None:
        if sequence := self._running.pop(request_id, None):
            self._release(sequence)
        elif sequence := next((s for s in self._waiting if s.request.id == request_id), None):
            self._waiting.remove(sequence)
        return sequence

    def clear(self) -> None:
        """Forgets every sequence, and every prefix too, since a step that failed may not have written its own."""
        self.drop_prefixes()
        self._waiting.clear()
        for request_id in list(self._running):
            self.remove(request_id)

    def replace_pool(self, pool: PagePool) -> None:
        """Switches to a new, empty cache, so every running sequence goes back to the queue."""
        self.drop_prefixes()
        while self._running:
            self._preempt_youngest()
        self._pool = pool

    def drop_prefixes(self) -> None:
        """No key that exists now is given to another sequence, nor any that a running sequence computes from them."""
        self._pool.forget_all()
        self._cacheable.clear()

    def schedule(self) -> Step:
        step = Step(self._pool.page_size)
        self._grow()
        held: list[int] = []
        while self._waiting and len(self._running) < self.limits.sequences and self._admit(step, held):
            pass
        self._pool.release(held)
        step.decode = list(self._running.values())
        step.pages_needed = self._pool.high_water_mark
        return step

    def _grow(self) -> None:
        """Gives each running sequence a cache slot for the token that it feeds in next."""
        page_size = self._pool.page_size
        for sequence in [s for s in self._running.values() if s.length > len(s.pages) * page_size]:
            while not self._pool.free and sequence.request.id in self._running:
                self._preempt_youngest()
            if sequence.request.id in self._running:
                sequence.pages += self._pool.take(1)

    def _preempt_youngest(self) -> None:
        _, sequence = self._running.popitem()
        self._release(sequence)
        self._waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        """Takes back the pages of a sequence that stops running, and leaves its tokens in the prefix cache."""
        pool = self._pool
        cached_pages = []
        if sequence.request.id in self._cacheable:
            self._cacheable.remove(sequence.request.id)
            cached_pages = pool.remember(sequence.tokens[:-1], sequence.pages)
        if cached_pages != sequence.pages[: len(cached_pages)]:
            # Another sequence left some of the same tokens. Its pages now count as recently used.
            pool.share(cached_pages)
            pool.release(sequence.pages)
            pool.release(cached_pages)
        else:
            pool.release(sequence.pages)
        sequence.pages = []

    def _admit(self, step: Step, held: list[int]) -> bool:
        """Starts the first waiting sequence. Returns False if the cache or the prefill pass has no room for it.

        `held` collects the idle pages that the step copies from, which must not be evicted before it has run.
        """
        pool = self._pool
        sequence = self._waiting[0]
        token_ids = sequence.tokens[:-1]
        prefix = pool.find(token_ids)
        new_pages = pool.pages_for(sequence.length) - len(prefix.full_pages)
        pages_left = pool.free - new_pages - sum(map(pool.is_idle, prefix.full_pages))
        # A spare page for each running sequence keeps a newcomer from being pre-empted straight away.
        if pages_left + len(held) < len(self._running):
            return False

        shared = len(prefix.full_pages) * pool.page_size
        source = prefix.partial_page
        if source is not None and pool.is_idle(source) and not pages_left:
            source = None  # The sequence needs that page itself.
        cached = shared if source is None else prefix.length
        missing = len(token_ids) - cached
        if missing and step.prefill_tokens and step.prefill_tokens + missing > self.limits.prefill_tokens:
            return False

        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        sequence.pages = pool.share(prefix.full_pages)
        if source is not None and pool.is_idle(source):
            held += pool.share([source])
        sequence.pages += pool.take(new_pages)
        if source is not None:
            step.copies[sequence.pages[len(prefix.full_pages)]] = step.slots([source])[: cached - shared]
        if missing:
            self._add_prefill(step, token_ids, cached, step.slots(sequence.pages))
        if self._caches_prefixes:
            self._cacheable.add(sequence.request.id)
            if missing:
                pool.remember(token_ids, sequence.pages)
        self._running[sequence.request.id] = self._waiting.popleft()
        return True

    def _add_prefill(self, step: Step, token_ids: np.ndarray, cached: int, slots: np.ndarray) -> None:
        """Cuts all but the first `cached` of `token_ids` [tokens] into chunks. `slots` is [at least tokens].

        The first chunk joins the step's pass, which `_admit` found room in.
        """
        size = self.limits.prefill_tokens
        for start in range(cached, len(token_ids), size):
            if start > cached or not step.prefill_passes:
                step.prefill_passes.append([])
            end = min(start + size, len(token_ids))
            step.prefill_passes[-1].append(Prefill(token_ids[start:end], slots[:end]))
        step.prefill_tokens += len(token_ids) - cached
