"""Decides what each step runs: which sequences are admitted or preempted, and which tokens are prefilled or drafted."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

import numpy as np

from rlcore.batching.batch import common_length
from rlcore.types import Completion
from workers.rollout.native.limits import Limits
from workers.rollout.native.scheduling.drafts import Drafter
from workers.rollout.native.scheduling.pages import PagePool
from workers.rollout.native.scheduling.reservations import Reservations, common_lifetime
from workers.rollout.native.scheduling.running import RunningBatch
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.snapshots import prefill_from_snapshot
from workers.rollout.native.scheduling.states import StatePool
from workers.rollout.native.scheduling.step import Admission, SampledTokens, Step

# Sequences start in batches of at least one for this many that run. So at most that share of the rows or of the cache
# lies idle while a batch builds up.
_RUNNING_PER_NEWCOMER = 16
_LONGEST_WAIT = 8  # steps, for more requests to fill a batch that there is room for
_STAGGERED_BATCHES = 8  # share the cache, if the responses are all about as long


@dataclass
class _Held:
    """The cached pages and the snapshots that a step starts from, which must not be evicted before it has run."""

    pages: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)


class Scheduler:
    """Admits sequences in batches, with room reserved for their likely lengths. Every choice follows from counts.

    Requests start in their order of arrival, and among those that arrive together the longest expected answers go
    first. If the cache fills up all the same, the youngest sequence gives its pages back.

    A sequence prefills only the tokens that follow its longest cached prefix. It shares that prefix's full pages, and
    copies the rest. Its own tokens enter the prefix cache as soon as their prefill is scheduled, so others in the
    same step reuse them, and its generated tokens when it stops running.

    A hybrid model's sequence also has a slot for its recurrent state, and can reuse a prefix only up to a snapshot of
    that state. Snapshots are taken where prompts part, and where a sequence stops.

    A step may be scheduled before the one before it is recorded. A sequence that turns out to have stopped has then
    been given one pass too many, whose token is discarded.
    """

    def __init__(self, limits: Limits, caches_prefixes: bool = True, drafter: Drafter | None = None) -> None:
        self.limits = limits
        self._caches_prefixes = caches_prefixes
        self._drafter = drafter
        self._pool = PagePool(0, 1)
        self._states: StatePool | None = None  # only for a hybrid model
        self._arrived: list[Sequence] = []  # since the last step
        self._waiting: deque[Sequence] = deque()
        self._batch = RunningBatch(limits.sequences)
        self._reservations = Reservations(len(self._batch.lengths))
        self._rows: dict[int, int] = {}  # of the running requests, by id
        self._cacheable: set[int] = set()  # the running requests whose keys may enter the prefix cache
        self._steps_waited = 0
        self._steps_to_next_batch = 0  # while batches are staggered
        self.preemptions = 0
        self.recorded_tokens = 0
        self.accepted_draft_tokens = 0
        self.has_drafter = drafter is not None

    @property
    def running(self) -> int:
        return len(self._batch)

    @property
    def would_draft(self) -> bool:
        """Whether the next step will look for drafts, provided that every step so far has been recorded."""
        return self._draft_length(self._batch.unfinished_rows()) > 0

    def add(self, sequence: Sequence) -> None:
        self._arrived.append(sequence)
        if self._drafter:
            self._drafter.add(sequence)

    def remove(self, request_id: int) -> Sequence | None:
        self._queue_arrivals()
        sequence: Sequence | None
        if request_id in self._rows:
            sequence = self._release(self._rows[request_id])
        elif sequence := next((s for s in self._waiting if s.request.id == request_id), None):
            self._waiting.remove(sequence)
        if sequence and self._drafter:
            self._drafter.remove(sequence)
        return sequence

    def clear(self) -> None:
        """Forgets every sequence, and every prefix too, since a step that failed may not have written its own."""
        self.drop_prefixes()
        self._queue_arrivals()
        for request_id in [*self._rows, *(sequence.request.id for sequence in self._waiting)]:
            self.remove(request_id)

    def replace_pool(self, pool: PagePool, states: StatePool | None = None) -> None:
        """Switches to a new, empty cache, so every running sequence goes back to the queue."""
        self.drop_prefixes()
        while self._rows:
            self._preempt_youngest()
        self._pool = pool
        self._states = states

    def drop_prefixes(self) -> None:
        """No key that exists now is given to another sequence, nor any that a running sequence computes from them."""
        self._pool.forget_all()
        if self._states:
            self._states.forget_all()
        self._cacheable.clear()

    def schedule(self) -> Step | None:
        """Returns None if there is nothing to run. At most one earlier step may still be unrecorded."""
        self._queue_arrivals()
        self._grow()
        admission = self._admit_batch()
        rows = self._batch.unfinished_rows()
        if not len(rows):
            return None
        drafts = self._draft(rows)
        decode = self._batch.plan_pass(rows, drafts)
        states_needed = self._states.high_water_mark if self._states else 0
        return Step(admission, decode, self._pool.high_water_mark, states_needed, is_drafting=drafts is not None)

    def record(self, step: Step, sampled: SampledTokens, weight_version: int) -> list[Completion]:
        """Gives the sequences the tokens of the oldest unrecorded step. Returns those that have finished."""
        batch = self._batch
        length_before = batch.lengths.sum()
        finished = batch.record(step.decode, sampled, weight_version)
        tokens = int(batch.lengths.sum() - length_before)
        self.recorded_tokens += tokens
        if self._drafter and step.is_drafting:
            self.accepted_draft_tokens += max(tokens - step.decode.sequences, 0)  # An aborted sequence gets no token.
            self._drafter.count_drafting_pass(step.decode.sequences, tokens)
        elif self._drafter:
            self._drafter.count_plain_pass()

        completions = []
        for row, reason in finished.items():
            sequence = batch.sequences[row]
            self.remove(sequence.request.id)
            completions.append(sequence.completion(reason))
        return completions

    def _queue_arrivals(self) -> None:
        """The longest answers start first, so that they do not run on alone when the others have ended."""
        if self._arrived:
            self._waiting += sorted(self._arrived, key=lambda s: -fmean(s.sampling.expected_lengths or [0]))
            self._arrived = []

    def _grow(self) -> None:
        """Gives each running sequence, oldest first, a cache slot for the token that it feeds in next."""
        batch = self._batch
        rows = batch.unfinished_rows()
        rows = rows[batch.lengths[rows] + batch.unread[rows] > batch.page_counts[rows] * self._pool.page_size]
        for row in rows[batch.admissions[rows].argsort()].tolist():
            while not self._pool.free and row in batch.sequences:
                self._preempt_youngest()
            if row in batch.sequences:
                batch.add_pages(row, self._pool.take(1))

    def _preempt_youngest(self) -> None:
        self._waiting.appendleft(self._release(next(reversed(self._batch.sequences))))
        self.preemptions += 1

    def _release(self, row: int) -> Sequence:
        """Takes back the row and pages of a sequence that stops running, and leaves its tokens in the prefix cache.

        An unrecorded step may still write to those pages, but only after these tokens, and before any later step runs.
        """
        pool = self._pool
        unread = int(self._batch.unread[row])
        sequence = self._batch.remove(row)
        del self._rows[sequence.request.id]
        cached_pages = []
        if sequence.request.id in self._cacheable:
            self._cacheable.remove(sequence.request.id)
            content_ids = sequence.content_ids[:-1]
            if self._states:
                # A state cannot go back, and an unrecorded step has fed in the last token too.
                content_ids = sequence.content_ids[: sequence.length - 1 + unread]
                self._states.remember(content_ids, sequence.state)
            cached_pages = pool.remember(content_ids, sequence.pages)
        if self._states:
            self._states.release([sequence.state])
        if cached_pages != sequence.pages[: len(cached_pages)]:
            # Another sequence left some of the same tokens. Its pages now count as recently used.
            pool.share(cached_pages)
            pool.release(sequence.pages)
            pool.release(cached_pages)
        else:
            pool.release(sequence.pages)
        sequence.pages = []
        return sequence

    def _admit_batch(self) -> Admission:
        """Starts as many waiting sequences as there is room for, if they are enough to be worth a prefill.

        Where the cache cannot finish them all and their lengths are alike, it starts a part of them at regular
        intervals. The short sequences then use the pages that the long ones have reserved.
        """
        pool = self._pool
        admission = Admission(pool.page_size)
        self._steps_to_next_batch = max(self._steps_to_next_batch - 1, 0) if self.running else 0
        candidates = [] if self._steps_to_next_batch else self._candidates()
        if not candidates or not self._has_pages_for_a_batch(candidates):
            return admission

        # While the cache is full, most steps end here, with no forecast for all the candidates.
        in_use_before = pool.in_use
        held = _Held()
        if not self._admit(admission, held, self._reserved_pages(candidates[:1])[1] if self.running else 0):
            return admission

        self._steps_waited = 0
        reservations = self._reserved_pages(candidates[1:]).tolist()
        lifetime = common_lifetime(candidates) if reservations[-1] > pool.free else 0
        for count, reserved in enumerate([*reservations[1:], None], 1):
            # What the batch takes, on average over its lifetime.
            share_of_cache = (pool.in_use - in_use_before + count * lifetime / 2 / pool.page_size) / pool.size
            is_whole = lifetime and share_of_cache >= 1 / _STAGGERED_BATCHES
            if is_whole or reserved is None or not self._admit(admission, held, reserved):
                break
        pool.release(held.pages)
        if self._states:
            self._states.release(held.states)
        self._steps_to_next_batch = int(lifetime * share_of_cache)
        return admission

    def _candidates(self) -> list[Sequence]:
        """The first waiting sequences that there are rows for, or none while they should wait for more."""
        self._steps_waited = self._steps_waited + 1 if self._waiting else 0
        rows = min(self.limits.sequences, self._states.most_running) if self._states else self.limits.sequences
        free_rows = rows - self.running
        least = self.running // _RUNNING_PER_NEWCOMER
        if self._steps_waited > _LONGEST_WAIT:
            least = min(least, len(self._waiting))
        count = min(free_rows, len(self._waiting))
        return list(islice(self._waiting, count)) if count >= max(least, 1) else []

    def _has_pages_for_a_batch(self, candidates: list[Sequence]) -> bool:
        if self.running < 2 * _RUNNING_PER_NEWCOMER:  # One sequence is then a batch.
            return True
        pool = self._pool
        spare = pool.free - self._reserved_pages([])[0]
        if spare >= pool.in_use // _RUNNING_PER_NEWCOMER:
            return True
        return len(candidates) <= spare and sum(pool.pages_for(s.length) for s in candidates) <= spare

    def _reserved_pages(self, newcomers: list[Sequence]) -> np.ndarray:
        batch = self._batch
        rows = np.flatnonzero(batch.admissions)
        return self._reservations.pages(rows, batch.lengths[rows] + batch.unread[rows], newcomers, self._pool.page_size)

    def _admit(self, admission: Admission, held: _Held, reserved: int) -> bool:
        """Starts the first waiting sequence. Returns False if that would leave fewer than `reserved` pages free."""
        pool = self._pool
        sequence = self._waiting[0]
        content_ids = sequence.content_ids[:-1]
        prefix = pool.find(content_ids)
        seen_before = prefix.length
        if self._states:
            if not self._states.free:
                return False
            prefix = pool.find(content_ids[: self._states.find(content_ids[:seen_before])[0]])
        new_pages = pool.pages_for(sequence.length) - len(prefix.full_pages)
        pages_left = pool.free - new_pages - sum(map(pool.is_idle, prefix.full_pages))
        if pages_left < 0 or pages_left + len(held.pages) < reserved:
            return False

        shared = len(prefix.full_pages) * pool.page_size
        source = prefix.partial_page
        if source is not None and pool.is_idle(source) and not pages_left:
            source = None  # The sequence needs that page itself.
        cached = shared if source is None else prefix.length
        if self._states and cached < prefix.length:
            return False  # No snapshot is at the page's start. Room comes, as a sequence alone has a page to spare.

        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        sequence.pages = pool.share(prefix.full_pages)
        if source is not None and pool.is_idle(source):
            held.pages += pool.share([source])
        sequence.pages += pool.take(new_pages)
        if source is not None:
            admission.add_copy(source, sequence.pages[len(prefix.full_pages)], cached - shared)
        if self._states:
            next_ids = self._waiting[1].content_ids[:-1] if len(self._waiting) > 1 else content_ids[:0]
            shared_lengths = {seen_before, common_length(content_ids, next_ids)}
            held.states += prefill_from_snapshot(
                admission, self._states, sequence, cached, shared_lengths, self.limits.prefill_tokens
            )
        elif cached < len(content_ids):
            admission.add_prefill(sequence, cached, len(content_ids), self.limits.prefill_tokens)
        if self._caches_prefixes:
            self._cacheable.add(sequence.request.id)
            if cached < len(content_ids):
                pool.remember(content_ids, sequence.pages)
        row = self._batch.add(self._waiting.popleft())
        self._rows[sequence.request.id] = row
        self._reservations.start(row, sequence)
        return True

    def _draft_length(self, rows: np.ndarray) -> int:
        return self._drafter.draft_length(self._batch.lengths[rows], self.limits.sequences) if self._drafter else 0

    def _draft(self, rows: np.ndarray) -> list[np.ndarray] | None:
        """A draft for each of `rows` [rows], with cache slots for its tokens. None if this step does not draft."""
        batch = self._batch
        pool = self._pool
        length = self._draft_length(rows)
        if not self._drafter or not length or batch.unread[rows].any():
            return None
        sequences = [batch.flush(row) for row in rows.tolist()]
        drafts = []
        for row, sequence, draft in zip(rows.tolist(), sequences, self._drafter.draft(sequences, length), strict=True):
            missing_pages = min(pool.pages_for(sequence.length + len(draft)) - len(sequence.pages), pool.free)
            if missing_pages > 0:
                batch.add_pages(row, pool.take(missing_pages))
            drafts.append(draft[: len(sequence.pages) * pool.page_size - sequence.length])
        return drafts
