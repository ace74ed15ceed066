"""Decides what each step runs: which sequences are admitted, share a prefill or are preempted."""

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
    pages: list[int]  # of the whole sequence
    start: int = 0  # the position of the first token. An earlier pass has cached all before it


@dataclass
class Step:
    """Run in this order: the prefill passes, the page copies, then one decode pass over all running sequences.

    Several prefills share a pass only if each is whole. A chunk of a longer prefill has a pass to itself.
    """

    prefill_passes: list[list[Prefill]] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to)
    decode: list[Sequence] = field(default_factory=list)
    pages_needed: int = 0  # every page that the step uses has a lower number


class Scheduler:
    """First come, first served; when the cache is full the youngest sequence gives its pages back.

    Neighbours in the queue that have the same tokens share one prefill. Each takes its full pages as they
    are and a copy of its partial page, and the last takes the original.

    A step prefills as many whole sequences as fit in one pass, or else one longer sequence in several passes.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._pool = PagePool(0, 1)
        self._waiting: deque[Sequence] = deque()
        self._running: dict[int, Sequence] = {}  # by request id, oldest first
        self._prefilled: list[int] | None = None  # pages that already hold the first waiting sequence's prefill
        self.preemptions = 0

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, request_id: int) -> Sequence | None:
        if sequence := self._running.pop(request_id, None):
            self._pool.release(sequence.pages)
        elif sequence := next((s for s in self._waiting if s.request.id == request_id), None):
            if sequence is self._waiting[0]:
                self.drop_shared_prefill()
            self._waiting.remove(sequence)
        return sequence

    def clear(self) -> None:
        """Forgets every sequence, running or waiting."""
        self.drop_shared_prefill()
        self._waiting.clear()
        for request_id in list(self._running):
            self.remove(request_id)

    def replace_pool(self, pool: PagePool) -> None:
        """Switches to a new, empty cache, so every running sequence goes back to the queue."""
        self.drop_shared_prefill()
        while self._running:
            self._preempt_youngest()
        self._pool = pool

    def drop_shared_prefill(self) -> None:
        self._pool.release(self._prefilled or ())
        self._prefilled = None

    def schedule(self) -> Step:
        step = Step()
        self._grow()
        while self._waiting and len(self._running) < self.limits.sequences and self._admit(step):
            pass
        step.decode = list(self._running.values())
        step.pages_needed = self._pool.high_water_mark
        return step

    def _grow(self) -> None:
        """Gives each running sequence a cache slot for the token that it feeds in next."""
        page_size = self._pool.page_size
        for sequence in [s for s in self._running.values() if s.length > len(s.pages) * page_size]:
            if not self._pool.free:
                self.drop_shared_prefill()
            while not self._pool.free and sequence.request.id in self._running:
                self._preempt_youngest()
            if sequence.request.id in self._running:
                sequence.pages += self._pool.take(1)

    def _preempt_youngest(self) -> None:
        _, sequence = self._running.popitem()
        self._pool.release(sequence.pages)
        sequence.pages = []
        self._waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit(self, step: Step) -> bool:
        """Starts the first waiting sequence. Returns False if the cache or the prefill pass has no room for it."""
        pool = self._pool
        sequence = self._waiting[0]
        cached = sequence.length - 1
        # A spare page for each running sequence keeps a newcomer from being pre-empted straight away.
        needed = len(self._running) + 1 + (pool.pages_for(cached) if self._prefilled is None else 0)
        if pool.free < needed:
            return False
        if self._prefilled is None:
            scheduled = sum(len(prefill.token_ids) for prefills in step.prefill_passes for prefill in prefills)
            if scheduled and scheduled + cached > self.limits.prefill_tokens:
                return False
            self._prefilled = pool.take(pool.pages_for(cached))
            self._add_prefill(step, sequence.tokens[:-1], self._prefilled)

        self._waiting.popleft()
        full = cached // pool.page_size
        if self._waiting and np.array_equal(self._waiting[0].tokens, sequence.tokens):
            sequence.pages = pool.share(self._prefilled[:full]) + pool.take(1)
            step.copies += [(partial, sequence.pages[-1]) for partial in self._prefilled[full:]]
        else:
            sequence.pages = self._prefilled + pool.take(full + 1 - len(self._prefilled))
            self._prefilled = None
        self._running[sequence.request.id] = sequence
        return True

    def _add_prefill(self, step: Step, token_ids: np.ndarray, pages: list[int]) -> None:
        """Cuts `token_ids` [tokens] into chunks. The first joins the step's pass, which `_admit` found room in."""
        size = self.limits.prefill_tokens
        for start in range(0, len(token_ids), size):
            if start or not step.prefill_passes:
                step.prefill_passes.append([])
            step.prefill_passes[-1].append(Prefill(token_ids[start : start + size], pages, start))
