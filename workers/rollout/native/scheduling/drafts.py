"""Guesses a sequence's next tokens from where its last few occur elsewhere, so that one pass can sample several.

A guess changes no sample. Each position is sampled from the model with its own random number, and a draft is followed
only for as long as it equals what was sampled.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from workers.rollout.native.scheduling.sequence import Sequence

LONGEST_DRAFT = 7
_LONGEST_MATCH = 8  # of a sequence's last tokens, which are looked up
_MOST_MATCHES = 32  # that vote on a draft
_ANSWERS_KEPT = 16  # of a group's finished ones
_SEPARATOR = np.array([-1])

# Up to this many tokens, a GPU's pass takes about as long as reading the weights. More sequences get no drafts.
_TOKENS_IN_A_PASS = 64
_MOST_SEQUENCES = 16

# A pass with drafts is larger, and the host cannot run ahead of it. In automatic mode, drafting pauses after a trial in
# which a sequence has gained too few tokens a pass to make up for that.
_LEAST_TOKENS_A_PASS = 1.3
_PASSES_IN_A_TRIAL = 32
_PASSES_IN_A_PAUSE = 256


@dataclass
class _Group:
    """The requests that have one prompt."""

    prompt: bytes
    unfinished: int = 0
    answers: deque[np.ndarray] = field(default_factory=lambda: deque(maxlen=_ANSWERS_KEPT))


class Drafter:
    """Drafts from the other answers to the same prompt, and from the sequence itself.

    It forgets everything when its last sequence ends, so a rollout never depends on the ones before it.
    """

    def __init__(self, spare_reads: int | None = None) -> None:
        """With `spare_reads` it drafts only where that pays. Each draft token attends to its whole sequence, and a
        pass's drafts may then read that many tokens from the cache.
        """
        self._spare_reads = spare_reads
        self._groups: dict[bytes, _Group] = {}  # by prompt
        self._group_of: dict[Sequence, _Group] = {}
        self._pause = 0  # the passes until it drafts again
        self._passes = 0  # in this trial
        self._surplus = 0.0  # the tokens that this trial has gained beyond those that pay for it

    def add(self, sequence: Sequence) -> None:
        prompt = sequence.content_ids[: sequence.prompt_length].tobytes()
        group = self._groups.setdefault(prompt, _Group(prompt))
        group.unfinished += 1
        self._group_of[sequence] = group

    def remove(self, sequence: Sequence) -> None:
        """Keeps the sequence's answer for as long as its group has unfinished ones."""
        group = self._group_of.pop(sequence)
        group.unfinished -= 1
        if group.unfinished:
            group.answers.append(_answer(sequence).copy())
        else:
            del self._groups[group.prompt]
        if not self._groups:
            self._start_trial(after_passes=0)

    def draft_length(self, lengths: np.ndarray, most_tokens: int) -> int:
        """How many tokens to draft for each sequence of `lengths` [sequences], in a pass of at most `most_tokens`."""
        if self._pause or not 0 < len(lengths) <= _MOST_SEQUENCES:
            return 0
        length = min(min(most_tokens, _TOKENS_IN_A_PASS) // len(lengths) - 1, LONGEST_DRAFT)
        if self._spare_reads is not None:
            length = min(length, self._spare_reads // int(lengths.sum()))
        return max(length, 0)

    def draft(self, sequences: list[Sequence], length: int) -> list[np.ndarray]:
        """Up to `length` tokens for each of the running `sequences`."""
        drafts = []
        groups = [self._group_of[sequence] for sequence in sequences]
        for sequence, group in zip(sequences, groups, strict=True):
            running = [other for other, its in zip(sequences, groups, strict=True) if its is group]
            answers = [_answer(other) for other in running if other is not sequence]
            room = sequence.max_length - sequence.length - 1
            drafts.append(look_up(sequence.tokens, [*answers, *group.answers], min(length, room)))
        return drafts

    def count_plain_pass(self) -> None:
        self._pause = max(self._pause - 1, 0)

    def count_drafting_pass(self, sequences: int, tokens: int) -> None:
        """Notes that a pass over so many `sequences` gave them so many `tokens` in all."""
        self._passes += 1
        self._surplus += tokens - _LEAST_TOKENS_A_PASS * sequences
        if self._spare_reads is not None and self._passes == _PASSES_IN_A_TRIAL:
            self._start_trial(after_passes=_PASSES_IN_A_PAUSE if self._surplus < 0 else 0)

    def _start_trial(self, after_passes: int) -> None:
        self._pause = after_passes
        self._passes = 0
        self._surplus = 0.0


def look_up(tokens: np.ndarray, others: list[np.ndarray], length: int) -> np.ndarray:
    """Up to `length` tokens that follow the longest match of the end of `tokens` [tokens], in `others` or in itself.

    Where the matches go on differently, it follows the majority, and among equals the lowest token id.
    """
    text = np.concatenate([part for other in (*others, tokens) for part in (other, _SEPARATOR)])
    ends = np.flatnonzero((text[:-1] == tokens[-1]) & (text[1:] >= 0))
    for back in range(1, min(_LONGEST_MATCH, len(tokens))):
        longer = ends[text[ends - back] == tokens[-1 - back]]  # An index of -1 reads the last separator.
        if not len(longer):
            break
        ends = longer

    ends = ends[-_MOST_MATCHES:]
    draft: list[int] = []
    while len(ends) > 1 and len(draft) < length:
        following = text[ends + 1].tolist()
        draft.append(max(sorted(set(following)), key=following.count))
        ends = ends[text[ends + 1] == draft[-1]] + 1
        ends = ends[text[ends + 1] >= 0]
    if len(ends) == 1:
        rest = text[ends[0] + 1 : ends[0] + 1 + length - len(draft)].tolist()
        draft += rest[: rest.index(-1)] if -1 in rest else rest
    return np.array(draft, np.int64)


def _answer(sequence: Sequence) -> np.ndarray:
    """The response after the end of its prompt, so that its first tokens can be found too."""
    return sequence.tokens[max(sequence.prompt_length - _LONGEST_MATCH, 0) :]
