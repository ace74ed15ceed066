"""The running sequences as arrays with a row for each, so that a step does no Python work for most of them."""

import heapq

import numpy as np

from rlcore.batching.kept_sets import KeptSets
from rlcore.types import MOST_KEPT_IDS, FinishReason
from workers.rollout.native.scheduling.drafts import LONGEST_DRAFT
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.step import DecodePass, SampledTokens

# Tokens that only pad a CUDA graph's batch belong to this row. No sequence gets it.
SCRATCH_ROW = 0

# A row collects this many tokens, or this many ids of kept sets, before they are moved to its `Sequence`.
_BUFFERED_TOKENS = 256
_BUFFERED_KEPT_IDS = 8 * MOST_KEPT_IDS
_NO_TOKEN = -1


class RunningBatch:
    """Knows each row's tokens up to the last pass that was recorded, and how many passes have been launched since.

    Removing a sequence discards what those passes sample for it. It gets the same tokens if it runs again, since a
    token's random number depends only on its position.
    """

    def __init__(self, capacity: int) -> None:
        rows = capacity + 1
        self.sequences: dict[int, Sequence] = {}  # by row, oldest first
        self.admissions = np.zeros(rows, np.int64)  # numbers the sequences as they start; 0 in a free row
        self.lengths = np.zeros(rows, np.int64)
        self.unread = np.zeros(rows, np.int64)  # the passes that have been planned and not recorded
        self.max_lengths = np.zeros(rows, np.int64)
        self.page_counts = np.zeros(rows, np.int64)
        self._started = 0
        self._free_rows = list(range(SCRATCH_ROW + 1, rows))  # a heap, so that rows do not depend on earlier rollouts
        self._new_rows: set[int] = set()
        self._first_new_page: dict[int, int] = {}  # by row

        self._truncates = np.zeros(rows, bool)
        self._penalises = np.zeros(rows, bool)
        self._records_kept_sets = np.zeros(rows, bool)
        self._has_stop_strings = np.zeros(rows, bool)
        self._stop_ids = np.full((rows, 1), _NO_TOKEN)

        # These columns count from the first token that the row's `Sequence` does not have yet.
        self._buffered = np.zeros(rows, np.int64)
        self._uniforms = np.empty((rows, _BUFFERED_TOKENS + LONGEST_DRAFT + 1))
        self._tokens = np.empty((rows, _BUFFERED_TOKENS), np.int64)
        self._logprobs = np.empty((rows, _BUFFERED_TOKENS), np.float32)
        self._versions = np.empty((rows, _BUFFERED_TOKENS), np.int64)
        self._kept_sizes = np.empty((rows, _BUFFERED_TOKENS), np.int16)
        self._kept_ids = np.empty((rows, _BUFFERED_KEPT_IDS), np.int32)
        self._buffered_kept_ids = np.zeros(rows, np.int64)

    def __len__(self) -> int:
        return len(self.sequences)

    def add(self, sequence: Sequence) -> int:
        """Gives a row to a sequence that has its pages, and returns the row."""
        row = heapq.heappop(self._free_rows)
        sampling = sequence.sampling
        self.sequences[row] = sequence
        self._started += 1
        self.admissions[row] = self._started
        self.lengths[row] = sequence.length
        self.unread[row] = 0
        self.max_lengths[row] = sequence.max_length
        self.page_counts[row] = len(sequence.pages)
        self._new_rows.add(row)
        self._first_new_page[row] = 0

        self._truncates[row] = sampling.truncates
        self._penalises[row] = sampling.repetition_penalty != 1
        self._records_kept_sets[row] = sampling.records_kept_sets
        self._has_stop_strings[row] = sequence.stop_matcher is not None
        missing_columns = len(sampling.stop_ids) - self._stop_ids.shape[1]
        if missing_columns > 0:
            self._stop_ids = np.pad(self._stop_ids, ((0, 0), (0, missing_columns)), constant_values=_NO_TOKEN)
        self._stop_ids[row] = _NO_TOKEN
        self._stop_ids[row, : len(sampling.stop_ids)] = list(sampling.stop_ids)
        self._draw_uniforms(row)
        return row

    def remove(self, row: int) -> Sequence:
        self._empty_buffers(row)
        self.admissions[row] = 0
        self._new_rows.discard(row)
        self._first_new_page.pop(row, None)
        heapq.heappush(self._free_rows, row)
        return self.sequences.pop(row)

    def flush(self, row: int) -> Sequence:
        """Brings the row's `Sequence` up to date with the recorded tokens, and returns it."""
        if self._buffered[row]:
            self._empty_buffers(row)
            self._draw_uniforms(row)
        return self.sequences[row]

    def add_pages(self, row: int, pages: list[int]) -> None:
        sequence = self.sequences[row]
        self._first_new_page.setdefault(row, len(sequence.pages))
        sequence.pages += pages
        self.page_counts[row] = len(sequence.pages)

    def unfinished_rows(self) -> np.ndarray:
        """The rows that may need a further pass, as far as is known before the unread tokens are."""
        return np.flatnonzero((self.admissions > 0) & (self.lengths + self.unread < self.max_lengths))

    def plan_pass(self, rows: np.ndarray, drafts: list[np.ndarray] | None) -> DecodePass:
        """Plans a pass over `rows` [rows], each of which is followed by its draft. The pass then counts as unread."""
        token_rows = rows
        offsets = np.zeros(len(rows), np.int64)
        draft_tokens = offsets
        if drafts is not None:
            counts = np.array([1 + len(draft) for draft in drafts])
            token_rows = rows.repeat(counts)
            offsets = _positions_within(counts)
            draft_tokens = np.zeros_like(offsets)
            draft_tokens[offsets > 0] = np.concatenate(drafts)
        ahead = self.unread[token_rows] + offsets
        decode = DecodePass(
            rows=token_rows,
            offsets=offsets,
            draft_tokens=draft_tokens,
            uniforms=self._uniforms[token_rows, self._buffered[token_rows] + ahead],
            admissions=self.admissions[token_rows],
            longest=int((self.lengths[token_rows] + ahead).max()),
            truncates=bool(self._truncates[rows].any()),
            penalises=bool(self._penalises[rows].any()),
            records_kept_sets=bool(self._records_kept_sets[rows].any()),
            new_rows={row: self.flush(row) for row in self._new_rows},
            new_pages=self._take_new_pages(),
        )
        self.unread[rows] += 1
        # The device cannot tell how much of a draft was right, so the next pass tells it where those rows are.
        self._new_rows = set(token_rows[offsets == 1].tolist())
        return decode

    def record(self, decode: DecodePass, sampled: SampledTokens, weight_version: int) -> dict[int, FinishReason]:
        """Appends a pass's tokens, and returns the rows that have finished.

        What follows a draft token counts only if that token is the one that was sampled before it.
        """
        finished: dict[int, FinishReason] = {}
        was_drafted = np.append((decode.offsets[1:] > 0) & (decode.draft_tokens[1:] == sampled.tokens[:-1]), False)
        chosen = np.flatnonzero((decode.offsets == 0) & (self.admissions[decode.rows] == decode.admissions))
        self.unread[decode.rows[chosen]] -= 1
        while len(chosen):
            rows = decode.rows[chosen]
            self._append(rows, chosen, sampled, weight_version)
            stopped = self._are_stopped(rows, sampled.tokens[chosen])
            ended = stopped | (self.lengths[rows] == self.max_lengths[rows])
            for index in np.flatnonzero(ended):
                finished[int(rows[index])] = "stop" if stopped[index] else "length"
            chosen = chosen[was_drafted[chosen] & ~ended] + 1
        return finished

    def _append(self, rows: np.ndarray, chosen: np.ndarray, sampled: SampledTokens, weight_version: int) -> None:
        """Gives each of `rows` [rows] one token: the one at its index in `chosen` [rows]."""
        columns = self._buffered[rows]
        self._tokens[rows, columns] = sampled.tokens[chosen]
        self._logprobs[rows, columns] = sampled.logprobs[chosen]
        self._versions[rows, columns] = weight_version
        self._buffered[rows] += 1
        self.lengths[rows] += 1
        is_full = columns + 1 == _BUFFERED_TOKENS
        if sampled.kept_sizes is not None and sampled.kept_ids is not None:
            sizes = sampled.kept_sizes[chosen]
            places = _positions_within(sizes)
            starts = self._buffered_kept_ids[rows]
            self._kept_sizes[rows, columns] = sizes
            self._kept_ids[rows.repeat(sizes), starts.repeat(sizes) + places] = sampled.kept_ids[
                chosen.repeat(sizes), places
            ]
            self._buffered_kept_ids[rows] += sizes
            is_full |= starts + sizes + MOST_KEPT_IDS > _BUFFERED_KEPT_IDS
        for row in rows[is_full].tolist():
            self.flush(row)

    def _are_stopped(self, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Whether each of `tokens` [rows] is a stop token of its row, or completes a stop string."""
        stopped = (self._stop_ids[rows] == tokens[:, None]).any(1)
        indices = np.flatnonzero(self._has_stop_strings[rows] & ~stopped)
        for index, row, token in zip(indices.tolist(), rows[indices].tolist(), tokens[indices].tolist(), strict=True):
            matcher = self.sequences[row].stop_matcher
            if matcher and matcher.read([token]):
                stopped[index] = True
        return stopped

    def _empty_buffers(self, row: int) -> None:
        count = self._buffered[row]
        kept_ids = self._kept_ids[row, : self._buffered_kept_ids[row]]
        self.sequences[row].extend(
            tokens=self._tokens[row, :count],
            logprobs=self._logprobs[row, :count],
            versions=self._versions[row, :count],
            kept_sets=KeptSets(self._kept_sizes[row, :count].copy(), kept_ids.copy()),
        )
        self._buffered[row] = 0
        self._buffered_kept_ids[row] = 0

    def _draw_uniforms(self, row: int) -> None:
        uniforms = self.sequences[row].uniforms(self._uniforms.shape[1])
        self._uniforms[row, : len(uniforms)] = uniforms

    def _take_new_pages(self) -> np.ndarray:
        entries = [
            (row, column, page)
            for row, first in self._first_new_page.items()
            for column, page in enumerate(self.sequences[row].pages[first:], first)
        ]
        self._first_new_page.clear()
        return np.ascontiguousarray(np.array(entries, np.int64).reshape(-1, 3).T)


def _positions_within(counts: np.ndarray) -> np.ndarray:
    """Counts from 0 up to each of `counts` [n] in turn: [sum of counts]."""
    starts = counts.cumsum() - counts
    return np.arange(counts.sum()) - starts.repeat(counts)
