"""Says how long the next turn of an episode may be."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rlcore.turns import common_prefix_length

# An episode is trained in one micro-batch, so all its rows together need a bound. What rows share counts once.
MOST_SEQUENCES_AN_EPISODE = 4


@dataclass
class _Row:
    prompt_length: int
    tokens: list[int]  # the prompt and the response so far


class TokenBudget:
    """The response limit bounds the tokens that an episode samples, and each row's response with its tool results.

    No row is longer than `longest_sequence`, for which memory was planned.
    """

    def __init__(self, response_limit: int, longest_sequence: int, is_one_conversation: bool) -> None:
        """In one conversation all after the first prompt is response, as in verl, even if the template starts a row."""
        self._response_limit = response_limit
        self._longest_sequence = longest_sequence
        self._is_one_conversation = is_one_conversation
        self._sampled = 0
        self._distinct_tokens = 0
        self._rows: list[_Row] = []
        self._reserved_sampled = 0  # the most that the turns under way can add to the two counts
        self._reserved_distinct = 0

    def room(self, prompt_ids: list[int]) -> int:
        """Returns the most tokens that may be sampled after `prompt_ids`. Below 1, the episode is at its end."""
        row = self._rows[0] if self._rows and self._is_one_conversation else self._row_continued_by(prompt_ids)
        in_response = len(prompt_ids) - row.prompt_length if row else 0
        distinct_tokens = self._distinct_tokens + self._new_tokens(prompt_ids)
        return min(
            self._response_limit - max(self._sampled, in_response),
            self._longest_sequence - len(prompt_ids),
            MOST_SEQUENCES_AN_EPISODE * self._longest_sequence - distinct_tokens,
        )

    def fits_beside_reserved(self, prompt_ids: list[int], max_tokens: int) -> bool:
        """Whether a turn that `room` allows still fits if the turns under way use all of their tokens."""
        sampled = self._sampled + self._reserved_sampled + max_tokens
        distinct_tokens = self._distinct_tokens + self._reserved_distinct + self._new_tokens(prompt_ids) + max_tokens
        return sampled <= self._response_limit and distinct_tokens <= MOST_SEQUENCES_AN_EPISODE * self._longest_sequence

    @contextmanager
    def reserve(self, prompt_ids: list[int], max_tokens: int) -> Iterator[None]:
        """Sets a turn's tokens aside while it is under way."""
        distinct_tokens = self._new_tokens(prompt_ids) + max_tokens
        self._reserved_sampled += max_tokens
        self._reserved_distinct += distinct_tokens
        try:
            yield
        finally:
            self._reserved_sampled -= max_tokens
            self._reserved_distinct -= distinct_tokens

    def spend(self, prompt_ids: list[int], sampled_ids: list[int]) -> None:
        self._sampled += len(sampled_ids)
        self._distinct_tokens += self._new_tokens(prompt_ids) + len(sampled_ids)
        if row := self._row_continued_by(prompt_ids):
            row.tokens = prompt_ids + sampled_ids
        else:
            self._rows.append(_Row(len(prompt_ids), prompt_ids + sampled_ids))

    def _row_continued_by(self, prompt_ids: list[int]) -> _Row | None:
        return next((row for row in self._rows if prompt_ids[: len(row.tokens)] == row.tokens), None)

    def _new_tokens(self, prompt_ids: list[int]) -> int:
        if row := self._row_continued_by(prompt_ids):
            return len(prompt_ids) - len(row.tokens)
        shared = (common_prefix_length(prompt_ids, row.tokens) for row in self._rows[-1:])
        return len(prompt_ids) - max(shared, default=0)
