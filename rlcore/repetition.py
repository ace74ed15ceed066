"""Detects from its token ids whether a response is stuck in a repetition loop."""

from array import array
from collections.abc import Sequence

_MIN_TOKENS = 12
_TAIL_TOKENS = 64
_NGRAM_TOKENS = 4
_PASSAGE_TOKENS = 32
_PASSAGE_OCCURRENCES = 3


def loops(token_ids: Sequence[int]) -> bool:
    """Returns whether a response ends in a loop.

    A short loop shows as a tail in which most n-grams are repeats. A long loop shows as a final passage that has
    already occurred twice.
    """
    if len(token_ids) < _MIN_TOKENS:
        return False
    tail = token_ids[-_TAIL_TOKENS:]
    ngrams = list(zip(*(tail[start:] for start in range(_NGRAM_TOKENS)), strict=False))
    if 2 * len(set(ngrams)) < len(ngrams):
        return True
    if len(token_ids) < _PASSAGE_TOKENS * _PASSAGE_OCCURRENCES:
        return False
    tokens = array("i", token_ids)
    final_passage = tokens[-_PASSAGE_TOKENS - 1 : -1]  # without the last token, which may be a stop token
    return tokens.tobytes().count(final_passage.tobytes()) >= _PASSAGE_OCCURRENCES
