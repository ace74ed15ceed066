"""What the scheduler asks the device to run, and what comes back."""

from dataclasses import dataclass, field

import numpy as np

from workers.rollout.native.scheduling.sequence import Sequence


@dataclass(frozen=True)
class Prefill:
    """Consecutive tokens of one sequence, to be written to the cache."""

    sequence: Sequence
    token_ids: np.ndarray  # [tokens]
    slots: np.ndarray  # [start + tokens], the cache slots of the sequence's earlier tokens and then of these
    states: tuple[int, int] | None = None  # for a hybrid model, the slots of the state before the tokens and after them

    @property
    def start(self) -> int:
        """The position of the first token. Those before it are cached, or this pass or an earlier one writes them."""
        return len(self.slots) - len(self.token_ids)


@dataclass
class Admission:
    """The work that starts a batch of sequences: prefill passes, and then copies within the cache."""

    page_size: int
    prefill_passes: list[list[Prefill]] = field(default_factory=list)
    prefill_tokens: int = 0  # in all passes
    # For each page that begins with copied tokens, the slots [tokens] that they come from. No copy writes to those.
    copies: dict[int, np.ndarray] = field(default_factory=dict)
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # from a snapshot to the slot of a sequence
    _tokens_in_last_pass: int = 0

    def add_prefill(
        self,
        sequence: Sequence,
        cached: int,
        length: int,
        pass_size: int,
        states: tuple[int, int] | None = None,
    ) -> None:
        """Prefills a sequence's tokens from `cached` up to `length`, in passes of at most `pass_size` tokens.

        They join the last pass if all of them fit in it. `states` is as in `Prefill`, for all of them together.
        """
        slots = self._slots(sequence.pages)
        for start in range(cached, length, pass_size):
            end = min(start + pass_size, length)
            if not self.prefill_passes or self._tokens_in_last_pass + end - start > pass_size:
                self.prefill_passes.append([])
                self._tokens_in_last_pass = 0
            self.prefill_passes[-1].append(Prefill(sequence, sequence.tokens[start:end], slots[:end], states))
            states = states and (states[1], states[1])
            self._tokens_in_last_pass += end - start
        self.prefill_tokens += length - cached

    def add_copy(self, source_page: int, target_page: int, tokens: int) -> None:
        self.copies[target_page] = self._slots([source_page])[:tokens]

    def copied_slots(self) -> np.ndarray:
        """The slot that each copied token comes from, and the one that it goes to: [2, tokens]."""
        if not self.copies:
            return np.empty((2, 0), np.int64)
        lengths = np.array([len(sources) for sources in self.copies.values()])
        slots = np.array(list(self.copies))[:, None] * self.page_size + np.arange(self.page_size)
        targets = slots[np.arange(self.page_size) < lengths[:, None]]
        return np.stack([np.concatenate(list(self.copies.values())), targets])

    def _slots(self, pages: list[int]) -> np.ndarray:
        """Where the tokens of `pages` are before the copies are made: [pages * page size]."""
        slots = np.array(pages)[:, None] * self.page_size + np.arange(self.page_size)
        for row, page in enumerate(pages):
            if page in self.copies:
                slots[row, : len(self.copies[page])] = self.copies[page]
        return slots.ravel()


@dataclass(frozen=True)
class DecodePass:
    """Feeds in tokens and samples the one after each. The first five arrays are [tokens].

    A running sequence has a row in the device's state, which knows its last token. In the pass that token has the
    offset 0, and is followed by any draft tokens, at offsets from 1.
    """

    rows: np.ndarray
    offsets: np.ndarray
    draft_tokens: np.ndarray  # 0 where the offset is 0
    uniforms: np.ndarray
    admissions: np.ndarray  # tells whether a row still has the same sequence when the tokens are read
    longest: int  # no token has more than this many keys
    truncates: bool  # some sequence has a top-k or a top-p
    penalises: bool
    records_kept_sets: bool
    # What has changed since the last pass: the rows whose sequence the device must be told of, with all its tokens,
    # and the row, the column and the page [3, pages] of each new entry in the page table.
    new_rows: dict[int, Sequence]
    new_pages: np.ndarray

    @property
    def sequences(self) -> int:
        return int((self.offsets == 0).sum())


@dataclass(frozen=True)
class Step:
    """The admission runs first, and then the decode pass."""

    admission: Admission
    decode: DecodePass
    pages_needed: int  # every page that the step uses has a lower number
    states_needed: int  # and so has every slot for a recurrent state
    is_drafting: bool  # it looked for drafts, so it must be recorded before the next step is scheduled


@dataclass(frozen=True)
class SampledTokens:
    """The result of a `DecodePass`, on the host."""

    tokens: np.ndarray  # [tokens]
    logprobs: np.ndarray  # [tokens]
    kept_sizes: np.ndarray | None = None  # [tokens], if the pass records kept sets
    kept_ids: np.ndarray | None = None  # [tokens, MOST_KEPT_IDS], valid up to a token's size
